#include "tpkit/models/llama.hpp"
