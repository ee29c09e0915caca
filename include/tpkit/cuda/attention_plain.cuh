#include "tpkit/cuda/attention/plain.cuh"
