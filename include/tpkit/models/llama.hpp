#pragma once

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/models/llama_inputs.hpp"

namespace tpkit {

struct LlamaOptions {
  DType dtype = DType::f32;
  Progress progress{};  ///< Counts the blocks loaded.
};

/// A Llama on any mesh. All ranks must call the functions that take inputs, and all get the result.
template <Communicator Comm>
class Llama {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate.
  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaOptions& options = {})
      : Llama(mesh, checkpoint, LlamaConfig::read(checkpoint), options) {}

  Llama(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const LlamaConfig& config,
        const LlamaOptions& options)
      : Llama(mesh, detail::WeightReader(checkpoint, config.schema()), config, options) {}

  const LlamaConfig& config() const { return config_; }
  const std::vector<TransformerBlock<Comm>>& blocks() const { return blocks_; }

  /// How this model divides `count` tokens.
  TokenShare token_share(Index count) const { return mesh_.tokens(count, TokenOrder::zigzag); }

  /// The logits, f32 [batch, tokens, vocabulary] on the device. As in transformers' forward,
  /// positions default to 0, 1, 2... whatever the mask.
  Tensor forward(const LlamaInputs& inputs, const Progress& progress = {}) const {
    const TokenShare tokens = token_share(inputs.checked_shape(config_)[1]);
    return head_.all_logits(own_logits(hidden(inputs, tokens, nullptr, progress), tokens), tokens);
  }

  /// The mean cross entropy of each position against the next of `labels`, passing over negative
  /// ones.
  float loss(const LlamaInputs& inputs, const Tensor& labels) const {
    const Shape shape = inputs.checked_shape(config_);
    std::vector<Index> next = detail::checked_indices(
        labels, shape, {std::numeric_limits<Index>::min(), config_.vocabulary}, "labels");
    std::shift_left(next.begin(), next.end(), 1);
    for (Index row = 1; row <= shape[0]; ++row) detail::at(next, row * shape[1] - 1) = -1;
    const TokenShare tokens = token_share(shape[1]);
    const Tensor losses =
        head_.losses(own_logits(hidden(inputs, tokens), tokens), from_values(next, shape), tokens);
    const std::vector<double> mine = to_values<double>(mesh_.device().download(losses));
    const auto sum =
        static_cast<float>(mesh_.tp().rank() == 0 ? std::reduce(mine.begin(), mine.end()) : 0);
    const Tensor total =
        all_reduce(mesh_.replica(), upload(mesh_.device(), from_values(std::vector{sum})));
    const auto counted = std::ranges::count_if(next, [](Index label) { return label >= 0; });
    return to_values<float>(mesh_.device().download(total))[0] / static_cast<float>(counted);
  }

  /// The `count` most likely next ids, i64 [batch, count] on the host, with no stop at an end
  /// token. As in transformers' generate, positions default to the number of unmasked tokens before
  /// each.
  Tensor generate(const LlamaInputs& prompt, Index count, const Progress& progress = {}) const {
    const Shape shape = prompt.checked_shape(config_);
    detail::require(count >= 0, "cannot generate ", count, " tokens");
    const Tensor mask = detail::continued(prompt.attention_mask, count, true);
    const Tensor sequences = detail::continued(prompt.sequence_ids, count, false);
    LlamaInputs step{prompt.input_ids, mask,
                     prompt.position_ids ? prompt.position_ids : detail::unmasked_before(prompt),
                     sequences};
    std::vector<Index> positions = to_values<Index>(step.position_ids.select(1, shape[1] - 1));
    std::vector<KvCache> caches(blocks_.size());
    Tensor ids = host_tensor({shape[0], count}, DType::i64);
    for (Index index = 0; index < count; ++index) {
      const TokenShare tokens = token_share(step.input_ids.size(1));
      step.input_ids = most_likely(hidden(step, tokens, &caches), tokens);
      host_copy(ids.slice(1, {index, index + 1}), step.input_ids);
      for (Index& position : positions) ++position;
      step.position_ids = from_values(positions, {std::ssize(positions), 1});
      detail::report(progress, index + 1, count);
    }
    return ids;
  }

 private:
  Llama(const Mesh<Comm>& mesh, const detail::WeightReader& weights, const LlamaConfig& config,
        const LlamaOptions& options)
      : mesh_(mesh),
        config_(config),
        embedding_(mesh, weights.weight(config.embedding), options.dtype),
        norm_(mesh,
              {.weight = weights.weight(config.prefix + "norm"), .epsilon = config.norm_epsilon}),
        head_(config.tied ? VocabParallelHead(mesh, embedding_)
                          : VocabParallelHead(mesh, weights.linear("lm_head"), options.dtype)) {
    for (Index index = 0; index < config.layers; ++index) {
      blocks_.emplace_back(mesh, block_weights(weights, config.block_name(index)), options.dtype);
      detail::report(options.progress, index + 1, config.layers);
    }
  }

  BlockWeights block_weights(const detail::WeightReader& weights, const std::string& block) const {
    const auto linear = [&](const char* name) { return weights.linear(block + name); };
    const auto norm = [&](const char* name) {
      return NormParameters{.weight = weights.weight(block + name),
                            .epsilon = config_.norm_epsilon};
    };
    return {norm("input_layernorm"),
            AttentionWeights{.q = linear("self_attn.q_proj"),
                             .k = linear("self_attn.k_proj"),
                             .v = linear("self_attn.v_proj"),
                             .out = linear("self_attn.o_proj"),
                             .head_dim = config_.head_dim,
                             .causal = true},
            norm("post_attention_layernorm"),
            MlpWeights{.gate = linear("mlp.gate_proj"),
                       .up = linear("mlp.up_proj"),
                       .down = linear("mlp.down_proj")}};
  }

  Rotation rotation(const Tensor& position_ids, const TokenShare& tokens) const {
    Tensor positions = from_values(indices_of(tokens.gathered));
    if (position_ids) {
      positions =
          detail::select_rows(position_ids.transpose(0, 1), tokens.gathered).transpose(0, 1);
      if (positions.size(0) == 1) positions = positions.select(0, 0);
    }
    return make_rotation(mesh_.device(), positions.unflatten(-1, {positions.size(-1), 1}),
                         config_.rope_frequencies);
  }

  /// [batch, own tokens, hidden] after the last block.
  Tensor hidden(const LlamaInputs& inputs, const TokenShare& tokens,
                std::vector<KvCache>* caches = nullptr, const Progress& progress = {}) const {
    const AttentionInputs shared{rotation(inputs.position_ids, tokens),
                                 upload(mesh_.device(), inputs.attention_mask, DType::u8),
                                 upload(mesh_.device(), inputs.sequence_ids, DType::i32)};
    Tensor x = embedding_.forward(inputs.input_ids, tokens);
    for (Index index = 0; index < config_.layers; ++index) {
      x = detail::at(blocks_, index)
              .forward(x, tokens, shared, {}, caches ? &detail::at(*caches, index) : nullptr);
      detail::report(progress, index + 1, config_.layers);
    }
    return x;
  }

  Tensor own_logits(const Tensor& x, const TokenShare& tokens) const {
    return head_.forward(norm_.forward(x), tokens);
  }

  /// i64 [batch, 1] on the host: the best word after the last token, the lowest of equals.
  Tensor most_likely(const Tensor& x, const TokenShare& tokens) const {
    const TokenShare one = token_share(1);
    std::vector<Ranges> owners = detail::token_owners(mesh_, one);
    for (Ranges& share : owners) {
      if (!share.empty()) share = {{tokens.total - 1, tokens.total}};
    }
    const Shape whole = x.shape().with(1, tokens.total);
    const Tensor last = redistribute(
        mesh_.replica(), {x, Layout(whole).split(1, detail::token_owners(mesh_, tokens)),
                          Layout(whole).split(1, owners)});
    const Tensor logits = mesh_.device().download(head_.all_logits(own_logits(last, one), one));
    const Rows<const float> rows(logits.select(1, 0));
    std::vector<Index> best;
    for (Index row = 0; row < x.size(0); ++row)
      best.push_back(std::max_element(rows[row], rows[row] + config_.vocabulary) - rows[row]);
    return from_values(best, {x.size(0), 1});
  }

  Mesh<Comm> mesh_;
  LlamaConfig config_;
  VocabParallelEmbedding<Comm> embedding_;
  std::vector<TransformerBlock<Comm>> blocks_;
  Norm<Comm> norm_;
  VocabParallelHead<Comm> head_;
};

}  // namespace tpkit
