#include "tpkit/model/stages.hpp"
