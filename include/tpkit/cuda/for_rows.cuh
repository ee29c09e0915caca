#include "tpkit/cuda/rows/for_rows.cuh"
