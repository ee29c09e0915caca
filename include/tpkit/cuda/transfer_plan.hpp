#include "tpkit/cuda/rows/transfer_plan.hpp"
