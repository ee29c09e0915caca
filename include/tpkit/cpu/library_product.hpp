#pragma once

#include <limits>
#include <string_view>

#include "tpkit/cpu/isa.hpp"

#ifdef TPKIT_HAS_OPENBLAS
#include <cblas.h>
#else
#include <Eigen/Core>
#endif

// The f32 product of whichever library the build has: OpenBLAS if it was found, else Eigen.

namespace tpkit::cpu::detail {

using namespace tpkit::detail;

struct FloatRows {
  const float* data;
  Index rows;
  Index stride;
  bool transposed;  // Then `stride` is between columns.
};

#ifdef TPKIT_HAS_OPENBLAS

/// Whether OpenBLAS beats the built-in kernels for `isa`. It does by a few percent under AVX2,
/// unless it is older than the processor and so chose narrower ones.
inline bool library_is_faster(Isa isa) {
  const std::string_view core = openblas_get_corename();
  return isa == Isa::avx2 && (core == "Haswell" || core == "Zen");
}

/// out [x.rows, weight.rows], contiguous, = x weight^T, on the calling thread alone.
inline void library_product(float* out, FloatRows x, FloatRows weight, Index depth) {
  const auto narrow = [](Index size) {
    require(size <= std::numeric_limits<blasint>::max(), "OpenBLAS cannot take a size of ", size);
    return static_cast<blasint>(size);
  };
  // The ranks' own threads already fill the cores. OpenBLAS has only this process-wide setting.
  if (openblas_get_parallel() == OPENBLAS_THREAD && openblas_get_num_threads() != 1) {
    openblas_set_num_threads(1);
  }
  cblas_sgemm(CblasRowMajor, x.transposed ? CblasTrans : CblasNoTrans,
              weight.transposed ? CblasNoTrans : CblasTrans, narrow(x.rows), narrow(weight.rows),
              narrow(depth), 1, x.data, narrow(x.stride), weight.data, narrow(weight.stride), 0,
              out, narrow(weight.rows));
}

#else

/// Eigen is compiled for the command line's instruction set, which may be the oldest.
inline bool library_is_faster(Isa /*isa*/) { return false; }

/// out [x.rows, weight.rows], contiguous, = x weight^T, on the calling thread alone.
template <class Float>  // A template, so that only its users pay to compile Eigen's product.
void library_product(Float* out, FloatRows x, FloatRows weight, Index depth) {
  using RowMajor = Eigen::Matrix<Float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Strided = Eigen::Map<const RowMajor, Eigen::Unaligned, Eigen::OuterStride<>>;
  // Turning an operand costs little beside compiling the product four times.
  const auto rows_of = [depth](FloatRows matrix, RowMajor& turned) {
    if (!matrix.transposed) return Strided(matrix.data, matrix.rows, depth, matrix.stride);
    turned = Strided(matrix.data, depth, matrix.rows, matrix.stride).transpose();
    return Strided(turned.data(), matrix.rows, depth, depth);
  };
  RowMajor turned[2];
  Eigen::Map<RowMajor>(out, x.rows, weight.rows).noalias() =
      rows_of(x, turned[0]) * rows_of(weight, turned[1]).transpose();
}

#endif

}  // namespace tpkit::cpu::detail
