#include "tpkit/cuda/attention/gradient_tensor_core.cuh"
