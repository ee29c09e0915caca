#include "tpkit/cuda/rows/transfer.cuh"
