#include "instances/models.hpp"

TPKIT_MODEL_INSTANCES()
