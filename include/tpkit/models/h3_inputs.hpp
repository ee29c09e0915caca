#include "tpkit/models/h3/inputs.hpp"
