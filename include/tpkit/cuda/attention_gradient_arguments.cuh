#include "tpkit/cuda/attention/gradient_arguments.cuh"
