#pragma once

#include "tpkit/cpu/cores.hpp"
#include "tpkit/cpu/isa.hpp"
#include "tpkit/cpu/openblas.hpp"
#include "tpkit/cpu/product.hpp"

namespace tpkit::cpu {

/// Who multiplies matrices of many rows: tpkit's kernels or `Options::library`. `automatic` gives
/// them to the library on a processor without AVX2.
enum class Products : std::uint8_t { automatic, built_in, library };

struct Options {
  int threads = threads_per_rank();  ///< Without OpenMP there is only one.
  Isa isa = best_isa();
  Products products = Products::automatic;
  /// OpenBLAS if the build found it, else none. Or `eigen_product`, or your own.
  LibraryProduct library = detail::openblas_product;
  /// Whether to use AVX-512's bf16 and int8 dot products, if the processor has them. The portable
  /// kernels spell them out.
  bool dot_instructions = true;
};

}  // namespace tpkit::cpu
