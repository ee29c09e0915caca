#include "tpkit/compiled/models.hpp"

TPKIT_MODEL_INSTANCES()
