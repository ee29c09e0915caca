#pragma once

#include <concepts>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "tpkit/core/backward.hpp"

namespace tpkit {

enum class Reduction : std::uint8_t { sum, max };

/// `to` becomes the reduction of `from`, all of one shape and type with any strides: zeros from no
/// source, a copy of one. Several are reduced in order, in f32 (f64 and 64-bit integers for those
/// kinds), and rounded once. `to` may be the first source itself.
struct Transfer {
  Tensor to;
  std::vector<Tensor> from;
};

/// Which keys a query sees. Query i is at position `query_offset + i` of its sequence and key j at
/// `key_offset + j`, so one mask serves every block of a ring and every step of a KV cache.
struct AttentionMask {
  bool causal = false;  ///< Hides keys at later positions than the query's.
  /// u8 [batch, positions], optional. Hides the keys at positions that hold 0.
  Tensor key_mask{};
  /// i32 [batch, positions], optional, for packed sequences. Hides keys whose id is not the
  /// query's.
  Tensor sequence_ids{};
  Index query_offset = 0;
  Index key_offset = 0;
  /// Unless 0, a query sees only this many keys: the one at its own position, and those just
  /// before. Needs `causal`.
  Index window = 0;
};

/// One attention call, with nothing left to default. The last dimension of each tensor has stride
/// 1. A query that sees no key gives zeros and a log-sum-exp of -infinity.
struct AttentionProblem {
  Tensor out;          ///< [batch, queries, heads, head_dim], in q's type or in f32.
  Tensor log_sum_exp;  ///< f32 [batch, queries, heads], contiguous.
  Tensor q;            ///< [batch, queries, heads, head_dim]
  Tensor k;            ///< [batch, keys, KV heads, head_dim]
  Tensor v;            ///< As k.
  AttentionMask mask;
  float scale;
  /// Head h reads KV head (first_in_group + h) / heads_per_kv: a share may start inside a group.
  Index heads_per_kv;
  Index first_in_group;
};

/// The backward of one attention call, whose keys may be only some of those that its queries see.
/// With p = exp(q k^T scale - log_sum_exp), zero where masked, and s = p (d_out v^T - delta) scale,
/// it adds s k to `d_q`, s^T q to `d_k` and p^T d_out to `d_v`, in an order that is the same on
/// every run. The last dimension of each tensor has stride 1.
struct AttentionGradientProblem {
  /// Its `log_sum_exp` is an input, and covers all the keys. Its `out` is absent.
  AttentionProblem forward;
  Tensor d_out;  ///< Shaped and typed like q.
  Tensor delta;  ///< f32, like `log_sum_exp`: the sum of d_out * out over each head.
  Tensor d_q;    ///< f32, shaped like q.
  Tensor d_k;    ///< f32, shaped like k.
  Tensor d_v;    ///< As d_k.
};

/// A matrix as kernels see it: `rows[i][j]`.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  Rows() = default;

  /// `matrix` has two dimensions and unit stride in the last, or is absent.
  explicit Rows(const Tensor& matrix) {
    if (!matrix) return;
    detail::require(matrix.dims() == 2 && (matrix.stride(1) == 1 || matrix.size(1) <= 1),
                    "a kernel needs a matrix with contiguous rows, got shape ", matrix.shape(),
                    " with strides ", matrix.strides());
    data = matrix.data<T>();
    stride = matrix.stride(0);
  }

  TPKIT_HOST_DEVICE T* operator[](Index row) const { return data + row * stride; }
};

struct Fp8View;
struct Nvfp4View;

namespace detail {

/// `Matrix`, whose formats are defined two floors up, in quant/. A reference to it needs only their
/// names.
using MatmulOperand = std::variant<Tensor, Fp8View, Nvfp4View>;

struct RowKernelArchetype {
  template <class Lanes>
  TPKIT_HOST_DEVICE void operator()(Index /*row*/, Lanes /*lanes*/) const {}
};

}  // namespace detail

/// Where tensors live and work runs. A device is a cheap handle: its copies share one pool and one
/// queue, and work runs in the order of the calls. Only `download` waits for it.
///
/// `for_rows(rows, width, kernel)` calls `kernel(row, lanes)` for each row; `width` says how much
/// work a row is. The kernel reaches a row's columns through `lanes`, which is a vector loop on the
/// CPU and a group of threads on a GPU, so that it is written once:
///
///     lanes.for_each(n, [&](Index i) { ... });         // each i < n once, in any order
///     lanes.sum(n, [&](Index i) { return a_float; });  // likewise max; every lane gets the result
///
/// `matmul(out, x, weight, bias)` is out [M, N] = x [M, K] weight [N, K]^T + bias, summed in f32
/// and rounded once. `out` is f32 or of x's type, with contiguous rows; `bias` is f32 [N] or
/// absent. `x` and `weight` are each a `Matrix`, with contiguous rows or, unless it is NVFP4,
/// contiguous columns.
template <class D>
concept Device =
    std::copyable<D> &&
    requires(const D device, const Tensor& tensor, DType dtype, std::span<const Transfer> transfers,
             const detail::MatmulOperand& matrix, const AttentionProblem& problem,
             const AttentionGradientProblem& gradient) {
      { D::memory } -> std::convertible_to<Memory>;
      { device.empty(Shape{}, dtype) } -> std::same_as<Tensor>;
      { device.upload(tensor, dtype) } -> std::same_as<Tensor>;  // A contiguous, converted copy.
      { device.download(tensor) } -> std::same_as<Tensor>;       // A contiguous host copy.
      { device.weight_dtype(/*stored*/ dtype, /*activations*/ dtype) } -> std::same_as<DType>;
      device.transfer(transfers, Reduction::sum);
      device.for_rows(Index{}, Index{}, detail::RowKernelArchetype{});
      device.matmul(tensor, matrix, matrix, tensor);
      device.attention(problem);
      device.attention_gradient(gradient);
    };

/// Optional: a device whose `attention` and `attention_gradient` honour `AttentionMask::window`. It
/// says so by naming itself, as in `using Windowed = MyDevice;`, so a class that derives from such
/// a device, and may replace those functions, does not inherit the claim.
///
/// Other devices are never given a window. They get the same answers more slowly, from a call for
/// each query.
template <class D>
concept WindowedDevice = Device<D> && std::same_as<typename D::Windowed, D>;

/// Optional: a device whose `matmul` takes a bf16 or f16 weight with f32 rows, even if its
/// `weight_dtype` prefers f32. It says so with `using Widening = MyDevice;`. Layers that see only a
/// few rows then keep such weights narrow.
template <class D>
concept WideningDevice = Device<D> && std::same_as<typename D::Widening, D>;

/// Optional: a device that can copy weights in while it computes. `prefetch(uploads)` calls
/// `uploads`, perhaps on another thread, and that uses the device only to `upload`. It returns a
/// function that waits for them: those tensors may be used once that has been called, and it may be
/// dropped uncalled. It says so with `using Prefetching = MyDevice;`.
///
/// On other devices an offloaded block is fetched when it is needed.
template <class D>
concept PrefetchingDevice = Device<D> && std::same_as<typename D::Prefetching, D> &&
                            requires(const D device, const std::function<void()>& uploads) {
                              { device.prefetch(uploads) } -> std::same_as<std::function<void()>>;
                            };

/// Optional: a device that can keep to one order of arithmetic, as `MeshOptions::exact` needs. It
/// says so with `using Exact = MyDevice;`. `exact()` is a handle on the same pool and queue, whose
/// results do not depend on threads, strides or alignment, and in which:
///
/// - an element of a product depends only on its row of each operand and on its bias;
/// - a query's attention depends only on the keys that it sees, and on how far each is from the
///   first position that the key mask lets through;
/// - `lanes.sum` depends only on its terms and on the `width` given to `for_rows`.
template <class D>
concept ExactDevice = Device<D> && std::same_as<typename D::Exact, D> && requires(const D device) {
  { device.exact() } -> std::same_as<D>;
};

namespace detail {

template <Device D>
std::function<void()> prefetch(const D& device, const std::function<void()>& uploads) {
  if constexpr (PrefetchingDevice<D>) {
    return device.prefetch(uploads);
  } else {
    return uploads;
  }
}

template <class D>
void require_on(const D& /*device*/, const Tensor& tensor, std::string_view name) {
  require(static_cast<bool>(tensor), name, " is missing");
  require(tensor.memory() == D::memory, name, " is in ",
          tensor.memory() == Memory::host ? "host memory; upload it first"
                                          : "device memory; download it first");
}

}  // namespace detail

/// Copies between two tensors on `device` that have one shape and type.
template <Device D>
void copy(const D& device, const Tensor& to, const Tensor& from) {
  detail::require_shape(from, to.shape(), "the source of a copy");
  detail::require(to.dtype() == from.dtype(), "cannot copy ", from.dtype(), " to ", to.dtype());
  const Transfer transfer{to, {from}};
  device.transfer({&transfer, 1}, Reduction::sum);
}

/// A new, contiguous tensor on `device`.
template <Device D>
Tensor zeros(const D& device, const Shape& shape, DType dtype = DType::f32) {
  const Transfer transfer{device.empty(shape, dtype), {}};
  device.transfer({&transfer, 1}, Reduction::sum);
  return transfer.to;
}

/// `tensor` itself if it is contiguous, else a copy that is.
template <Device D>
Tensor contiguous(const D& device, const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  Tensor result = device.empty(tensor.shape(), tensor.dtype());
  copy(device, result, tensor);
  return record(result, {tensor}, [](const Tensor& d) { return Tensors{d}; });
}

/// Uploads a host tensor in its own type. An absent tensor stays absent.
template <Device D>
Tensor upload(const D& device, const Tensor& tensor) {
  return tensor ? device.upload(tensor, tensor.dtype()) : tensor;
}

/// Uploads a host tensor converted to `dtype`. An absent tensor stays absent.
template <Device D>
Tensor upload(const D& device, const Tensor& tensor, DType dtype) {
  return tensor ? device.upload(tensor, dtype) : tensor;
}

}  // namespace tpkit
