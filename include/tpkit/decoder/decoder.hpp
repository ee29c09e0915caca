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
#include "tpkit/decoder/load_balance.hpp"
#include "tpkit/decoder/microbatches.hpp"
#include "tpkit/decoder/own_loss.hpp"
#include "tpkit/decoder/replica_passes.hpp"
#include "tpkit/decoder/trunk.hpp"

namespace tpkit {

/// A causal language model of any family, on any mesh, as one rank holds it. All ranks must call
/// the functions that take inputs, with the same inputs, and all get the result. Replicas divide
/// the sequences among them. Padding is removed on the way in, and costs nothing.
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
  const BlockStore<DecoderBlock<Comm>>& blocks() const { return trunk_.blocks(); }
  /// This rank's parts of the weights that can be trained. Offloaded blocks have none.
  Parameters parameters() const { return parameters_of(trunk_, norm_, head_); }

  /// This rank's share of a sequence of `count` tokens, in zigzag order.
  TokenShare token_share(Index count) const { return mesh_.tokens(count, TokenOrder::zigzag); }

  /// How much of the model, and of a sequence of length `tokens`, this rank holds.
  RankShare share(Index tokens) const {
    RankShare share{.tokens = total_length(token_share(tokens).own),
                    .blocks = std::ssize(blocks().numbers())};
    std::set<std::pair<std::size_t, std::size_t>> kinds;  // An offloaded block is slow to get.
    for (const Index number : blocks().numbers()) {
      const BlockSpec spec = spec_.block(number);
      if (!kinds.emplace(spec.mixer.layer.index(), spec.feed_forward.layer.index()).second)
        continue;
      const auto block = blocks().get(number);
      block->mixer().describe(share);
      block->feed_forward().describe(share);
    }
    return share;
  }

  /// The logits, f32 [batch, tokens, vocabulary] on the device, with zeros for padding. By default
  /// the tokens of each sequence have the positions 0, 1, 2...
  Tensor forward(const DecoderInputs& inputs, const Progress& progress = {}) const;

  /// `forward` for only the last token of each row: f32 [batch, vocabulary] on the device.
  Tensor last_logits(const DecoderInputs& inputs, const Progress& progress = {}) const {
    return padded_logits(inputs, nullptr, /*all_tokens*/ false, progress).select(1, 0);
  }

  /// The mean cross entropy of each token's logits against the label of its sequence's next token.
  /// `labels` are host integers [batch, tokens], not shifted. Negative labels are ignored, as are
  /// those of padding and of each sequence's first token; if all are ignored, the loss is zero.
  float loss(const DecoderInputs& inputs, const Tensor& labels) const {
    return backward(inputs, labels, {.schedule = ScheduleKind::forward_only});
  }

  /// Returns the mean loss, as `loss` does, plus any `balance_loss` that the options ask for. Adds
  /// the gradient of that sum to each of the `parameters`.
  float backward(const DecoderInputs& inputs, const Tensor& labels,
                 const BackwardOptions& options = {}) const {
    return backward_with({}, inputs, labels, options);
  }

  /// `backward` with a loss of your own in place of the mean: the sum of what `loss` makes of each
  /// sequence's log-probabilities. No rank gathers the vocabulary for it. An empty `loss` is the
  /// mean.
  float backward_with(const DecoderLoss& loss, const DecoderInputs& inputs, const Tensor& labels,
                      const BackwardOptions& options = {}) const;

  /// The log-probability of each label after its sequence's earlier tokens: f32 [batch, tokens] on
  /// the host, with zeros for the labels that `loss` ignores.
  Tensor log_probabilities(const DecoderInputs& inputs, const Tensor& labels) const;

  /// An empty cache of sequences, for the `next` and `step` that take `SequenceStep`s.
  SequenceCache sequence_cache(const CacheOptions& options = {}) const {
    return {layout_, options};
  }

  /// Appends each part's tokens to its sequence, and returns a token for each part that has a
  /// `sampling`, in order. The ranks exchange only their candidates, not the logits. Throws an
  /// InvalidArgument, and changes nothing, if a part is wrong or the cache has no room.
  std::vector<NextToken> next(const std::vector<SequenceStep>& parts, SequenceCache& cache) const;

  /// Appends each part's tokens to its sequence, and returns the `logits` that the parts ask for,
  /// in order: f32 [tokens, vocabulary] on the device. Throws as `next` does.
  Tensor step(const std::vector<SequenceStep>& parts, SequenceCache& cache) const;

  /// An empty cache for a batch of rows, for the calls below. They take only the new tokens, which
  /// follow the cached ones. By default, positions continue from each sequence's last token.
  DecoderCache cache(const CacheOptions& options = {}) const {
    return DecoderCache(sequence_cache(options));
  }

  /// Appends the new tokens to `cache`, and returns the logits of each row's last one: f32 [batch,
  /// vocabulary] on the device. A row that is all padding gets zeros.
  Tensor step(const DecoderInputs& inputs, DecoderCache& cache) const;

  /// Appends the new tokens to `cache`, and returns the next token ids: i64 [batch, 1] on the host,
  /// as `choose_words` would pick them from the logits of `step`. Unlike `step`, this does not
  /// gather the logits. A row that is all padding gets 0.
  Tensor next(const DecoderInputs& inputs, DecoderCache& cache,
              const Sampling& sampling = {}) const;

  /// Appends the new tokens to `cache`, and returns the logits of all of them: f32 [batch, tokens,
  /// vocabulary] on the device.
  Tensor forward(const DecoderInputs& inputs, DecoderCache& cache) const;

 private:
  using Balance = detail::LoadBalance<Comm>;
  using Parts = std::vector<detail::SequenceTokens>;
  /// Turns a pass's `own_logits`, for the `tokens` that need them, into f32 [tokens, width] on all
  /// ranks of the replica. `owners` gives each of those tokens' index among the parts.
  using FromLogits = std::function<Tensor(const Tensor& own_logits, const TokenShare& tokens,
                                          const std::vector<Index>& owners)>;
  using SharedWeights = std::shared_ptr<const DecoderWeights>;

  Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const SharedWeights& shared,
          const DecoderSpec& spec, const ModelOptions& options)
      : mesh_(mesh_for_model(mesh, shared->rounds_inputs)),
        spec_(spec),
        dtype_(options.dtype),
        layout_(layout_of(mesh_, spec)),
        stages_(mesh_, spec.sizes().costs, options.stages_per_rank, options.offload),
        trunk_(mesh_, stages_, checkpoint, spec, shared, options) {
    if (!stages_.holds_output()) return;
    norm_.emplace(mesh_, shared->norm);
    if (const auto& head = shared->head) {
      head_.emplace(mesh_, *head, dtype_);
    } else {
      const auto& embedding = trunk_.embedding();
      head_.emplace(mesh_,
                    embedding ? *embedding : trunk_.embedding_of(mesh_, spec, *shared, dtype_));
    }
    head_ = head_->with_cap(spec.logit_cap);
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  static detail::CacheLayout layout_of(const Mesh<Comm>& mesh, const DecoderSpec& spec) {
    // Input scales may come from a pass's amax, so every mesh must then make the same passes.
    const bool same_passes = mesh.fixed_order() && !mesh.options().exact;
    detail::CacheLayout layout{
        .blocks = {},
        .replicas = same_passes ? std::vector<double>{1} : mesh.plan().replica_weights(),
        .own_replica = same_passes ? 0 : mesh.replica_number(),
        .ranks = same_passes ? 1 : mesh.replica().size(),
        .longest =
            spec.names.positions.empty() ? std::numeric_limits<Index>::max() : spec.positions};
    for (Index number = 0; number < spec.layers; ++number) {
      const BlockSpec block = spec.block(number);
      const bool latent = block.mixer.state() == StateKind::latents;
      layout.blocks.push_back({{block.mixer.state(), block.feed_forward.state()},
                               block.span.window,
                               latent ? detail::latent_holders(mesh) : detail::page_holders(mesh),
                               block.keys_from().value_or(number)});
      // Beyond its length, a dynamic rope depends on how a sequence was cut into steps.
      const RopeScaling& scaling = block.span.rope.scaling;
      if (scaling.growth != 0) layout.longest = std::min(layout.longest, scaling.length);
    }
    return layout;
  }

  void require_positions(const Parts& parts) const {
    for (const detail::SequenceTokens& part : parts) {
      for (const Rope& rope : trunk_.ropes()) {
        detail::require(!mesh_.options().exact || rope.scaling.growth == 0 ||
                            part.rope_length <= rope.scaling.length,
                        "a dynamic rope cannot be exact beyond ", rope.scaling.length,
                        " positions, since later tokens change earlier ones; got ",
                        part.rope_length);
      }
      if (spec_.names.positions.empty()) continue;
      const Range valid{0, spec_.positions};
      for (const Index position : part.positions) {
        detail::require(valid.contains(position), "a token is at position ", position,
                        ", but the model has the positions ", valid);
      }
    }
  }

  /// Checks the `steps`, and gives their tokens the positions that follow the cached ones.
  Parts parts_of(const std::vector<SequenceStep>& steps, const SequenceCache& cache) const {
    Parts parts;
    for (const SequenceStep& step : steps) {
      detail::require_token_ids(step.ids, spec_.vocabulary, "a step's ids");
      const Range positions = Range{0, std::ssize(step.ids)}.shifted(cache.length(step.sequence));
      parts.push_back({SequenceCache::number(step.sequence), step.ids, indices_of({&positions, 1}),
                       positions.stop});
    }
    return parts;
  }

  /// What `finish` makes of the logits that `batch` needs, from its last block's output `x`.
  Tensor finish_pass(Tensor x, const detail::PackedBatch& batch, const FromLogits& finish) const {
    TokenShare tokens = token_share(batch.shape[1]);
    if (std::ssize(batch.outputs) < batch.shape.count()) {
      x = detail::choose_tokens(mesh_, x, tokens, batch.outputs);
      tokens = token_share(std::ssize(batch.outputs));
    }
    return finish(held(head_).forward(held(norm_).forward(x), tokens), tokens, batch.owners);
  }

  /// The one way through the model without a loss: reads the `parts`, after those in `cache` if
  /// there is one. Returns a row for each token that needs logits, in the order of the parts.
  Tensor read(const Parts& parts, SequenceCache* cache, Index width, const FromLogits& finish,
              const Progress& progress = {}) const;

  /// `read`, for the logits themselves.
  Tensor read_logits(const Parts& parts, SequenceCache* cache,
                     const Progress& progress = {}) const {
    const auto gather = [&](const Tensor& logits, const TokenShare& tokens,
                            const auto& /*owners*/) {
      return held(head_).all_logits(logits, tokens).flatten(0, 1);
    };
    return read(parts, cache, spec_.vocabulary, gather, progress);
  }

  /// `read`, for parts that need one token's logits or none. `draw` says how to choose for the part
  /// of an index. Returns each id, followed by its loss if `with_losses`.
  std::vector<float> read_and_choose(const Parts& parts, SequenceCache& cache, bool with_losses,
                                     const std::function<detail::Draw(Index)>& draw) const;

  /// The sequences of a batch of rows, of which all tokens need logits, or else each row's last.
  detail::StrippedInputs strip(const DecoderInputs& inputs, const detail::PaddedRows& earlier,
                               bool all_tokens) const {
    inputs.checked_shape(spec_);
    detail::StrippedInputs found = earlier.strip(inputs);
    for (detail::SequenceTokens& part : found.sequences)
      part.outputs = all_tokens ? part.size() : 0;
    for (const Index last : found.last) {
      if (last >= 0 && !all_tokens) detail::at(found.sequences, last).outputs = 1;
    }
    return found;
  }

  /// The logits of a batch of rows, with zeros for padding: [batch, tokens or 1, vocabulary].
  Tensor padded_logits(const DecoderInputs& inputs, DecoderCache* cache, bool all_tokens,
                       const Progress& progress = {}) const;

  Mesh<Comm> mesh_;
  DecoderSpec spec_;
  DType dtype_;
  detail::CacheLayout layout_;
  Stages<Comm> stages_;
  detail::Trunk<Comm> trunk_;
  std::optional<Norm<Comm>> norm_;
  std::optional<VocabParallelHead<Comm>> head_;
};

// This constructor and the members in the files below are defined outside the class, so that a
// program which links tpkit::compiled does not instantiate them, nor the layers that they use.

template <Communicator Comm>
Decoder<Comm>::Decoder(const Mesh<Comm>& mesh, const Checkpoint& checkpoint,
                       const DecoderSpec& spec, const ModelOptions& options)
    : Decoder(mesh, checkpoint,
              std::make_shared<const DecoderWeights>(spec.weights(WeightSource(checkpoint))), spec,
              options) {}

}  // namespace tpkit

#include "tpkit/decoder/decoder_loss.inl"
#include "tpkit/decoder/decoder_steps.inl"
