#pragma once

#include <algorithm>
#include <limits>

#include "tpkit/core/tensor.hpp"
#include "tpkit/cpu/isa.hpp"

#ifdef TPKIT_HAS_OPENBLAS
#include <cblas.h>
#endif

namespace tpkit::cpu::detail {

#ifdef TPKIT_HAS_OPENBLAS

/// A `LibraryProduct`. OpenBLAS's number of threads belongs to the whole process, so it is left
/// alone.
inline void openblas_product(const Tensor& out, const Tensor& x, const Tensor& weight) {
  const auto narrow = [](Index size) {
    require(size <= std::numeric_limits<blasint>::max(), "OpenBLAS cannot take a size of ", size);
    return static_cast<blasint>(size);
  };
  const auto in_rows = [](const Tensor& matrix) {
    return matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1);
  };
  const auto stride = [&](const Tensor& matrix) {
    return narrow(matrix.stride(in_rows(matrix) ? 0 : 1));
  };
  // Some of its kernels add a whole row in one chain, which loses accuracy on long rows.
  constexpr Index chunk = 768;
  for (Index first = 0; first < x.size(1); first += chunk) {
    cblas_sgemm(CblasRowMajor, in_rows(x) ? CblasNoTrans : CblasTrans,
                in_rows(weight) ? CblasTrans : CblasNoTrans, narrow(out.size(0)),
                narrow(out.size(1)), narrow(std::min(chunk, x.size(1) - first)), 1,
                x.data<float>() + first * x.stride(1), stride(x),
                weight.data<float>() + first * weight.stride(1), stride(weight), first == 0 ? 0 : 1,
                out.data<float>(), stride(out));
  }
}

#else

inline constexpr auto openblas_product = nullptr;

#endif

}  // namespace tpkit::cpu::detail
