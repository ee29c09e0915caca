#include "tpkit/compiled/models.hpp"

TPKIT_THREAD_INSTANCES()
