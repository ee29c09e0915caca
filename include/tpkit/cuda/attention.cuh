#include "tpkit/cuda/attention/forward.cuh"
