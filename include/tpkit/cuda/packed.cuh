#include "tpkit/cuda/matmul/packed.cuh"
