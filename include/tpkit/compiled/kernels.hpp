#pragma once

#include "tpkit/cpu/isa.hpp"

// tpkit::compiled holds the vector kernels.
extern template const tpkit::cpu::detail::Kernels& tpkit::cpu::detail::kernels_for<>(Isa);
