#include "tpkit/cuda/runtime/error.hpp"
