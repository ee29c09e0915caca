#include "tpkit/models/h3/final_layer.hpp"
