#include "tpkit/cuda/attention/arguments.cuh"
