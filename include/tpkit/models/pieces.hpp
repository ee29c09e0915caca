#include "tpkit/model/pieces.hpp"
