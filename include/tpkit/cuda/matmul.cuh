#include "tpkit/cuda/matmul/matmul.cuh"
