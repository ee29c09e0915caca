#include "tpkit/cuda/runtime/ptx.cuh"
