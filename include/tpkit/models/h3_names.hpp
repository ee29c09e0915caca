#include "tpkit/models/h3/names.hpp"
