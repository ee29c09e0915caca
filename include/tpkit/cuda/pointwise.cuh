#include "tpkit/cuda/rows/pointwise.cuh"
