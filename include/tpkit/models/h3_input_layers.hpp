#include "tpkit/models/h3/input_layers.hpp"
