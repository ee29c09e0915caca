#include "tpkit/planning/block_share.hpp"
