#include "tpkit/compiled/kernels.hpp"
#include "tpkit/compiled/rows.hpp"

template const tpkit::cpu::detail::Kernels& tpkit::cpu::detail::kernels_for<>(Isa);
TPKIT_ROW_INSTANCES()
