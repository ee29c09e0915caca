#include "tpkit/cuda/runtime/queue.hpp"
