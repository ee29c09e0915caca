#include "tpkit/cuda/tiles/tile_products.cuh"
