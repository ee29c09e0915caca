#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/model/experts_spec.hpp"
#include "tpkit/model/layer_specs.hpp"
#include "tpkit/model/outline.hpp"
#include "tpkit/model/pieces.hpp"
#include "tpkit/model/rope.hpp"

namespace tpkit {

/// How a block's attention looks back.
struct AttentionSpan {
  Index window = 0;  ///< The keys that a query sees, itself included; 0 for all.
  Rope rope{};
};

/// What a `Decoder` is built from: whole weights on the host.
struct DecoderWeights {
  struct Block {
    BlockNorms norms;
    AttentionWeights attention;
    MlpWeights mlp{};
    ExpertsWeights experts{};  ///< In place of `mlp`, if the spec says so.
  };

  Tensor embedding{};
  Tensor positions{};  ///< If they are learned.
  std::vector<Block> blocks{};
  NormWeights norm{};
  std::optional<Linear> head{};  ///< Unless it is tied.
};

/// A causal language model as plain data. A family is a function from a config to one of these.
struct DecoderSpec {
  /// Of layers. An empty one means that there is no such layer.
  struct Names {
    std::string prefix{};  ///< Of all but the head.
    std::string embedding{};
    std::string positions{};  ///< A learned embedding of positions.
    std::string blocks{};     ///< Up to a block's number, such as "layers.".
    std::string final_norm{};
    std::string head{};
    /// A block's norms.
    std::string before_attention{};
    std::string after_attention{};
    std::string before_mlp{};
    std::string after_mlp{};
    /// The embedding's whole name, in a file where that is not `prefix` + `embedding`.
    std::string stored_embedding{};
  };

  Index vocabulary = 0;
  Index hidden = 0;
  Index layers = 0;
  Names names{};
  NormSpec norm{};
  AttentionSpec attention{};
  MlpSpec mlp{};
  AttentionSpan span{};
  AttentionSpan local_span{};                   ///< In place of `span`,
  std::function<bool(Index block)> is_local{};  ///< in the blocks that this chooses.
  Index positions = 0;                          ///< The rows of `names.positions`.
  float embedding_scale = 1;
  std::optional<Index> padding_id{};            ///< Its embedding gets no gradient from the lookup.
  bool tied = false;                            ///< Whether the embedding is also the head.
  std::vector<std::string> warnings{};          ///< About the config, for the user.
  ExpertsSpec experts{};                        ///< In place of `mlp`, unless their count is 0,
  std::function<bool(Index block)> is_dense{};  ///< in the blocks that this does not choose.

  bool has_experts(Index block) const {
    return experts.count > 0 && !(is_dense && is_dense(block));
  }

  const AttentionSpan& span_of(Index block) const {
    return is_local && is_local(block) ? local_span : span;
  }

  std::string embedding_name() const {
    return names.stored_embedding.empty() ? names.prefix + names.embedding : names.stored_embedding;
  }

  /// The same model as `checkpoint` names it. A file may lack the prefix, and of two tied tensors
  /// it may keep either or both. If those differ, each is used as it is.
  DecoderSpec fitted_to(const Checkpoint& checkpoint) const {
    require_blocks(checkpoint, layers);
    DecoderSpec fitted = *this;
    if (checkpoint.tensors().empty()) {
      constexpr Index most = Index{1} << 16;
      if (layers * experts.count <= most) return fitted;
      detail::fail_in(checkpoint.config().file(), "it asks for ", layers, " blocks of ",
                      experts.count, " experts, but without weights the limit is ", most,
                      " experts in all");
    }
    if (checkpoint.contains(names.final_norm + ".weight")) fitted.names.prefix.clear();
    const Tensor table = checkpoint.find(fitted.embedding_name() + ".weight");
    const Tensor head = checkpoint.find(names.head + ".weight");
    const bool has_head = head || checkpoint.contains(names.head + ".weight_packed");
    fitted.tied = tied && (!has_head || !table || are_copies(table, head));
    if (fitted.tied && has_head && !table) fitted.names.stored_embedding = names.head;
    return fitted;
  }

  /// The one statement of a decoder's weights.
  DecoderWeights weights(const WeightSource& source) const {
    const WeightSource body = source.under(names.prefix);
    DecoderWeights all{source.embedding(embedding_name(), {vocabulary, hidden})};
    if (!names.positions.empty())
      all.positions = body.embedding(names.positions, {positions, hidden});
    for (Index index = 0; index < layers; ++index) {
      const WeightSource block = body.block(names.blocks, index);
      const auto optional_norm = [&](const std::string& name) {
        return name.empty() ? std::nullopt : std::optional(norm.weights(block, name, hidden));
      };
      all.blocks.push_back(DecoderWeights::Block{
          BlockNorms{optional_norm(names.before_attention), optional_norm(names.after_attention),
                     optional_norm(names.before_mlp), optional_norm(names.after_mlp)},
          attention.weights(block, hidden)});
      if (has_experts(index)) {
        all.blocks.back().experts = experts.weights(block, hidden);
      } else {
        all.blocks.back().mlp = mlp.weights(block, hidden);
      }
      all.blocks.back().attention.causal = true;
      all.blocks.back().attention.window = span_of(index).window;
    }
    const WeightSource last = source.for_piece(layers + 1);
    all.norm = norm.weights(last, names.prefix + names.final_norm, hidden);
    if (tied) {
      last.embedding(embedding_name(), {vocabulary, hidden});  // The last stage holds it too.
      for (const Adapter& adapter : source.checkpoint().adapters()) {
        if (adapter.find(names.head) == nullptr) continue;
        detail::fail_in(adapter.title, "tpkit cannot adapt ", names.head,
                        " while it is tied to the embedding; have PEFT merge this adapter");
      }
    } else {
      all.head = last.linear(names.head, {vocabulary, hidden}, {.outputs = WeightCut::words});
    }
    source.require_nothing_left();
    return all;
  }

  ModelOutline sizes() const {
    // Costs count the products with a row of the hidden width, for each token.
    const auto cost_of = [](const MlpSpec& one) {
      return (one.gate.empty() ? 2 : 3) * one.features;
    };
    const Index mixing = 2 * (attention.heads + attention.kv_heads) * attention.head_dim;
    const Index block = mixing + cost_of(mlp);
    ModelOutline outline{
        .hidden = hidden,
        .heads = attention.heads,
        .kv_heads = attention.kv_heads,
        .head_dim = attention.head_dim,
        .features = mlp.features,
        .rotated_pairs = std::ssize(span.rope.frequencies),
        .words = vocabulary,
        .outputs = vocabulary,
        .causal = true,
        .tied = tied,
        .costs = piece_costs(1, layers, detail::real(block), detail::real(vocabulary)),
        .gated = !mlp.gate.empty(),
        .norms_span_heads = attention.norms_span_heads};
    outline.experts = {experts.count, experts.chosen, experts.expert.features};
    for (Index index = 0; index < layers; ++index) {
      outline.windows.push_back(span_of(index).window);
      if (!has_experts(index)) continue;
      outline.experts.blocks.push_back(index);
      detail::at(outline.costs, index + 1) =
          detail::real(mixing + experts.count + experts.chosen * cost_of(experts.expert));
    }
    if (std::ssize(outline.experts.blocks) == layers) outline.features = 0;
    return outline;
  }

 private:
  static bool are_copies(const Tensor& a, const Tensor& b) {
    return !a.empty() && a.shape() == b.shape() && a.dtype() == b.dtype() && a.is_contiguous() &&
           b.is_contiguous() &&
           std::memcmp(a.address(), b.address(), detail::to_size(a.bytes())) == 0;
  }
};

}  // namespace tpkit
