#pragma once

#include <concepts>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "tpkit/core/backward.hpp"

namespace tpkit {

/// How the values that several tensors or ranks hold for one element are combined.
enum class Reduction : std::uint8_t { sum, max };

/// One step of a device's `transfer`: `to` becomes the reduction of the tensors in `from`. All have
/// one shape and type, and any strides. No source gives zeros, and one gives a copy. Several are
/// reduced in order and rounded once, working in f32, or in f64 or 64-bit integers for such
/// elements.
struct Transfer {
  Tensor to;                 ///< The destination. It may be the first source itself.
  std::vector<Tensor> from;  ///< The sources, in the order in which they are reduced.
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
  Index query_offset = 0;  ///< The position of the call's first query in its sequence.
  Index key_offset = 0;    ///< The position of the call's first key in its sequence.
  /// Unless 0, a query sees only this many keys: the one at its own position, and those just
  /// before. Needs `causal`.
  Index window = 0;
};

/// The arguments of a device's `attention`, which writes `out` and `log_sum_exp`. The last
/// dimension of each tensor has stride 1. A query that sees no key gives zeros and a log-sum-exp of
/// -infinity.
struct AttentionProblem {
  Tensor out;          ///< [batch, queries, heads, head_dim], in q's type or in f32.
  Tensor log_sum_exp;  ///< f32 [batch, queries, heads], contiguous.
  Tensor q;            ///< [batch, queries, heads, head_dim]
  Tensor k;            ///< [batch, keys, KV heads, head_dim]
  Tensor v;            ///< [batch, keys, KV heads, head_dim]
  AttentionMask mask;  ///< Which keys each query sees.
  float scale;         ///< Multiplies q k^T before the softmax.
  /// The query heads in a group, which read one KV head. Query head h reads KV head
  /// (first_in_group + h) / heads_per_kv.
  Index heads_per_kv;
  /// How far into its group q's first head is, since a rank's share may start inside a group.
  Index first_in_group;
};

/// The backward of one attention call, whose keys may be only some of those that its queries see.
/// With p = exp(q k^T scale - log_sum_exp), zero where masked, and s = p (d_out v^T - delta) scale,
/// it adds s k to `d_q`, s^T q to `d_k` and p^T d_out to `d_v`, in an order that is the same on
/// every run. The last dimension of each tensor has stride 1.
struct AttentionGradientProblem {
  /// The forward call. Here its `log_sum_exp` is an input, taken over all the keys that the queries
  /// see, and its `out` is absent.
  AttentionProblem forward;
  Tensor d_out;  ///< The gradient of the output, shaped and typed like q.
  Tensor delta;  ///< f32 [batch, queries, heads]: the sum of d_out * out over each head.
  Tensor d_q;    ///< f32, shaped like q. The queries' gradient is added to it.
  Tensor d_k;    ///< f32, shaped like k. The keys' gradient is added to it.
  Tensor d_v;    ///< f32, shaped like v. The values' gradient is added to it.
};

/// A matrix as kernels see it: `rows[i][j]`. It does not keep the memory alive.
template <class T>
struct Rows {
  T* data = nullptr;  ///< The first element; null if the matrix is absent.
  Index stride = 0;   ///< Elements from the start of one row to the start of the next.

  Rows() = default;

  /// Views `matrix`, which has two dimensions and stride 1 in the last, or is absent. Throws unless
  /// its elements are of type `T`.
  explicit Rows(const Tensor& matrix) {
    if (!matrix) return;
    detail::require(matrix.dims() == 2 && (matrix.stride(1) == 1 || matrix.size(1) <= 1),
                    "a kernel needs a matrix with contiguous rows, got shape ", matrix.shape(),
                    " with strides ", matrix.strides());
    data = matrix.data<T>();
    stride = matrix.stride(0);
  }

  /// The first element of `row`, which is not checked.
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
/// queue, and work runs in the order of the calls. Only `download` waits for the work.
///
/// - `memory` is the `Memory` that the device's tensors are in.
/// - `empty(shape, dtype)` returns a new, contiguous tensor, not initialised.
/// - `upload(host, dtype)` returns a contiguous copy of a host tensor, converted to `dtype`.
/// - `download(tensor)` returns a contiguous copy on the host.
/// - `weight_dtype(stored, activations)` is the type in which to hold a weight that a checkpoint
///   has as `stored`, for products with activations of the type `activations`.
/// - `transfer(transfers, reduction)` carries out each `Transfer`.
/// - `attention` solves an `AttentionProblem`, and `attention_gradient` an
///   `AttentionGradientProblem`.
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
      { device.upload(tensor, dtype) } -> std::same_as<Tensor>;
      { device.download(tensor) } -> std::same_as<Tensor>;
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

/// Optional: a device that can copy weights in while it computes. It says so with
/// `using Prefetching = MyDevice;`. `prefetch(uploads)` calls the function `uploads`, perhaps on
/// another thread; `uploads` uses the device only to `upload`. `prefetch` returns a function that
/// waits for the copies. The uploaded tensors may be used once that function has been called, and
/// it may be dropped uncalled.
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

/// Copies the elements of `from` into `to`. Both are on `device`, with one shape and type and any
/// strides.
template <Device D>
void copy(const D& device, const Tensor& to, const Tensor& from) {
  detail::require_shape(from, to.shape(), "the source of a copy");
  detail::require(to.dtype() == from.dtype(), "cannot copy ", from.dtype(), " to ", to.dtype());
  const Transfer transfer{to, {from}};
  device.transfer({&transfer, 1}, Reduction::sum);
}

/// A new, contiguous tensor of zeros on `device`.
template <Device D>
Tensor zeros(const D& device, const Shape& shape, DType dtype = DType::f32) {
  const Transfer transfer{device.empty(shape, dtype), {}};
  device.transfer({&transfer, 1}, Reduction::sum);
  return transfer.to;
}

/// `tensor` itself if it is contiguous, or else a contiguous copy on `device`. Gradients pass
/// through the copy.
template <Device D>
Tensor contiguous(const D& device, const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  Tensor result = device.empty(tensor.shape(), tensor.dtype());
  copy(device, result, tensor);
  return record(result, {tensor}, [](const Tensor& d) { return Tensors{d}; });
}

/// A contiguous copy of a host tensor on `device`, in the tensor's own type. An absent tensor stays
/// absent.
template <Device D>
Tensor upload(const D& device, const Tensor& tensor) {
  return tensor ? device.upload(tensor, tensor.dtype()) : tensor;
}

/// A contiguous copy of a host tensor on `device`, converted to `dtype`. An absent tensor stays
/// absent.
template <Device D>
Tensor upload(const D& device, const Tensor& tensor, DType dtype) {
  return tensor ? device.upload(tensor, dtype) : tensor;
}

}  // namespace tpkit
