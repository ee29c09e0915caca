#include "tpkit/cuda/attention/backend.hpp"
