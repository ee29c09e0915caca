#include "instances/training.hpp"

template class tpkit::Trainer<instances::CpuWorld>;
