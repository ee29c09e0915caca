#include "tpkit/model/layer_specs.hpp"
