#include "tpkit/compiled/kernels.hpp"

template const tpkit::cpu::detail::Kernels& tpkit::cpu::detail::kernels_for<>(Isa);
