// cuBLASLt's handle, heuristic and product. Descriptors need no GPU, so those are the real ones.

#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include <cublasLt.h>

#include "tpkit/core/scalars.hpp"

#include "machine.hpp"

using namespace tpkit;
using namespace tpkit::simulator;

struct cublasLtContext {  // NOLINT(readability-identifier-naming)
  int gpu;
};

namespace {

template <class T, class Getter, class Descriptor, class Attribute>
T read(Getter getter, Descriptor descriptor, Attribute attribute) {
  T value{};
  std::size_t written = 0;
  if (getter(descriptor, attribute, static_cast<void*>(&value), sizeof(T), &written) !=
      CUBLAS_STATUS_SUCCESS)
    std::abort();
  return value;
}

/// Column-major, as stored.
struct Operand {
  cudaDataType type;
  Index rows;
  Index columns;
  Index leading;
  std::byte* data = nullptr;
  bool summed_by_column = true;  ///< As both inputs of a TN product are.

  explicit Operand(cublasLtMatrixLayout_t layout, const void* address = nullptr)
      : type(read<cudaDataType>(cublasLtMatrixLayoutGetAttribute, layout,
                                CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(read<Index>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        columns(read<Index>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        leading(read<Index>(cublasLtMatrixLayoutGetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_LD)),
        data(static_cast<std::byte*>(const_cast<void*>(address))) {}

  bool fp4() const { return type == CUDA_R_4F_E2M1; }
  bool fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  bool int8() const { return type == CUDA_R_8I; }
  bool wide() const { return type == CUDA_R_32F || type == CUDA_R_32I; }
  Index bits() const { return fp4() ? 4 : fp8() || int8() ? 8 : wide() ? 32 : 16; }
  std::size_t bytes() const {
    return detail::to_size(((columns - 1) * leading + rows) * bits() / 8);
  }
  bool in_16_byte_runs() const { return rows * bits() % 128 == 0 && leading * bits() % 128 == 0; }

  float get(Index row, Index column) const {
    const Index element = column * leading + row;
    const std::byte* at = data + element * bits() / 8;
    switch (type) {
      case CUDA_R_32F: return detail::load<float>(at);
      case CUDA_R_8I: return detail::load<std::int8_t>(at);
      case CUDA_R_16BF: return detail::load<BFloat16>(at);
      case CUDA_R_16F: return detail::load<Float16>(at);
      case CUDA_R_8F_E4M3: return detail::load<E4M3>(at);
      case CUDA_R_8F_E5M2: return detail::load<E5M2>(at);
      default:
        return E2M1::from_bits(
            std::to_integer<std::uint8_t>(*at >> (element % 2 * 4) & std::byte{15}));
    }
  }

  void set(Index row, Index column, float value) const {
    const auto store = [&](auto rounded) {
      std::memcpy(data + (column * leading + row) * bits() / 8, &rounded, sizeof(rounded));
    };
    type == CUDA_R_32F    ? store(value)
    : type == CUDA_R_16BF ? store(BFloat16(value))
                          : store(Float16(value));
  }

  Index scale_tiles_across() const { return detail::ceil_div(rows, 64); }
  std::size_t scale_bytes() const {
    return detail::to_size(detail::ceil_div(columns, 128) * scale_tiles_across() * 512);
  }

  /// The extent that a product sums over, and the other one.
  Index depth() const { return summed_by_column ? rows : columns; }
  Index breadth() const { return summed_by_column ? columns : rows; }

  /// [breadth, depth]: every element, times its block's scale if it has one.
  std::vector<float> values(const std::byte* scales) const {
    std::vector<float> all(detail::to_size(rows * columns));
    for (Index column = 0; column < columns; ++column) {
      for (Index row = 0; row < rows; ++row) {
        float& value =
            all[detail::to_size(summed_by_column ? column * rows + row : row * columns + column)];
        value = get(row, column);
        if (!fp4()) continue;
        const Index tile = column / 128 * scale_tiles_across() + row / 64;
        value *= detail::load<E4M3>(scales + tile * 512 + column % 32 * 16 + column % 128 / 32 * 4 +
                                    row / 16 % 4);
      }
    }
    return all;
  }
};

struct Operation {
  cublasLtMatmulDesc_t descriptor;

  template <class T = std::int32_t>
  T get(cublasLtMatmulDescAttributes_t attribute) const {
    return read<T>(cublasLtMatmulDescGetAttribute, descriptor, attribute);
  }

  /// An algorithm serves only the transpositions that it was chosen for.
  std::uint64_t form() const {
    return detail::to_size(3 * get(CUBLASLT_MATMUL_DESC_TRANSA) + get(CUBLASLT_MATMUL_DESC_TRANSB));
  }

  Operand as_a(Operand stored) const {
    stored.summed_by_column = get(CUBLASLT_MATMUL_DESC_TRANSA) != CUBLAS_OP_N;
    return stored;
  }

  Operand as_b(Operand stored) const {
    stored.summed_by_column = get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_N;
    return stored;
  }
};

/// Why cuBLASLt's manual rules this product out, or why it is not simulated. Null if neither.
const char* objection(Operation operation, const Operand& a, const Operand& b, const Operand& d) {
  const int capability = machine().settings.compute_capability;
  const bool narrow = a.bits() < 16;
  if (operation.get(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) !=
          (a.int8() ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F) ||
      operation.get(CUBLASLT_MATMUL_DESC_SCALE_TYPE) != (a.int8() ? CUDA_R_32I : CUDA_R_32F) ||
      operation.get(CUBLASLT_MATMUL_DESC_EPILOGUE) != CUBLASLT_EPILOGUE_DEFAULT) {
    return "only products in f32, or of int8 in i32, with no epilogue are simulated";
  }
  if (a.int8() != (d.type == CUDA_R_32I)) return "int8, and nothing else, gives i32";
  if (narrow && !(a.summed_by_column && b.summed_by_column)) return "narrow products must be TN";
  if (a.depth() != b.depth() || d.rows != a.breadth() || d.columns != b.breadth())
    return "the shapes disagree";
  for (const Operand* each : {&a, &b, &d}) {
    if (each->rows < 1 || each->columns < 1) return "a matrix is empty";
    if (each->leading < each->rows) return "a leading dimension is too small";
    if (narrow && !each->in_16_byte_runs()) return "narrow products need multiples of 16 bytes";
  }
  if (a.fp8() ? !b.fp8() || (a.type == CUDA_R_8F_E5M2 && b.type == a.type) : a.type != b.type) {
    return "the input types do not go together";
  }
  if (d.bits() < 16 || (!narrow && d.type != a.type && d.type != CUDA_R_32F)) {
    return "the output type does not go with the inputs";
  }
  if (capability < (a.fp4() ? 100 : a.fp8() ? 89 : 80)) return "this GPU has no such tensor cores";
  const int mode =
      a.fp4() ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 : CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  if (operation.get(CUBLASLT_MATMUL_DESC_A_SCALE_MODE) != mode ||
      operation.get(CUBLASLT_MATMUL_DESC_B_SCALE_MODE) != mode) {
    return "FP4, and nothing else, has a scale for every 16 values";
  }
  return nullptr;
}

bool aligned(const void* address, std::uint64_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

struct Product {
  Operand a;
  Operand b;
  Operand d;
  const std::byte* a_scales;
  const std::byte* b_scales;
  const float* device_alpha;  ///< Null if `alpha` is.
  const float* device_beta;
  float alpha;
  float beta;

  bool operator()() const {
    float factor = device_alpha != nullptr ? *device_alpha : alpha;
    const float kept = device_beta != nullptr ? *device_beta : beta;
    for (const std::byte* scale : {a_scales, b_scales}) {
      if (a.fp8() && scale != nullptr) factor *= detail::load<float>(scale);
    }
    const std::vector<float> left = a.values(a_scales);
    const std::vector<float> right = b.values(b_scales);
    const Index depth = a.depth();
    for (Index n = 0; n < d.columns; ++n) {
      for (Index m = 0; m < d.rows; ++m) {
        const float* x = left.data() + m * depth;
        const float* y = right.data() + n * depth;
        if (a.int8()) {
          const std::int32_t exact =
              detail::bit_cast<std::int32_t>(factor) *
              static_cast<std::int32_t>(std::inner_product(x, x + depth, y, 0.0));
          std::memcpy(d.data + 4 * (n * d.leading + m), &exact, 4);
          continue;
        }
        float sum = 0;
        for (Index k = 0; k < depth; ++k) sum += x[k] * y[k];
        d.set(m, n, factor * sum + (kept == 0 ? 0 : kept * d.get(m, n)));
      }
    }
    return true;
  }
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{current_gpu()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

/// The algorithm it returns uses all the alignment and workspace that the caller has promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  const std::lock_guard lock(machine().mutex);
  const Operation operation{descriptor};
  if (const char* why = objection(operation, operation.as_a(Operand(a)), operation.as_b(Operand(b)),
                                  Operand(d))) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, why);
  }
  const auto alignment = [&](cublasLtMatmulPreferenceAttributes_t which) {
    return read<std::uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, which);
  };
  results[0] = {};
  results[0].algo = {{alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                      alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                      std::max(alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                               alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)),
                      read<std::uint64_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                          CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
                      operation.form()}};
  *count = Operand(a).bits() >= machine().settings.least_product_bits ? 1 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream_handle) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(CUBLAS_STATUS_INVALID_VALUE, why); };
  const int gpu = handle->gpu;
  CUstream_st* stream = machine().find(stream_handle);
  if (stream == nullptr || stream->gpu != gpu || current_gpu() != gpu) return invalid("wrong GPU");

  const Operation operation{descriptor};
  const bool on_device =
      operation.get(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_DEVICE;
  for (const void* factor : {alpha, beta}) {
    if (machine().holds(gpu, factor, 4) != on_device)
      return invalid("alpha or beta is not where it is said to be");
  }
  const Product product{operation.as_a(Operand(a_layout, a)),
                        operation.as_b(Operand(b_layout, b)),
                        Operand(d_layout, d),
                        operation.get<const std::byte*>(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER),
                        operation.get<const std::byte*>(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
                        on_device ? static_cast<const float*>(alpha) : nullptr,
                        on_device ? static_cast<const float*>(beta) : nullptr,
                        on_device ? 0 : detail::load<float>(alpha),
                        on_device ? 0 : detail::load<float>(beta)};
  if (const char* why = objection(operation, product.a, product.b, product.d)) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, why);
  }
  const bool narrow = product.a.bits() < 16;
  const std::uint64_t* needs = algorithm->data;
  for (const Operand* each : {&product.a, &product.b, &product.d}) {
    if (!machine().holds(gpu, each->data, each->bytes()))
      return invalid("a matrix is not in device memory");
    if (!aligned(each->data, *needs++) || (narrow && !aligned(each->data, 16)))
      return invalid("a matrix is misaligned");
  }
  if (algorithm->data[4] != operation.form()) return invalid("the algorithm is another product's");
  if (c != d) return invalid("only products in place are simulated");
  if (workspace_bytes < *needs || !aligned(workspace, 256) ||
      !machine().holds(gpu, workspace, workspace_bytes)) {
    return invalid("the workspace is too small, misaligned or not in device memory");
  }
  for (const auto& [of, scales] :
       {std::pair(&product.a, product.a_scales), {&product.b, product.b_scales}}) {
    if (scales == nullptr && !of->fp4()) continue;
    if (!narrow || !aligned(scales, 16) ||
        !machine().holds(gpu, scales, of->fp4() ? of->scale_bytes() : 4)) {
      return invalid("scales are missing, unexpected, misaligned or not in device memory");
    }
  }
  machine().counters.narrow_products += narrow ? 1 : 0;
  ++machine().counters.products;
  machine().submit_work(*stream, product);
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
