#include "instances/models.hpp"

template class tpkit::H3<instances::CpuWorld>;
template class tpkit::Llama<instances::CpuWorld>;
