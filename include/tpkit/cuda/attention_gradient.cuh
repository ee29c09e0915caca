#include "tpkit/cuda/attention/gradient.cuh"
