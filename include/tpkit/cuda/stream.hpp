#include "tpkit/cuda/runtime/stream.hpp"
