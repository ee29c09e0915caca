#include "instances/layers.hpp"

TPKIT_LAYER_INSTANCES()
