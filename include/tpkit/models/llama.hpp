#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/core/progress.hpp"
#include "tpkit/layers/block.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/models/llama_inputs.hpp"
#include "tpkit/models/stages.hpp"

namespace tpkit {

struct LlamaOptions {
  DType dtype = DType::f32;
  Progress progress{};      ///< Counts the blocks loaded.
  int stages_per_rank = 1;  ///< Along pp. More than one interleaves them.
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
  /// This rank's, by their number in the model.
  const std::map<Index, TransformerBlock<Comm>>& blocks() const { return blocks_; }
  Parameters parameters() const { return parameters_of(embedding_, blocks_, norm_, head_); }

  /// How this model divides `count` tokens.
  TokenShare token_share(Index count) const { return mesh_.tokens(count, TokenOrder::zigzag); }

  /// The logits, f32 [batch, tokens, vocabulary] on the device. As in transformers' forward,
  /// positions default to 0, 1, 2... whatever the mask.
  Tensor forward(const LlamaInputs& inputs, const Progress& progress = {}) const {
    const Shape shape = inputs.checked_shape(config_);
    const TokenShare tokens = token_share(shape[1]);
    Tensor x = hidden(inputs, tokens, nullptr, progress);
    if (head_) x = head_->all_logits(own_logits(x, tokens), tokens);
    return stages_.from_output(x, {shape[0], shape[1], config_.vocabulary}, DType::f32);
  }

  /// The mean cross entropy of each position against the next of `labels`, passing over negative
  /// ones; zero if all are. Replicas divide the rows among them.
  float loss(const LlamaInputs& inputs, const Tensor& labels) const {
    return backward(inputs, labels, {.schedule = ScheduleKind::forward_only});
  }

  /// Returns the same, and adds its gradient to the `parameters`.
  float backward(const LlamaInputs& inputs, const Tensor& labels,
                 const BackwardOptions& options = {}) const {
    const Shape shape = inputs.checked_shape(config_, labels);
    std::vector<Index> next = to_values<Index>(labels);
    std::shift_left(next.begin(), next.end(), 1);
    for (Index row = 1; row <= shape[0]; ++row) detail::at(next, row * shape[1] - 1) = -1;
    const Index counted = std::ranges::count_if(next, [](Index label) { return label >= 0; });
    const Tensor targets = Tensor::borrow(next.data(), shape);
    const TokenShare tokens = token_share(shape[1]);

    return stages_.loss(
        shape[0], options, [&](Range pieces, Range rows, Tensor x, const Tape& tape) {
          x = run(pieces, std::move(x), inputs.slice(rows), tokens, {tape, options.recompute});
          if (!pieces.contains(config_.layers + 1)) return x;
          const Tensor losses =
              detail::held(head_).losses(own_logits(x, tokens), targets.slice(0, rows), tokens);
          // All of a tp group have these losses, and each counts those of its own tokens.
          return sum(mesh_.device(), losses.slice(1, detail::at(tokens.tp, mesh_.tp().rank())),
                     1 / static_cast<float>(std::max<Index>(counted, 1)));
        });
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
    std::map<Index, KvCache> caches;
    Tensor ids = host_tensor({shape[0], count}, DType::i64);
    for (Index index = 0; index < count; ++index) {
      const TokenShare tokens = token_share(step.input_ids.size(1));
      Tensor x = hidden(step, tokens, &caches);
      if (head_) x = last_logits(x, tokens);
      step.input_ids =
          most_likely(stages_.from_output(x, {shape[0], 1, config_.vocabulary}, DType::f32));
      host_copy(ids.slice(1, {index, index + 1}), step.input_ids);
      for (Index& position : positions) ++position;
      step.position_ids = from_values(positions, {std::ssize(positions), 1});
      detail::report(progress, index + 1, count);
    }
    return ids;
  }

 private:
  /// What a pass through some pieces may need besides its inputs.
  struct Extras {
    Tape tape{};
    bool recompute = false;
    std::map<Index, KvCache>* caches = nullptr;
    Progress progress{};
  };

  Llama(const Mesh<Comm>& mesh, const detail::WeightReader& weights, const LlamaConfig& config,
        const LlamaOptions& options)
      : mesh_(mesh),
        config_(config),
        stages_(mesh, detail::piece_costs(config), options.stages_per_rank) {
    const auto embedding = [&] {
      return VocabParallelEmbedding(mesh, weights.weight(config.embedding), options.dtype,
                                    config.embedding);
    };
    if (stages_.holds_input()) embedding_ = embedding();
    for (Index index = 0; index < config.layers; ++index) {
      if (!stages_.holds(index + 1)) continue;
      blocks_.try_emplace(index, mesh, block_weights(weights, config.block_name(index)),
                          options.dtype);
      detail::report(options.progress, index + 1, config.layers);
    }
    if (!stages_.holds_output()) return;
    norm_.emplace(mesh, weights.norm(config.prefix + "norm", config.norm_epsilon));
    if (config.tied) {
      head_.emplace(mesh, embedding_ ? *embedding_ : embedding());
    } else {
      head_.emplace(mesh, weights.linear("lm_head"), options.dtype);
    }
  }

  BlockWeights block_weights(const detail::WeightReader& weights, const std::string& block) const {
    const auto linear = [&](const char* name) { return weights.linear(block + name); };
    const auto norm = [&](const char* name) {
      return weights.norm(block + name, config_.norm_epsilon);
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

  /// The embedding and the blocks among `pieces`. Returns [batch, own tokens, hidden].
  Tensor run(Range pieces, Tensor x, const LlamaInputs& inputs, const TokenShare& tokens,
             const Extras& extras) const {
    const AttentionInputs shared{rotation(inputs.position_ids, tokens),
                                 upload(mesh_.device(), inputs.attention_mask, DType::u8),
                                 upload(mesh_.device(), inputs.sequence_ids, DType::i32)};
    if (pieces.contains(0))
      x = detail::held(embedding_).forward(inputs.input_ids, tokens, extras.tape);
    for (const auto& [index, block] : blocks_) {
      if (!pieces.contains(index + 1)) continue;
      KvCache* cache = extras.caches ? &(*extras.caches)[index] : nullptr;
      x = detail::maybe_recompute(extras.recompute, mesh_.device(), {x},
                                  [layer = &block, tokens, shared, cache](const Tensors& in) {
                                    return layer->forward(in[0], tokens, shared, {}, cache);
                                  });
      detail::report(extras.progress, index + 1, config_.layers);
    }
    return x;
  }

  /// What the last block gives, on the ranks that hold the head.
  Tensor hidden(const LlamaInputs& inputs, const TokenShare& tokens,
                std::map<Index, KvCache>* caches, const Progress& progress = {}) const {
    return stages_.forward([&](Range pieces, Tensor x) {
      return run(pieces, std::move(x), inputs, tokens, {.caches = caches, .progress = progress});
    });
  }

  Tensor own_logits(const Tensor& x, const TokenShare& tokens) const {
    return detail::held(head_).forward(detail::held(norm_).forward(x), tokens);
  }

  /// f32 [batch, 1, vocabulary], for the last token.
  Tensor last_logits(const Tensor& x, const TokenShare& tokens) const {
    const TokenShare one = token_share(1);
    std::vector<Ranges> owners = detail::token_owners(mesh_, one);
    for (Ranges& share : owners) {
      if (!share.empty()) share = {{tokens.total - 1, tokens.total}};
    }
    const Shape whole = x.shape().with(1, tokens.total);
    const Tensor last = redistribute(
        mesh_.replica(), {x, Layout(whole).split(1, detail::token_owners(mesh_, tokens)),
                          Layout(whole).split(1, owners)});
    return detail::held(head_).all_logits(own_logits(last, one), one);
  }

  /// i64 [batch, 1] on the host: each row's best word, the lowest of equals.
  Tensor most_likely(const Tensor& logits) const {
    const Tensor host = mesh_.device().download(logits);
    const Rows<const float> rows(host.select(1, 0));
    std::vector<Index> best;
    for (Index row = 0; row < host.size(0); ++row)
      best.push_back(std::max_element(rows[row], rows[row] + config_.vocabulary) - rows[row]);
    return from_values(best, {host.size(0), 1});
  }

  Mesh<Comm> mesh_;
  LlamaConfig config_;
  detail::ModelStages<Comm> stages_;
  std::optional<VocabParallelEmbedding<Comm>> embedding_;
  std::map<Index, TransformerBlock<Comm>> blocks_;
  std::optional<Norm<Comm>> norm_;
  std::optional<VocabParallelHead<Comm>> head_;
};

}  // namespace tpkit
