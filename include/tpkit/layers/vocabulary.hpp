#pragma once

#include <optional>
#include <vector>

#include "tpkit/layers/linear.hpp"
#include "tpkit/ops/cross_entropy.hpp"
#include "tpkit/ops/pointwise.hpp"
#include "tpkit/ops/tape.hpp"

namespace tpkit {
namespace detail {

/// Each tp member's range of token ids.
template <Communicator Comm>
Ranges vocabulary_shares(const Mesh<Comm>& mesh, Index vocabulary) {
  return weighted_ranges(vocabulary, mesh.plan().weights("tp"));
}

/// The gathered tokens' entries of a host tensor [batch, tokens] of integers, which are checked.
inline Tensor gathered_ids(const Tensor& ids, const TokenShare& tokens, Range valid,
                           std::string_view name) {
  require_dims(ids, 2, name, "[batch, tokens]");
  require_shape(ids, {ids.size(0), tokens.total}, name);
  require(is_integer(ids.dtype()), name, " must hold integers, got ", ids.dtype());
  const std::vector<Index> values = to_values<Index>(ids);
  for (Index i = 0; i < std::ssize(values); ++i) {
    require(valid.contains(at(values, i)), name, '[', i / tokens.total, ", ", i % tokens.total,
            "] is ", at(values, i), ", outside the vocabulary of ", valid.stop);
  }
  return select_rows(ids, tokens.gathered, 1);
}

}  // namespace detail

/// What an embedding does beyond looking rows up.
struct EmbeddingOptions {
  float scale = 1;                    ///< Multiplies the rows that are looked up.
  std::optional<Index> padding_id{};  ///< A token id whose row gets no gradient from the lookup.
  /// Low-rank updates of the table, as of a linear whose inputs are one-hot: `down` is [rank,
  /// vocabulary] and `up` [width, rank].
  std::vector<LowRank> adapters{};
};

template <Communicator Comm>
class VocabParallelHead;

/// An embedding table with its vocabulary sharded over tp.
template <Communicator Comm>
class VocabParallelEmbedding {
 public:
  /// `table` is [vocabulary, width] on the host. As a parameter it is called `name`.weight.
  VocabParallelEmbedding(const Mesh<Comm>& mesh, const Tensor& table, DType dtype = DType::f32,
                         const std::string& name = {}, const EmbeddingOptions& options = {})
      : VocabParallelEmbedding(mesh, Linear{.weight = table, .name = name}, dtype, options) {}

  /// From the host linear that a tied head would be, as `WeightSource::table` gives it. Its weight
  /// is dense, or has inline scales and stays packed.
  VocabParallelEmbedding(const Mesh<Comm>& mesh, const Linear& table, DType dtype,
                         const EmbeddingOptions& options = {})
      : mesh_(mesh),
        dtype_(dtype),
        padding_id_(options.padding_id),
        shares_(detail::vocabulary_shares(mesh, table.out_features())) {
    const Matrix own = detail::select_rows(table.weight, Ranges{own_ids()});
    detail::require(own.is_dense() || own.format.has_inline_scales(),
                    "an embedding cannot be in the format ", own.format.name);
    fixed_.input.rounding = table.input.rounding;
    if (own.is_dense()) {
      table_ = {mesh,
                own.codes,
                {detail::member_name(table.name, "weight"), table.weight.shape(), 0, {own_ids()}},
                dtype,
                mesh.device().weight_dtype(own.codes.dtype(), dtype)};
    } else {
      fixed_.weight = detail::upload_matrix(mesh.device(), own, dtype);
    }
    for (const LowRank& adapter : options.adapters) {
      const auto named = [&](const char* member) {
        return detail::member_name(adapter.name, member);
      };
      adapters_.push_back(
          {Parameter(mesh, adapter.down.slice(1, own_ids()),
                     {named("lora_embedding_A"), adapter.down.shape(), 1, {own_ids()}}, DType::f32),
           Parameter(mesh, adapter.up, named("lora_embedding_B")), adapter.scale});
      for (const Parameter& own : adapters_.back().parameters()) own.state().scale = adapter.scale;
    }
    if (options.scale == 1) return;
    scale_ = upload(mesh.device(),
                    from_values(std::vector(detail::to_size(table.in_features()), options.scale)));
  }

  /// The token ids whose embeddings this rank holds.
  Range own_ids() const { return detail::at(shares_, mesh_.tp().rank()); }
  /// The vocabulary size, over all ranks together.
  Index vocabulary() const { return shares_.back().stop; }

  /// This rank's rows of the table, [own vocabulary, width]. Absent if it is packed.
  const Parameter& table() const { return table_; }
  /// The `table`, and this rank's part of any adapters.
  Parameters parameters() const { return parameters_of(table_, adapters_); }

  /// Looks up this rank's tokens. `ids` holds the whole sequence's token ids, [batch, tokens] on
  /// the host. The result is [batch, own tokens, width], and on `tape`. All ranks must call it.
  Tensor forward(const Tensor& ids, const TokenShare& tokens, const Tape& tape = {}) const {
    const auto& device = mesh_.device();
    const Tensor mine = tape.constant(upload(
        device, detail::gathered_ids(ids, tokens, {0, vocabulary()}, "input_ids"), DType::i64));
    const auto look_up = [&](const Tensor& table) {
      return take_rows(device, table, mine.flatten(0, 1), own_ids().start, padding_id_);
    };
    if (tape && mesh_.replica().size() > 1)
      detail::refuse_exact_training(parameters_of(adapters_),
                                    "an embedding's adapter over tp, sp or ring");
    Tensor rows = table_ ? look_up(table_.value(mine)) : decoded_rows(mine.flatten(0, 1));
    for (const auto& [down, up, scale] : adapters_) {
      const Tensor hidden = detail::times(device, look_up(down.value(mine).transpose(0, 1)), scale);
      rows = add(device, cast(device, rows, DType::f32),
                 detail::dense_product(device, hidden, up.value(mine), {}, DType::f32));
    }
    return detail::affine(mesh_.device(),
                          detail::sum_over_tp(mesh_, rows.unflatten(0, mine.shape()), tokens),
                          scale_, {}, dtype_);
  }

 private:
  friend class VocabParallelHead<Comm>;

  /// The result stays on the tape of `ids`, for the layers that follow.
  Tensor decoded_rows(const Tensor& ids) const {
    const Matrix& packed = fixed_.weight;
    const Tensor rows = mesh_.device().empty({ids.size(0), packed.columns}, DType::f32);
    detail::decode_runs(mesh_.device(), rows, packed, ids.data<Index>(), -own_ids().start);
    return record(rows, {ids}, [](const Tensor& /*d*/) { return Tensors(1); });
  }

  struct Adapter {
    Parameter down;
    Parameter up;
    float scale;

    Parameters parameters() const { return {down, up}; }
  };

  Mesh<Comm> mesh_;
  DType dtype_;
  std::optional<Index> padding_id_;
  Ranges shares_;
  Parameter table_;
  Linear fixed_;  // A packed table, and how a tied head rounds its input.
  std::vector<Adapter> adapters_;
  Tensor scale_;
};

/// An output projection (LM head) with its vocabulary sharded over tp. All ranks must call the
/// functions that take tensors.
template <Communicator Comm>
class VocabParallelHead {
 public:
  /// Uploads this rank's rows of `whole` [vocabulary, width], which is on the host. `dtype` is the
  /// activations' type. Does not communicate.
  VocabParallelHead(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : mesh_(mesh),
        shares_(detail::vocabulary_shares(mesh, whole.out_features())),
        layer_(detail::LinearShare<Comm>::outputs(mesh, whole, own_ids(), dtype)) {}

  /// A head that is tied to an embedding on the same mesh, and shares its table's memory.
  VocabParallelHead(const Mesh<Comm>& mesh, const VocabParallelEmbedding<Comm>& embedding)
      : mesh_(mesh),
        shares_(detail::vocabulary_shares(mesh, embedding.vocabulary())),
        layer_(mesh, embedding.table(), embedding.fixed_, own_ids().start) {}

  /// A copy that turns each logit z into `cap` * tanh(z / `cap`), unless `cap` is 0.
  VocabParallelHead with_cap(float cap) const {
    detail::require(cap >= 0, "the cap of the logits cannot be ", cap);
    VocabParallelHead head = *this;
    head.cap_ = cap;
    return head;
  }

  /// The token ids whose logits this rank computes.
  Range own_ids() const { return detail::at(shares_, mesh_.tp().rank()); }
  /// Each tp member's range of token ids; see `own_ids()`.
  const Ranges& shares() const { return shares_; }
  /// This rank's rows of the weight unless it is quantised, of the bias and of any adapters.
  Parameters parameters() const { return layer_.parameters(); }

  /// Returns this rank's logits: [batch, own tokens, width] -> f32 [batch, gathered tokens, own
  /// vocabulary].
  Tensor forward(const Tensor& x, const TokenShare& tokens) const {
    return capped(layer_.forward(detail::gather_over_tp(mesh_, x, tokens), DType::f32, &tokens));
  }

  /// Gathers the `logits` of `forward` into f32 [batch, tokens, vocabulary], on every rank.
  Tensor all_logits(const Tensor& logits, const TokenShare& tokens) const {
    const std::vector<Ranges> owners = detail::token_owners(mesh_, tokens);
    std::vector<Ranges> rows;
    Ranges columns;
    for (std::size_t first = 0; first < owners.size(); first += shares_.size()) {
      Ranges gathered;
      for (const Ranges& own : std::span(owners).subspan(first, shares_.size())) {
        for (const Range range : own) detail::append(gathered, range);
      }
      rows.insert(rows.end(), shares_.size(), gathered);
      columns.insert(columns.end(), shares_.begin(), shares_.end());
    }
    const Shape whole = logits.shape().spliced(-2, 2, {tokens.total, shares_.back().stop});
    return redistribute(mesh_.replica(),
                        {logits, Layout(whole).split(-2, rows).split(-1, columns), Layout(whole)},
                        Reduction::sum, "all_logits");
  }

  /// Returns each token's cross entropy, f32 [batch, gathered tokens], from the `logits` that
  /// `forward` returned and all `labels` [batch, tokens], on the host. A negative label gives zero.
  /// The logits stay sharded, except that an exact mesh brings each token's logits to one rank.
  Tensor losses(const Tensor& logits, const Tensor& labels, const TokenShare& tokens) const {
    const Tensor ids = upload(mesh_.device(), gathered_labels(labels, tokens), DType::i64);
    const Tensor rows = contiguous(mesh_.device(), logits).flatten(0, -2);
    return row_losses(rows, ids.flatten(0, 1)).reshape(ids.shape());
  }

  /// The cross entropy, f32 [rows], from this rank's `logits` [rows, own vocabulary] and the rows'
  /// labels `ids`, which are i64 on the device.
  Tensor row_losses(const Tensor& logits, const Tensor& ids) const {
    const Comm& tp = mesh_.tp();
    if (!mesh_.fixed_order() || tp.size() == 1) return cross_entropy(tp, logits, ids, own_ids());

    const Ranges rows = weighted_ranges(ids.count(), mesh_.plan().weights("tp"));
    const Tensor own =
        cross_entropy(mesh_.alone(), all_to_all(tp, logits, 1, shares_, 0, rows),
                      ids.slice(0, detail::at(rows, tp.rank())), {0, shares_.back().stop});
    return all_gather_along_dim(tp, own, 0, rows);
  }

  /// `losses(forward(x, tokens), labels, tokens)`, with logits only for the labels that count. A
  /// rank has about `most_logits` of them at a time; if there are more, the backward makes them
  /// again.
  Tensor forward_losses(const Tensor& x, const Tensor& labels, const TokenShare& tokens,
                        Index most_logits = Index{1} << 26) const {
    if (!layer_.treats_rows_alone() || layer_.trains_in_fp8() || layer_.drops(&tokens))
      return losses(forward(x, tokens), labels, tokens);  // These need all tokens in one product.

    const Tensor gathered = gathered_labels(labels, tokens);
    std::vector<Index> counted;  // The rows whose label counts,
    std::vector<Index> ids;      // their labels,
    std::vector<Index> places;   // and each row's place among them, or -1.
    for (const Index id : to_values<Index>(gathered)) {
      places.push_back(id < 0 ? -1 : std::ssize(ids));
      if (id < 0) continue;
      counted.push_back(std::ssize(places) - 1);
      ids.push_back(id);
    }
    const auto& device = mesh_.device();
    const auto on_device = [&](const auto& values) { return upload(device, from_values(values)); };
    const Tensor all = contiguous(device, detail::gather_over_tp(mesh_, x, tokens)).flatten(0, -2);
    const Tensor kept =
        losses_in_chunks(take_rows(device, all, on_device(counted)), on_device(ids), most_logits);
    return take_rows(device, kept.reshape({kept.count(), 1}), on_device(places))
        .reshape(gathered.shape());
  }

 private:
  Tensor capped(const Tensor& logits) const {
    return cap_ == 0 ? logits : detail::pointwise(mesh_.device(), logits, detail::SoftCap{cap_});
  }

  Tensor gathered_labels(const Tensor& labels, const TokenShare& tokens) const {
    const Range valid{std::numeric_limits<Index>::min(), shares_.back().stop};
    return detail::gathered_ids(labels, tokens, valid, "labels");
  }

  /// This rank's rows in each chunk. An exact gradient needs the chunks that one rank would have.
  Ranges chunks_of(const Tensor& ids, Index most_logits) const {
    const Comm& peers = mesh_.token_group();
    const Ranges all = detail::exchange_lengths(peers, ids, 0, "the chunks of a loss");
    const Range own = detail::at(all, peers.rank());
    const Index widest =
        mesh_.options().exact ? shares_.back().stop : std::ranges::max(range_lengths(shares_));
    const Index count = detail::ceil_div(all.back().stop, std::max<Index>(most_logits / widest, 1));
    Ranges chunks = balanced_ranges(all.back().stop, std::max<Index>(count, 1), EmptyShares::allow);
    for (Range& rows : chunks)
      rows = Range{std::clamp(rows.start, own.start, own.stop),
                   std::clamp(rows.stop, own.start, own.stop)}
                 .shifted(-own.start);
    return chunks;
  }

  /// `row_losses` from the hidden states `x` [rows, width].
  Tensor losses_in_chunks(const Tensor& x, const Tensor& ids, Index most_logits) const {
    // The weights are inputs of each chunk, so that they are gathered once and get one gradient.
    Linear layer = layer_.value(x);
    Tensors inputs{{}, {}};
    for (Tensor* weight : weights_in(layer)) inputs.push_back(std::exchange(*weight, {}));
    const auto of_chunk = [self = *this, layer](const Tensors& given) {
      Linear whole = layer;
      auto next = given.begin() + 2;
      for (Tensor* weight : weights_in(whole)) *weight = *next++;
      return self.row_losses(self.capped(self.layer_.apply(whole, given[0], DType::f32)), given[1]);
    };

    const Ranges chunks = chunks_of(ids, most_logits);
    Tensors losses;
    for (const Range rows : chunks) {
      inputs[0] = x.slice(0, rows);
      inputs[1] = ids.slice(0, rows);
      losses.push_back(chunks.size() > 1 ? recompute(mesh_.device(), inputs, of_chunk)
                                         : of_chunk(inputs));
    }
    return concatenate(mesh_.device(), losses, 0);
  }

  /// The tensors of `layer` that may be on a tape.
  static std::vector<Tensor*> weights_in(Linear& layer) {
    std::vector<Tensor*> weights{&layer.weight.codes, &layer.bias};
    for (LowRank& adapter : layer.adapters)
      weights.insert(weights.end(), {&adapter.down, &adapter.up});
    return weights;
  }

  Mesh<Comm> mesh_;
  Ranges shares_;
  detail::LinearShare<Comm> layer_;
  float cap_ = 0;
};

}  // namespace tpkit
