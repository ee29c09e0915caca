#pragma once

#include "tpkit/cpu/cores.hpp"
#include "tpkit/cpu/isa.hpp"
#include "tpkit/cpu/openblas.hpp"
#include "tpkit/cpu/product.hpp"

namespace tpkit::cpu {

/// Who multiplies matrices of many rows. Products of a few rows always use tpkit's kernels.
enum class Products : std::uint8_t {
  automatic,  ///< tpkit's kernels with AVX2 or AVX-512; otherwise `Options::library`, if there is
              ///< one.
  built_in,   ///< tpkit's kernels.
  library,    ///< `Options::library`.
};

/// How a `cpu::Device` computes.
struct Options {
  /// The most threads that one call uses. Without OpenMP there is only one.
  int threads = threads_per_rank();
  Isa isa = best_isa();                     ///< Must be among the `usable_isas`.
  Products products = Products::automatic;  ///< Who multiplies matrices of many rows.
  /// OpenBLAS's product if the build found OpenBLAS, else null. May be `eigen_product`, or your
  /// own.
  LibraryProduct library = detail::openblas_product;
  /// Whether to use AVX-512's bf16 and int8 dot products, if the processor has them. The portable
  /// kernels imitate those instructions.
  bool dot_instructions = true;
  std::vector<int>
      cores{};  ///< The cores to pin its threads to, in turn. If empty, none is pinned.
};

}  // namespace tpkit::cpu
