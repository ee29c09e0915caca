#include "tpkit/compiled/models.hpp"

TPKIT_MPI_INSTANCES()
