#include "tpkit/cuda/attention/tensor_core.cuh"
