#pragma once

#include <concepts>
#include <functional>
#include <span>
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
  /// i64 [sequences + 1], optional, for a ragged batch: one batch item whose sequences lie end to
  /// end. It holds the position at which each starts, from 0 up, and then the end of the last. A
  /// query sees only its own sequence's keys, and no kernel reads the others.
  Tensor sequence_starts{};
};

/// How many tokens' keys a page of a KV cache holds.
inline constexpr Index page_tokens = 64;

/// Where the keys of a ragged batch lie in a pool of pages. With it, k and v are [pages,
/// `page_tokens`, KV heads, head_dim], and the mask's `sequence_starts` divide only the queries.
/// A sequence's queries are its last tokens, and any `key_mask` and `sequence_ids` have a row for
/// each sequence. The tensors are i64, on the device.
struct KeyPages {
  Tensor lengths{};  ///< [sequences]: each sequence's length, its queries included.
  Tensor starts{};   ///< [sequences + 1]: where each sequence's pages start among the `numbers`.
  /// The numbers of each sequence's last pages, in order. The keys of earlier pages are hidden, as
  /// are those of a page with the number -1.
  Tensor numbers{};
  Index most_keys = 0;  ///< About the most keys that any query sees, for dividing the work.
};

/// The arguments of a device's `attention`, which writes `out` and `log_sum_exp`. The last
/// dimension of each tensor has stride 1. A query that sees no key gives zeros and a log-sum-exp of
/// -infinity.
struct AttentionProblem {
  Tensor out;          ///< [batch, queries, heads, value_dim], in q's type or in f32.
  Tensor log_sum_exp;  ///< f32 [batch, queries, heads], contiguous.
  Tensor q;            ///< [batch, queries, heads, head_dim]
  Tensor k;            ///< [batch, keys, KV heads, head_dim]
  Tensor v;            ///< [batch, keys, KV heads, value_dim], which may differ from head_dim.
  AttentionMask mask;  ///< Which keys each query sees.
  float scale;         ///< Multiplies q k^T before the softmax.
  /// The query heads in a group, which read one KV head. Query head h reads KV head
  /// (first_in_group + h) / heads_per_kv.
  Index heads_per_kv;
  /// The index of q's first head within its group, since a rank's share may start inside a group.
  Index first_in_group;
  KeyPages pages{};  ///< Optional, and not for the backward.
  /// Unless 0, each scaled score s becomes score_cap * tanh(s / score_cap) before the softmax.
  float score_cap = 0;
  /// Whether the softmax's weights may be rounded to the type of v, for speed.
  bool may_round_weights = false;
};

/// The backward of one attention call, whose keys may be only some of those that its queries see.
/// With p = exp(q k^T scale - log_sum_exp), zero where masked, and s = p (d_out v^T - delta) scale,
/// it adds s k to `d_q`, s^T q to `d_k` and p^T d_out to `d_v`, in an order that is the same on
/// every run. With a `score_cap`, p is of the capped scores, and s is multiplied by the cap's
/// slope. The last dimension of each tensor has stride 1.
struct AttentionGradientProblem {
  /// The forward call. Here its `log_sum_exp` is an input, taken over all the keys that the queries
  /// see, and its `out` is absent.
  AttentionProblem forward;
  Tensor d_out;  ///< The gradient of the output, in q's type.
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
    detail::require(
        matrix.dims() == 2 && (matrix.stride(1) == 1 || matrix.size(1) <= 1 || matrix.empty()),
        "a kernel needs a matrix with contiguous rows, got shape ", matrix.shape(),
        " with strides ", matrix.strides());
    data = matrix.data<T>();
    stride = matrix.stride(0);
  }

  /// The first element of `row`, which is not checked.
  TPKIT_HOST_DEVICE T* operator[](Index row) const { return data + row * stride; }
};

struct MatmulProblem;  // It holds matrices, so it is defined with them, in quant/matmul.hpp.

/// What a device can do beyond the `Device` concept. Each flag promises more member functions.
struct Capabilities {
  /// `exact()` returns a device of the same type, pool and queue that keeps to one order of
  /// arithmetic, as `MeshOptions::exact` needs. Its results do not depend on threads, strides or
  /// alignment, and:
  ///
  /// - an element of a product depends only on its row of each operand and on its bias;
  /// - a query's attention depends only on the keys that it sees, and on how far each is from the
  ///   first position of its sequence that the key mask lets through;
  /// - `lanes.sum` depends only on its terms and on the `width` given to `for_rows`.
  bool exact = false;
  /// `quantize_normed(x, norm, modulation, layer)` returns, in one pass, the `Matrix` to which
  /// `layer` would quantise `normalize(x, norm, modulation)`. It may decline with `std::nullopt`.
  /// The layer neither scales nor rotates its input.
  bool fused_norm = false;
  /// `capture(work)` records what the function `work` queues, without running it, and returns a
  /// function that queues all of that again and returns true. Whatever `work` uploads is a constant
  /// of the graph. After `drop_graphs()` such functions do nothing and return false.
  /// `host_waits()` counts the calls that a graph could not hold, and `uses_graphs()` says whether
  /// decoding should capture at all.
  bool graphs = false;
  /// `run_tasks(costs, task)` calls `task(device, index)` once for each of the `costs`, perhaps on
  /// several threads at once, each with a handle of its own.
  bool tasks = false;
  /// `multiply_groups(x, counts, layers, outputs)` applies each of the `layers` to its group of
  /// rows, and reads the groups' sizes on the device. It takes the layers for which
  /// `multiplies_groups(dtype, layer, first_layer)` holds.
  bool grouped_products = false;
  /// `upload_adjacent(weights, dtype)` uploads dense weights into one allocation, so that `matmul`
  /// can make one product of them.
  bool adjacent_weights = false;
};

namespace detail {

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
/// - `prefetch(uploads)` starts the function `uploads`, which uses the device only to `upload`, and
///   returns a function that waits for it. The result may be dropped uncalled. A device that cannot
///   copy while it computes returns `uploads` itself.
/// - `transfer(transfers, reduction)` carries out each `Transfer`.
/// - `matmul`, `attention` and `attention_gradient` solve a `MatmulProblem`, an `AttentionProblem`
///   and an `AttentionGradientProblem`.
/// - `capabilities()` is static and constexpr, and returns the device's `Capabilities`.
///
/// `for_rows(rows, width, kernel)` calls `kernel(row, lanes)` for each row; `width` says how much
/// work a row is. The kernel reaches a row's columns through `lanes`, which is a vector loop on the
/// CPU and a group of threads on a GPU, so that it is written once:
///
///     lanes.for_each(n, [&](Index i) { ... });         // each i < n once, in any order
///     lanes.sum(n, [&](Index i) { return a_float; });  // likewise max; every lane gets the result
///
/// That is the only kernel that a device must write: the functions in `tpkit::generic` make
/// `transfer`, `matmul`, `attention` and `attention_gradient` from it.
template <class D>
concept Device =
    std::copyable<D> &&
    requires(const D device, const Tensor& tensor, DType dtype, std::span<const Transfer> transfers,
             const std::function<void()>& uploads, const MatmulProblem& product,
             const AttentionProblem& problem, const AttentionGradientProblem& gradient) {
      { D::memory } -> std::convertible_to<Memory>;
      { D::capabilities() } -> std::same_as<Capabilities>;
      { device.empty(Shape{}, dtype) } -> std::same_as<Tensor>;
      { device.upload(tensor, dtype) } -> std::same_as<Tensor>;
      { device.download(tensor) } -> std::same_as<Tensor>;
      { device.weight_dtype(/*stored*/ dtype, /*activations*/ dtype) } -> std::same_as<DType>;
      { device.prefetch(uploads) } -> std::same_as<std::function<void()>>;
      device.transfer(transfers, Reduction::sum);
      device.for_rows(Index{}, Index{}, detail::RowKernelArchetype{});
      device.matmul(product);
      device.attention(problem);
      device.attention_gradient(gradient);
    };

namespace detail {

/// What `D` can do. A derived device may have replaced kernels, which the functions that it
/// inherits would pass over. So it has nothing until its `exact()` returns its own type, and no
/// tasks until they get that type too.
template <class D>
inline constexpr Capabilities capabilities_of = [] {
  constexpr bool own_handle = requires(const D device) {
    { device.exact() } -> std::same_as<D>;
  };
  constexpr bool own_tasks =
      requires(const D device, void (*task)(const D&, Index)) { device.run_tasks({}, task); };
  Capabilities can = D::capabilities();
  can.tasks = can.tasks && own_tasks;
  return can.exact && !own_handle ? Capabilities{} : can;
}();

template <class D>
void require_on(const D& /*device*/, const Tensor& tensor, std::string_view name) {
  require(static_cast<bool>(tensor), name, " is missing");
  require(tensor.memory() == D::memory, name, " is in ",
          tensor.memory() == Memory::host ? "host memory; upload it first"
                                          : "device memory; download it first");
}

/// Carries out one `Transfer`, and returns `to`.
template <class D>
Tensor reduce_into(const D& device, Tensor to, Tensors from, Reduction reduction = Reduction::sum) {
  const Transfer transfer{std::move(to), std::move(from)};
  device.transfer({&transfer, 1}, reduction);
  return transfer.to;
}

}  // namespace detail

/// Copies the elements of `from` into `to`. Both are on `device`, with one shape and type and any
/// strides.
template <Device D>
void copy(const D& device, const Tensor& to, const Tensor& from) {
  detail::require_shape(from, to.shape(), "the source of a copy");
  detail::require(to.dtype() == from.dtype(), "cannot copy ", from.dtype(), " to ", to.dtype());
  detail::reduce_into(device, to, {from});
}

/// A new, contiguous tensor of zeros on `device`.
template <Device D>
Tensor zeros(const D& device, const Shape& shape, DType dtype = DType::f32) {
  return detail::reduce_into(device, device.empty(shape, dtype), {});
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
