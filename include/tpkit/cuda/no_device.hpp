#include "tpkit/cuda/runtime/no_device.hpp"
