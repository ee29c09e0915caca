#pragma once

#include <array>
#include <utility>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/partition/heads.hpp"

namespace tpkit {

/// The sizes of attention over a whole sequence, and how they are shared out.
struct SequenceShape {
  Index tokens = 0;               ///< On all ranks together.
  Index heads = 0;                ///< Query heads, on all ranks together.
  Index head_dim = 0;             ///< The width of one head.
  Index kv_heads = 0;             ///< Zero means as many as `heads`.
  std::vector<double> weights{};  ///< Each rank's share of the work; none means all equal.
};

/// Ulysses sequence parallelism: a rank holds some tokens with all heads, except during attention,
/// when it holds all tokens with some heads. Nothing is padded, and shares may be empty.
///
/// Tensors may have leading batch dimensions and any strides; results are new and contiguous. All
/// ranks must call the functions that take tensors.
template <Communicator Comm>
class SequenceParallelContext {
 public:
  /// Splits the tokens and the heads of `shape` by its weights. Does not communicate.
  SequenceParallelContext(const Comm& comm, const SequenceShape& shape)
      : SequenceParallelContext(
            comm, weighted_ranges(shape.tokens, weights_of(comm, shape)),
            split_heads(all_heads(shape.heads, shape.kv_heads == 0 ? shape.heads : shape.kv_heads),
                        weights_of(comm, shape)),
            shape.head_dim) {}

  /// Takes each rank's `tokens` and `heads`, which are consecutive. Together the heads may be any
  /// contiguous range of a larger layer's heads.
  SequenceParallelContext(Comm comm, Ranges tokens, std::vector<HeadShare> heads, Index head_dim)
      : comm_(std::move(comm)),
        tokens_(std::move(tokens)),
        heads_(std::move(heads)),
        head_dim_(head_dim) {
    detail::require(std::ssize(tokens_) == comm_.size() && std::ssize(heads_) == comm_.size(),
                    tokens_.size(), " token shares and ", heads_.size(),
                    " head shares were given for ", comm_.size(), " ranks");
    detail::require(head_dim >= 1, "head_dim must be positive, got ", head_dim);
    all_ = {{heads_.front().query.start, heads_.back().query.stop}, heads_[0].heads_per_kv};
  }

  /// The context for chunk `index`, when each rank's heads are cut into `count` chunks. It takes
  /// tensors with all the heads, and returns only the chunk's heads.
  SequenceParallelContext portion(Index index, Index count) const {
    SequenceParallelContext part = *this;
    for (HeadShare& share : part.heads_) share = share.portion(index, count);
    return part;
  }

  /// The tokens that this rank holds outside attention.
  Range local_token_range() const { return detail::at(tokens_, comm_.rank()); }
  /// The query heads that this rank holds during attention.
  Range local_head_range() const { return local_heads().query; }
  /// The size of `local_head_range()`, which may be zero.
  Index local_head_count() const { return local_head_range().size(); }

  /// This rank's query heads and their KV heads. With grouped queries, pass the result to
  /// `attention` as its `heads` option.
  HeadShare local_heads() const { return detail::at(heads_, comm_.rank()); }

  /// [local tokens, heads, head_dim] -> [tokens, local heads, head_dim], all three in one exchange.
  /// k and v have the KV heads, and come back with those that the local heads read.
  std::array<Tensor, 3> seq_to_heads(const Tensor& q, const Tensor& k, const Tensor& v) const {
    const Tensors moved = start_seq_to_heads(q, k, v).wait();
    return {moved[0], moved[1], moved[2]};
  }

  /// [tokens, local heads, head_dim] -> [local tokens, heads, head_dim]
  Tensor heads_to_seq(const Tensor& x) const { return start_heads_to_seq(x).wait()[0]; }

  /// Starts `seq_to_heads` and leaves it in flight. The result's `wait` returns q, k and v.
  [[nodiscard]] Pending<Comm> start_seq_to_heads(const Tensor& q, const Tensor& k, const Tensor& v,
                                                 Agreement agreement = Agreement::checked) const {
    const std::array moves{to_heads(q, false), to_heads(k, true), to_heads(v, true)};
    return {comm_, moves, Reduction::sum, "seq_to_heads", agreement};
  }

  /// Starts `heads_to_seq` and leaves it in flight. The result's `wait` returns one tensor.
  [[nodiscard]] Pending<Comm> start_heads_to_seq(const Tensor& x,
                                                 Agreement agreement = Agreement::checked) const {
    Move move = to_heads(x, false);
    std::swap(move.from, move.to);
    Ranges present;
    for (const Range range : shares(false)) detail::append(present, range);
    move.to = std::move(move.to).split(-2, std::vector(heads_.size(), present));
    return {comm_, {&move, 1}, Reduction::sum, "heads_to_seq", agreement};
  }

  /// [local tokens, width] -> [tokens, width]
  Tensor all_gather_rows(const Tensor& x) const {
    return all_gather_along_dim(comm_, x, -2, tokens_);
  }

  /// [tokens, width] on every rank -> [local tokens, width] of their sum.
  Tensor reduce_scatter_rows(const Tensor& x) const {
    detail::require(x.size(-2) == tokens_.back().stop, "reduce_scatter_rows needs ",
                    tokens_.back().stop, " rows, got shape ", x.shape());
    return reduce_scatter_along_dim(comm_, x, -2, tokens_);
  }

 private:
  static std::vector<double> weights_of(const Comm& comm, const SequenceShape& shape) {
    return shape.weights.empty() ? std::vector(detail::to_size(comm.size()), 1.0) : shape.weights;
  }

  /// Each rank's query or KV heads, numbered from the group's first head.
  Ranges shares(bool of_kv) const {
    Ranges ranges;
    for (const HeadShare share : heads_) {
      ranges.push_back(share.query.empty() ? Range{}
                       : of_kv             ? share.kv().shifted(-all_.kv().start)
                                           : share.query.shifted(-all_.query.start));
    }
    return ranges;
  }

  Move to_heads(const Tensor& x, bool of_kv) const {
    detail::require(x.dims() >= 3, "expected [..., tokens, heads, head_dim], got shape ",
                    x.shape());
    const Index count = (of_kv ? all_.kv() : all_.query).size();
    const Shape whole = x.shape().spliced(-3, 3, {tokens_.back().stop, count, head_dim_});
    return {x, Layout(whole).split(-3, tokens_), Layout(whole).split(-2, shares(of_kv))};
  }

  Comm comm_;
  Ranges tokens_;
  std::vector<HeadShare> heads_;
  Index head_dim_;
  HeadShare all_;
};

}  // namespace tpkit
