#pragma once

#include "tpkit/train/trainer.hpp"

#include "instances/layers.hpp"

extern template class tpkit::Trainer<instances::CpuWorld>;
