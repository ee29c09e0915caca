#include "tpkit/cuda/attention/gradient_plain.cuh"
