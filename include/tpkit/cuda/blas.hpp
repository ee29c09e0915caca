#include "tpkit/cuda/matmul/blas.hpp"
