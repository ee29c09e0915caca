#include "tpkit/models/families.hpp"
#include "tpkit/planning/cost_model.hpp"
