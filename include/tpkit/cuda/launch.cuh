#include "tpkit/cuda/runtime/launch.cuh"
