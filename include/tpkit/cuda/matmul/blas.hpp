#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <cublasLt.h>

#include "tpkit/cuda/runtime/queue.hpp"

namespace tpkit::cuda::detail {

inline void check(cublasStatus_t status, std::string_view call) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail<DeviceError>(call, " failed: ", cublasLtGetStatusString(status));
  }
}

/// Whether a matrix is stored column by column.
inline bool is_transposed(const Tensor& matrix) {
  return matrix.size(1) > 1 && matrix.stride(1) != 1;
}

/// A matrix as it is stored, row-major, which cuBLASLt reads as its column-major transpose.
struct BlasMatrix {
  bool transposed;  ///< Whether the matrix that is meant is the transpose of the one stored.
  void* data;
  DType dtype;
  cudaDataType type;
  Index rows;
  Index columns;
  Index stride;
  const void* block_scales = nullptr;  ///< For FP4: tiled.

  /// A u8 tensor holds two FP4 codes in each byte, and needs its `scales`.
  explicit BlasMatrix(const Tensor& matrix, const Tensor& scales = {})
      : transposed(is_transposed(matrix)),
        data(matrix.address()),
        dtype(matrix.dtype()),
        type(type_of(dtype)),
        rows(matrix.size(transposed ? 1 : 0)),
        columns(matrix.size(transposed ? 0 : 1)),
        stride(rows > 1 ? matrix.stride(transposed ? 1 : 0) : columns),
        block_scales(scales.address()) {
    require((matrix.stride(transposed ? 0 : 1) == 1 || columns == 1) && stride >= columns,
            "a product needs matrices with contiguous rows or columns, got shape ", matrix.shape(),
            " with strides ", matrix.strides());
    alignment_ = static_cast<Index>(reinterpret_cast<std::uintptr_t>(data)) | 256 |
                 stride * size_of(matrix.dtype());
    alignment_ &= -alignment_;
    if (type == CUDA_R_4F_E2M1) {
      columns *= 2;
      stride *= 2;
    }
  }

  /// Of every row, in bytes.
  Index alignment() const { return alignment_; }

 private:
  static cudaDataType type_of(DType dtype) {
    switch (dtype) {
      case DType::f32: return CUDA_R_32F;
      case DType::bf16: return CUDA_R_16BF;
      case DType::f16: return CUDA_R_16F;
      case DType::e4m3: return CUDA_R_8F_E4M3;
      case DType::e5m2: return CUDA_R_8F_E5M2;
      case DType::i8: return CUDA_R_8I;
      case DType::i32: return CUDA_R_32I;
      case DType::u8: return CUDA_R_4F_E2M1;
      default: fail("cannot multiply matrices of ", dtype);
    }
  }

  Index alignment_;
};

/// cuBLASLt on a queue, remembering the algorithm that it chose for each kind of product.
class Blas {
 public:
  /// `report` hears of the first product of each two types that has no algorithm.
  explicit Blas(Queue& queue, std::function<void(const std::string&)> report = {})
      : queue_(queue),
        workspace_(queue.empty({Index{32} << 20}, DType::u8)),
        report_(std::move(report)) {
    const UsingGpu current(queue_.gpu());
    queue_.prepare_to_load();
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle), "cublasLtCreate");
    handle_ = {handle, cublasLtDestroy};
  }

  /// out = factor x weight^T, summed in f32, or in i32 if that is the type of `out`. `factors` is
  /// null for a factor of one, or else {factor, 0} in device memory. Returns false if cuBLASLt has
  /// no algorithm for it.
  [[nodiscard]] bool multiply(const BlasMatrix& out, const BlasMatrix& x, const BlasMatrix& weight,
                              const float* factors) {
    const UsingGpu current(queue_.gpu());
    const bool fp8 = weight.type == CUDA_R_8F_E4M3 || weight.type == CUDA_R_8F_E5M2;
    cublasLtMatmulDescOpaque_t operation;
    const bool integers = out.type == CUDA_R_32I;
    check(integers ? cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32I, CUDA_R_32I)
                   : cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "cublasLtMatmulDescInit");
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      const auto* bytes = static_cast<const void*>(&value);
      check(cublasLtMatmulDescSetAttribute(&operation, attribute, bytes, sizeof(value)),
            "cublasLtMatmulDescSetAttribute");
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, weight.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (weight.type == CUDA_R_4F_E2M1) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight.block_scales);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, x.block_scales);
    }
    static constexpr float one_and_zero[] = {1, 0};
    static constexpr std::int32_t as_integers[] = {1, 0};
    const float* alpha = integers ? reinterpret_cast<const float*>(as_integers) : one_and_zero;
    if (factors != nullptr && fp8) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, factors);
    } else if (factors != nullptr) {
      set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
      alpha = factors;
    }

    Layouts layouts{layout_of(weight), layout_of(x), layout_of(out)};
    auto& [a, b, d] = layouts;
    const Key key{key_of(weight),
                  key_of(x),
                  key_of(out),
                  {factors != nullptr, weight.transposed, x.transposed}};
    if (algorithms_.size() > most_remembered) algorithms_.clear();
    auto found = algorithms_.find(key);
    if (found == algorithms_.end()) {
      queue_.prepare_to_load();
      found = algorithms_.emplace(key, choose(operation, layouts, out, x, weight)).first;
    }
    const std::optional<cublasLtMatmulAlgo_t>& algorithm = found->second;
    if (!algorithm) {
      report_lack(x, weight);
      return false;
    }
    check(cublasLtMatmul(handle_.get(), &operation, alpha, weight.data, &a, x.data, &b, alpha + 1,
                         out.data, &d, out.data, &d, &*algorithm, workspace_.address(),
                         to_size(workspace_.bytes()), queue_.stream().get()),
          "cublasLtMatmul");
    return true;
  }

 private:
  using Layouts = std::array<cublasLtMatrixLayoutOpaque_t, 3>;
  using Key = std::array<std::array<Index, 5>, 4>;
  static constexpr std::size_t most_remembered = 4096;

  void report_lack(const BlasMatrix& x, const BlasMatrix& weight) {
    if (!report_ || !reported_.emplace(x.dtype, weight.dtype).second) return;
    const auto name = [](const BlasMatrix& matrix) {
      return concat(matrix.dtype == DType::u8 ? "NVFP4" : concat(matrix.dtype), ' ',
                    Shape{matrix.rows, matrix.columns});
    };
    report_(concat(is_compute_type(x.dtype) ? "tpkit's kernels replace cuBLASLt in a product"
                                            : "a product is decoded before cuBLASLt gets it",
                   ": it has no algorithm for ", name(x), " times ", name(weight)));
  }

  static Key::value_type key_of(const BlasMatrix& matrix) {
    return {matrix.type, matrix.rows, matrix.columns, matrix.stride, matrix.alignment()};
  }

  static cublasLtMatrixLayoutOpaque_t layout_of(const BlasMatrix& matrix) {
    cublasLtMatrixLayoutOpaque_t layout;
    check(cublasLtMatrixLayoutInit(&layout, matrix.type, to_size(matrix.columns),
                                   to_size(matrix.rows), matrix.stride),
          "cublasLtMatrixLayoutInit");
    return layout;
  }

  std::optional<cublasLtMatmulAlgo_t> choose(cublasLtMatmulDescOpaque_t& operation,
                                             Layouts& layouts, const BlasMatrix& out,
                                             const BlasMatrix& x, const BlasMatrix& weight) const {
    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
            "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           static_cast<std::uint64_t>(workspace_.bytes()));
    // The other schemes round partial sums to the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
           static_cast<std::uint32_t>(weight.alignment()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<std::uint32_t>(x.alignment()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<std::uint32_t>(out.alignment()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<std::uint32_t>(out.alignment()));

    auto& [a, b, d] = layouts;
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), &operation, &a, &b, &d, &d, &preference, 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_SUCCESS && found == 0))
      return std::nullopt;
    check(status,
          concat("finding a way to multiply matrices stored as [", x.rows, ", ", x.columns,
                 "] and [", weight.rows, ", ", weight.columns, "] in cudaDataType ", weight.type));
    return best.algo;
  }

  Queue& queue_;
  Tensor workspace_;
  std::function<void(const std::string&)> report_;
  std::set<std::pair<DType, DType>> reported_;
  std::shared_ptr<cublasLtContext> handle_;
  std::map<Key, std::optional<cublasLtMatmulAlgo_t>> algorithms_;
};

}  // namespace tpkit::cuda::detail
