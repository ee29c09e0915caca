#include "tpkit/models/h3/config.hpp"
