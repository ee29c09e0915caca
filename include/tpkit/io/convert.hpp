#include "tpkit/models/convert.hpp"
