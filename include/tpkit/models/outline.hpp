#include "tpkit/models/families.hpp"
