#pragma once

#include "tpkit/cpu/isa.hpp"

extern template const tpkit::cpu::detail::Kernels& tpkit::cpu::detail::kernels_for<>(Isa);
