#pragma once

#include "tpkit/cuda/attention/arguments.cuh"

// An AttentionGradientProblem as its kernels see it.
//
// Queries and keys play mirrored parts. One launch gives each query to one warp, which sums over
// the keys for d_q; another gives each key to one warp, which sums over the queries for d_k and
// d_v. Both compute the weights, and in return no sum is shared: there are no atomics, no
// workspace, and the same bits on every run.

namespace tpkit::cuda::detail {

/// Tokens are counted in 32 bits, and only offsets in 64.
inline constexpr Index most_gradient_tokens = Index{1} << 30;

/// All that the backward needs of a query or key of one head, beside its vectors.
struct alignas(16) Token {
  std::int32_t bound = 0;  ///< A query's `Band::edge_of`, or a key's index.
  std::int32_t sequence = 0;
  float log_sum_exp = -INFINITY;  ///< Zero for a key that is present.
  float delta = 0;                ///< Zero for a key.

  /// Masked keys and queries that saw nothing are not, and their vectors may hold anything.
  __device__ bool present() const { return log_sum_exp != -INFINITY; }
};

/// The operands that belong to one side.
template <class T>
struct SideOperands {
  Heads<const T> scored;  ///< q or k: the product of the two sides' gives the scores.
  Heads<const T> mixed;   ///< d_out or v: their product gives the gradient of the weights.
  int tokens;
  int heads;

  SideOperands(const AttentionGradientProblem& problem, Side side)
      : SideOperands(side == Side::queries ? problem.forward.q : problem.forward.k,
                     side == Side::queries ? problem.d_out : problem.forward.v) {}

 private:
  SideOperands(const Tensor& first, const Tensor& second)
      : scored(first),
        mixed(second),
        tokens(static_cast<int>(first.size(1))),
        heads(static_cast<int>(first.size(2))) {}
};

/// For the kernel that owns the tokens of `side`, and sums over the others.
template <class T, Side side>
class GradientArguments {
 public:
  static constexpr bool owns_keys = side == Side::keys;

  SideOperands<T> own;
  SideOperands<T> other;
  Heads<float> d_scored;  ///< d_q or d_k.
  Heads<float> d_v;       ///< Written only by the keys' side.
  float scale;
  AttentionItems items;

  explicit GradientArguments(const AttentionGradientProblem& problem)
      : own(problem, side),
        other(problem, owns_keys ? Side::queries : Side::keys),
        d_scored(owns_keys ? problem.d_k : problem.d_q),
        d_v(problem.d_v),
        scale(problem.forward.scale),
        items(problem.forward),
        log_sum_exp_(problem.forward.log_sum_exp.data<float>()),
        delta_(problem.delta.data<float>()),
        heads_per_kv_(problem.forward.heads_per_kv),
        first_in_group_(problem.forward.first_in_group) {}

  /// The other side's heads that meet this side's `head`.
  __device__ Interval other_heads(int head) const {
    if constexpr (owns_keys) {
      const Index first = head * heads_per_kv_ - first_in_group_;
      return {clamped(first, other.heads), clamped(first + heads_per_kv_, other.heads)};
    } else {
      const auto kv_head = static_cast<int>((first_in_group_ + head) / heads_per_kv_);
      return {kv_head, kv_head + 1};
    }
  }

  /// An item's tokens of this side, and of the other, as ranges of their tensors.
  __device__ static Interval own_range(const AttentionItem& item) {
    return range_of(item, owns_keys);
  }
  __device__ static Interval other_range(const AttentionItem& item) {
    return range_of(item, !owns_keys);
  }

  /// The other side's tokens that the band lets meet any of `tokens`. Here and below, tokens count
  /// from the item's first.
  __device__ static Interval other_tokens(const AttentionItem& item, Interval tokens) {
    const auto partners = [&](int token) {
      return owns_keys ? item.band.queries_of(token) : item.band.keys_of(token);
    };
    const int last = clamped(tokens.stop, own_range(item).size()) - 1;
    return narrowed({partners(tokens.start).start, partners(last).stop});
  }

  __device__ Token own_token(const AttentionItem& item, int index, int head) const {
    return owns_keys ? key(item, index) : query(own, item, index, head);
  }

  __device__ Token other_token(const AttentionItem& item, int index, int head) const {
    return owns_keys ? query(other, item, index, head) : key(item, index);
  }

  __device__ static bool meet(const Band& band, const Token& mine, const Token& theirs) {
    return mine.present() && theirs.present() && mine.sequence == theirs.sequence &&
           (owns_keys ? band.holds(theirs.bound, mine.bound)
                      : band.holds(mine.bound, theirs.bound));
  }

  __device__ static const Token& query_of(const Token& mine, const Token& theirs) {
    return owns_keys ? theirs : mine;
  }

 private:
  __device__ static int clamped(Index value, int most) {
    return value < 0 ? 0 : value > most ? most : static_cast<int>(value);
  }

  __device__ static Interval range_of(const AttentionItem& item, bool keys) {
    const Index first = keys ? item.first_key : item.first_query;
    return narrowed({first, first + (keys ? item.keys : item.queries)});
  }

  __device__ Token query(const SideOperands<T>& queries, const AttentionItem& item, int index,
                         int head) const {
    if (index >= item.queries) return {};
    const Index row =
        (item.batch * queries.tokens + item.first_query + index) * queries.heads + head;
    return {static_cast<std::int32_t>(item.band.edge_of(index)), item.id_of_query(index),
            log_sum_exp_[row], delta_[row]};
  }

  __device__ static Token key(const AttentionItem& item, int index) {
    if (index >= item.keys || item.masked(index)) return {};
    return {index, item.id_of_key(index), 0, 0};
  }

  const float* log_sum_exp_;
  const float* delta_;
  Index heads_per_kv_;
  Index first_in_group_;
};

inline void require_valid(const AttentionGradientProblem& problem) {
  const AttentionProblem& forward = problem.forward;
  require_valid_inputs(forward);
  require(!forward.pages.lengths, "attention over pages has no gradient");
  require_heads(problem.d_out, output_shape(forward), forward.q.dtype(), "d_out");
  require_heads(problem.d_q, forward.q.shape(), DType::f32, "d_q");
  require_heads(problem.d_k, forward.k.shape(), DType::f32, "d_k");
  require_heads(problem.d_v, forward.v.shape(), DType::f32, "d_v");
  require_one_per_head(problem.delta, forward.q, "delta");
  require(forward.q.size(1) <= most_gradient_tokens && forward.k.size(1) <= most_gradient_tokens,
          "attention's backward takes at most ", most_gradient_tokens, " tokens on a GPU, got ",
          forward.q.size(1), " queries and ", forward.k.size(1), " keys");
}

}  // namespace tpkit::cuda::detail
