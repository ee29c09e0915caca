#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder_cache.hpp"
#include "tpkit/decoder/decoder_spec.hpp"
#include "tpkit/decoder/load_balance.hpp"
#include "tpkit/decoder/sampling.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/runtime/stages.hpp"

namespace tpkit {

/// A causal language model of any family, on any mesh, as one rank holds it. All ranks must call
/// the functions that take inputs, and all get the result.
template <Communicator Comm>
class Decoder {
 public:
  /// Opens a checkpoint of any of the `decoder_families`, and copies this rank's part of the
  /// weights to its device. Does not communicate, unless an `ExpertGroup` has to.
  /// models/families.hpp defines it, and all.hpp includes that.
  Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const ModelOptions& options = {});

  /// Builds a model of your own family from `spec`, whose layer names must match the checkpoint's,
  /// as they do in a spec from `read_decoder`.
  Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const DecoderSpec& spec,
          const ModelOptions& options = {});

  /// What the model was built from.
  const DecoderSpec& spec() const { return spec_; }
  /// The mesh that the model is split over.
  const Mesh<Comm>& mesh() const { return mesh_; }
  /// The type of the activations.
  DType dtype() const { return dtype_; }
  /// This rank's blocks, by their number in the model.
  const BlockStore<DecoderBlock<Comm>>& blocks() const { return blocks_; }
  /// This rank's parts of the weights that can be trained. Offloaded blocks have none.
  Parameters parameters() const {
    return parameters_of(embedding_, positions_, blocks_, norm_, head_);
  }

  /// This rank's share of a sequence of `count` tokens, in zigzag order.
  TokenShare token_share(Index count) const { return mesh_.tokens(count, TokenOrder::zigzag); }

  /// How much of the model, and of a sequence of length `tokens`, this rank holds.
  RankShare share(Index tokens) const {
    RankShare share{.tokens = total_length(token_share(tokens).own),
                    .blocks = std::ssize(blocks_.numbers())};
    std::set<std::pair<std::size_t, std::size_t>> kinds;  // An offloaded block is slow to get.
    for (const Index number : blocks_.numbers()) {
      const BlockSpec spec = spec_.block(number);
      if (!kinds.emplace(spec.mixer.layer.index(), spec.feed_forward.layer.index()).second)
        continue;
      const auto block = blocks_.get(number);
      block->mixer().describe(share);
      block->feed_forward().describe(share);
    }
    return share;
  }

  /// The logits, f32 [batch, tokens, vocabulary] on the device. As in transformers' forward,
  /// positions default to 0, 1, 2... whatever the mask.
  Tensor forward(const DecoderInputs& inputs, const Progress& progress = {}) const;

  /// The mean cross entropy of each position's logits against the label of the next position.
  /// `labels` are host integers [batch, tokens], not shifted. Negative labels are ignored, as is
  /// the first label of each packed sequence; if all are ignored, the loss is zero. Data-parallel
  /// replicas divide the batch among them.
  float loss(const DecoderInputs& inputs, const Tensor& labels) const {
    return backward(inputs, labels, {.schedule = ScheduleKind::forward_only});
  }

  /// Returns the mean loss, as `loss` does, plus any `balance_loss` that the options ask for. Adds
  /// the gradient of that sum to each of the `parameters`.
  float backward(const DecoderInputs& inputs, const Tensor& labels,
                 const BackwardOptions& options = {}) const;

  /// An empty KV cache, for `step`, `next` and `forward`. Those calls take only the new tokens,
  /// which follow the cached ones, and append them to the cache. As in transformers' generate,
  /// positions by default continue from the last unmasked token of each batch item.
  DecoderCache cache(const CacheOptions& options = {}) const {
    Index narrowest = 0;
    bool recurrent = false;
    for (Index number = 0; number < spec_.layers; ++number) {
      const BlockSpec block = spec_.block(number);
      const Index window = block.span.window;
      if (window > 0 && (narrowest == 0 || window < narrowest)) narrowest = window;
      for (const HalfBlockSpec* half : {&block.mixer, &block.feed_forward})
        recurrent = recurrent || half->state() == StateKind::recurrent;
    }
    return {options, valid_positions(), narrowest, recurrent};
  }

  /// Appends the new tokens to `cache`, and returns the logits of the last one: f32 [batch,
  /// vocabulary] on the device. Right padding is moved in front of its batch item's new tokens.
  Tensor step(const DecoderInputs& inputs, DecoderCache& cache) const;

  /// Appends the new tokens to `cache`, and returns the next token ids: i64 [batch, 1] on the host,
  /// as `choose_words` would pick them from the logits of `step`. Unlike `step`, this does not
  /// gather the logits; the ranks exchange only their candidates.
  Tensor next(const DecoderInputs& inputs, DecoderCache& cache,
              const Sampling& sampling = {}) const;

  /// Appends the new tokens to `cache`, and returns the logits of all of them: f32 [batch, tokens,
  /// vocabulary] on the device.
  Tensor forward(const DecoderInputs& inputs, DecoderCache& cache) const;

 private:
  using Balance = detail::LoadBalance<Comm>;
  using SharedWeights = std::shared_ptr<const DecoderWeights>;

  Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const SharedWeights& shared,
          const DecoderSpec& spec, const ModelOptions& options)
      : mesh_(mesh_for_model(mesh, shared->rounds_inputs)),
        spec_(spec),
        dtype_(options.dtype),
        stages_(mesh_, spec.sizes().costs, options.stages_per_rank, options.offload),
        blocks_(stages_.own_blocks(
            checkpoint, options.progress,
            [group = ExpertGroup(mesh_, options.experts), shared, dtype = dtype_](Index number) {
              return DecoderBlock(group, detail::at(shared->blocks, number), dtype);
            })) {
    for (Index number = 0; number < spec.layers; ++number) {
      const Rope rope = spec.block(number).span.rope;
      rope_of_block_.push_back(std::ranges::find(ropes_, rope) - ropes_.begin());
      if (rope_of_block_.back() == std::ssize(ropes_)) ropes_.push_back(rope);
    }
    const DecoderWeights& weights = *shared;
    const auto embedding = [&] {
      return VocabParallelEmbedding(
          mesh_, weights.embedding, dtype_, spec.embedding_name(),
          {spec.embedding_scale, spec.padding_id, weights.embedding_adapters});
    };
    if (stages_.holds_input()) embedding_ = embedding();
    if (stages_.holds_input() && weights.positions)
      positions_.emplace(mesh_, weights.positions, dtype_,
                         spec.names.prefix + spec.names.positions);
    if (!stages_.holds_output()) return;
    norm_.emplace(mesh_, weights.norm);
    if (weights.head) {
      head_.emplace(mesh_, *weights.head, dtype_);
    } else {
      head_.emplace(mesh_, embedding_ ? *embedding_ : embedding());
    }
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  Range valid_positions() const {
    using Limits = std::numeric_limits<Index>;
    return spec_.names.positions.empty() ? Range{Limits::min(), Limits::max()}
                                         : Range{0, spec_.positions};
  }

  /// Checks the inputs and fills in their defaults, for a pass with no cache.
  detail::ResolvedInputs resolved(DecoderInputs inputs) const {
    const Index count = inputs.checked_tokens(spec_);
    if (!inputs.position_ids)
      inputs.position_ids = from_values(indices_of(Ranges{{0, count}}), {1, count});
    return detail::TokenHistory(valid_positions()).extend(inputs);
  }

  /// Chunked prefill: calls `read` with each chunk of the inputs and the chunk's token range.
  void in_chunks(const DecoderInputs& inputs, DecoderCache& cache,
                 const std::function<void(const detail::ResolvedInputs&, Range)>& read) const {
    const Index count = inputs.checked_tokens(spec_);
    const Index past = cache.length();
    const detail::ResolvedInputs whole = cache.history_.extend(inputs);
    // Input scales may come from a chunk's amax, so a fixed order needs equal chunks on any mesh.
    const bool same_chunks = mesh_.fixed_order() && !mesh_.options().exact;
    const Index size =
        std::min(cache.options_.chunk, count) * (same_chunks ? 1 : mesh_.replica().size());
    for (Index start = 0; start < count; start += size) {
      const Range place{start, std::min(start + size, count)};
      detail::ResolvedInputs chunk = whole;
      chunk.input_ids = whole.input_ids.slice(1, place);
      chunk.position_ids = whole.position_ids.slice(1, place);
      cache.begin_chunk(past + start);
      read(chunk, place);
    }
  }

  Rotation rotation(const Rope& rope, const Tensor& positions, Index length) const {
    detail::require(
        !mesh_.options().exact || rope.scaling.growth == 0 || length <= rope.scaling.length,
        "a dynamic rope cannot be exact beyond ", rope.scaling.length,
        " positions, since later tokens change earlier ones; got ", length);
    return rope.rotation(device(), positions, length);
  }

  /// Runs a stage's embedding and blocks. Stages pass on one tensor, [batch, own tokens, hidden].
  Tensors run(const StageWork& work, Tensors x, const detail::ResolvedInputs& inputs,
              DecoderCache* cache, Balance* balance = nullptr) const {
    const TokenShare tokens = work.with_rows(token_share(inputs.input_ids.size(1)));
    if (work.input) {
      x = {held(embedding_).forward(inputs.input_ids, tokens, work.tape)};
      if (positions_)
        x[0] = add(device(), x[0], positions_->forward(inputs.position_ids, tokens, work.tape));
    }
    const Tensor positions = detail::select_rows(inputs.position_ids, tokens.gathered, 1);
    std::vector<Rotation> rotations;
    for (const Rope& rope : ropes_) rotations.push_back(rotation(rope, positions, inputs.length));
    SublayerInputs shared{tokens,
                          AttentionInputs{{},
                                          upload(device(), inputs.attention_mask, DType::u8),
                                          upload(device(), inputs.sequence_ids, DType::i32)}};
    if (balance)
      shared.observer = balance->observer(inputs.attention_mask, inputs.input_ids.size(0), tokens);
    const auto block = [this, shared, rotations, cache](Index number, const Tensors& in) {
      SublayerInputs own = shared;
      own.attention.rotation = detail::at(rotations, detail::at(rope_of_block_, number));
      const auto used = blocks_.use(number);
      return cache ? cache->forward(number, *used, in[0], std::move(own))
                   : used->forward(in[0], std::move(own));
    };
    return stages_.through_blocks(work, std::move(x), block);
  }

  /// The last block's output, on the ranks that hold the head.
  Tensors hidden(const detail::ResolvedInputs& inputs, DecoderCache* cache,
                 const Progress& progress = {}) const {
    return stages_.forward(
        [&](const StageWork& work, Tensors x) { return run(work, std::move(x), inputs, cache); },
        progress);
  }

  Tensor own_logits(const Tensor& x, const TokenShare& tokens) const {
    return held(head_).forward(held(norm_).forward(x), tokens);
  }

  Tensor all_logits(const detail::ResolvedInputs& inputs, DecoderCache* cache,
                    const Progress& progress) const {
    const Shape& shape = inputs.input_ids.shape();
    const TokenShare tokens = token_share(shape[1]);
    Tensors x = hidden(inputs, cache, progress);
    if (head_) x[0] = head_->all_logits(own_logits(x[0], tokens), tokens);
    return stages_.from_output(x, 0, {shape[0], shape[1], spec_.vocabulary}, DType::f32);
  }

  /// The last token's logits, on the ranks that hold the head: f32 [batch, 1 or 0, own vocabulary].
  Tensors last_logits(const DecoderInputs& inputs, DecoderCache& cache) const {
    Tensors x;
    Index count = inputs.checked_tokens(spec_);
    in_chunks(detail::padded_on_the_left(inputs), cache,
              [&](const detail::ResolvedInputs& chunk, Range place) {
                x = hidden(chunk, &cache);
                count = place.size();
              });
    if (!head_) return {};
    const TokenShare one = token_share(1);
    if (count > 1) {
      std::vector<Ranges> owners = detail::token_owners(mesh_, one);
      for (Ranges& share : owners) {
        if (!share.empty()) share = {{count - 1, count}};
      }
      const Shape whole = x[0].shape().with(1, count);
      x[0] = redistribute(
          mesh_.replica(),
          {x[0], Layout(whole).split(1, detail::token_owners(mesh_, token_share(count))),
           Layout(whole).split(1, owners)});
    }
    return {own_logits(x[0], one)};
  }

  Mesh<Comm> mesh_;
  DecoderSpec spec_;
  DType dtype_;
  Stages<Comm> stages_;
  BlockStore<DecoderBlock<Comm>> blocks_;
  std::vector<Rope> ropes_;  // Distinct, so that a pass computes each rotation once.
  std::vector<Index> rope_of_block_;
  std::optional<VocabParallelEmbedding<Comm>> embedding_;
  std::optional<VocabParallelEmbedding<Comm>> positions_;
  std::optional<Norm<Comm>> norm_;
  std::optional<VocabParallelHead<Comm>> head_;
};

// These members are defined outside the class so that a program which links tpkit::compiled does
// not instantiate them, nor the layers that they use.

template <Communicator Comm>
Decoder<Comm>::Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint,
                       const DecoderSpec& spec, const ModelOptions& options)
    : Decoder(mesh, checkpoint,
              std::make_shared<const DecoderWeights>(spec.weights(WeightSource(checkpoint))), spec,
              options) {}

template <Communicator Comm>
float Decoder<Comm>::backward(const DecoderInputs& inputs, const Tensor& labels,
                              const BackwardOptions& options) const {
  const Shape shape = inputs.checked_shape(spec_, labels);
  const detail::ResolvedInputs batch = resolved(inputs);
  detail::require(options.schedule == ScheduleKind::forward_only || spec_.training_refusal.empty(),
                  spec_.training_refusal);
  std::vector<Index> next = to_values<Index>(detail::within_sequences(labels, batch));
  std::shift_left(next.begin(), next.end(), 1);
  for (Index row = 1; row <= shape[0]; ++row) detail::at(next, row * shape[1] - 1) = -1;
  const Index counted = std::ranges::count_if(next, [](Index label) { return label >= 0; });
  const Tensor targets = Tensor::borrow(next.data(), shape);
  const TokenShare tokens = token_share(shape[1]);

  const auto stage = [&](const StageWork& work, Tensors x, Balance* balance) {
    x = run(work, std::move(x), {batch.slice(work.rows), batch.length}, nullptr, balance);
    if (!work.output) return x;
    const Tensor losses = held(head_).forward_losses(
        held(norm_).forward(x[0]), targets.slice(0, work.rows), work.with_rows(tokens));
    // Every rank of a tp group has these losses, so each sums only those of its own tokens.
    const Tensor own = losses.slice(1, detail::at(tokens.tp, mesh_.tp().rank()));
    const float weight = 1 / static_cast<float>(std::max<Index>(counted, 1));
    if (!mesh_.fixed_order()) return Tensors{sum(device(), own, weight)};
    const Tensor all = all_tokens(mesh_, own.unflatten(1, {own.size(1), 1}), tokens);
    return Tensors{stages_.term_of(sum(device(), all, weight))};
  };
  return detail::loss_with_balance(mesh_, stages_, spec_.experts, shape[0], options, stage);
}

template <Communicator Comm>
Tensor Decoder<Comm>::step(const DecoderInputs& inputs, DecoderCache& cache) const {
  Tensors logits = last_logits(inputs, cache);
  if (head_) logits[0] = head_->all_logits(logits[0], token_share(1)).select(1, 0);
  return stages_.from_output(logits, 0, {inputs.input_ids.size(0), spec_.vocabulary}, DType::f32);
}

template <Communicator Comm>
Tensor Decoder<Comm>::next(const DecoderInputs& inputs, DecoderCache& cache,
                           const Sampling& sampling) const {
  detail::require_valid(sampling);
  const Tensors logits = last_logits(inputs, cache);
  const std::vector<Index> positions = cache.next_positions();
  Tensor ids;
  if (head_ && logits[0].size(1) == 1) {
    ids = detail::IdChooser<typename Comm::Device>(mesh_.tp(), logits[0].select(1, 0),
                                                   head_->shares(), sampling)
              .choose(positions, sampling.repetition_penalty != 1
                                     ? cache.token_ids()
                                     : std::vector<std::vector<Index>>());
  } else {
    ids = upload(device(), from_values(std::vector<Index>(positions.size(), -1)));
  }
  if (mesh_.tp().size() < mesh_.replica().size() || mesh_.pp().size() > 1) {
    // Only one tp group has the last token.
    ids = stages_.from_output({all_reduce(mesh_.replica(), ids, Reduction::max)}, 0, ids.shape(),
                              DType::i64);
  }
  return detail::checked_ids(device().download(ids), dtype_);
}

template <Communicator Comm>
Tensor Decoder<Comm>::forward(const DecoderInputs& inputs, const Progress& progress) const {
  return all_logits(resolved(inputs), nullptr, progress);
}

template <Communicator Comm>
Tensor Decoder<Comm>::forward(const DecoderInputs& inputs, DecoderCache& cache) const {
  Tensor logits;
  in_chunks(inputs, cache, [&](const detail::ResolvedInputs& chunk, Range place) {
    const Tensor part = all_logits(chunk, &cache, {});
    if (!logits)
      logits = device().empty(part.shape().with(1, inputs.input_ids.size(1)), part.dtype());
    copy(device(), logits.slice(1, place), part);
  });
  return logits;
}

}  // namespace tpkit
