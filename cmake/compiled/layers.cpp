#include "tpkit/compiled/layers.hpp"

TPKIT_LAYER_INSTANCES()
