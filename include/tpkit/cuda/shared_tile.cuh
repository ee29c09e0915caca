#include "tpkit/cuda/tiles/shared_tile.cuh"
