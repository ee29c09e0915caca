#include "tpkit/models/h3/time_embedding.hpp"
