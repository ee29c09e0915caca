#include "tpkit/core/backward.hpp"
