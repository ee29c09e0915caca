#pragma once

#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"

#include "instances/layers.hpp"

extern template class tpkit::H3<instances::CpuWorld>;
extern template class tpkit::Llama<instances::CpuWorld>;
