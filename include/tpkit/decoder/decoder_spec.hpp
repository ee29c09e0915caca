#pragma once

#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/decoder/block_outline.hpp"
#include "tpkit/io/facts.hpp"
#include "tpkit/runtime/pieces.hpp"

namespace tpkit {

/// What a `Decoder` is built from: whole weights on the host, as `DecoderSpec::weights` gives them.
struct DecoderWeights {
  Linear embedding{};  ///< The token embedding table, [vocabulary, hidden], which may be packed.
  Tensor positions{};  ///< The table of learned positions, [positions, hidden], or absent.
  std::vector<BlockSpec::Weights> blocks{};  ///< All the model's blocks, in order.
  NormWeights norm{};                        ///< Between the last block and the head.
  std::optional<Linear> head{};  ///< [vocabulary, hidden]; absent if the embedding is the head.
  std::vector<LowRank> embedding_adapters{};  ///< What adapters add to the `embedding`.
  bool rounds_inputs = false;                 ///< Whether some linear quantises its input.
  std::optional<PerLayerEmbeddingWeights> per_layer{};  ///< Absent without per-layer inputs.
};

/// A causal language model as plain data. A family is a function from a config to one of these; for
/// a relative of Llama, start from `llama_like`.
///
/// The model looks up each token's embedding, multiplies it by `embedding_scale` and adds any
/// learned position embedding. Each block then computes this, skipping norms not set in `names`:
///
///     x += after_attention(attention(before_attention(x)))
///     x += after_mlp(mlp(before_mlp(x)))
///
/// The final norm and the head give the logits. To give a block other layers, set `edit_block`.
///
/// Where a field is "usually" some key, that is a key of transformers' config.json.
struct DecoderSpec {
  /// The names of the layers in the checkpoint, without the final ".weight" or ".bias". The
  /// examples are Llama's unless another family is named.
  struct Names {
    /// Starts the name of every layer but the head, as "model." does. It may be empty.
    /// `fitted_to` changes it, and `head`, for a file that has another prefix or none.
    std::string prefix{};
    std::string embedding{};  ///< The token embedding, after `prefix`: "embed_tokens". Required.
    /// A learned table of positions, after `prefix`: GPT-2's "wpe". Empty if there is none.
    std::string positions{};
    /// What stands between `prefix` and a block's number: "layers.". The names of a block's norms,
    /// attention and MLP follow that number and a dot.
    std::string blocks{};
    std::string final_norm{};  ///< The norm before the head, after `prefix`: "norm". Required.
    /// The whole name of the linear that gives the logits: "lm_head". It has no bias. Name it even
    /// if it is `tied`, since a file may hold it in place of the embedding.
    std::string head{};
    /// A block's norm of the attention's input: "input_layernorm". Empty if there is none.
    std::string before_attention{};
    /// A block's norm of the attention's result, before that is added to the residual:
    /// "post_attention_layernorm" in Gemma 3 and OLMo 2. Empty if there is none, as in Llama.
    std::string after_attention{};
    /// A block's norm of the MLP's input, which Llama calls "post_attention_layernorm". Empty if
    /// there is none.
    std::string before_mlp{};
    /// A block's norm of the MLP's result, before that is added to the residual:
    /// "post_feedforward_layernorm" in Gemma 3 and OLMo 2. Empty if there is none, as in Llama.
    std::string after_mlp{};
    /// The embedding's whole name, in a file where that is not `prefix` + `embedding`. A family
    /// leaves it empty, and `fitted_to` sets it.
    std::string stored_embedding{};
  };

  Index vocabulary = 0;  ///< The size of the vocabulary. Usually `vocab_size`.
  Index hidden = 0;      ///< The width of a token between layers. Usually `hidden_size`.
  Index layers = 0;      ///< The number of blocks. Usually `num_hidden_layers`.
  Names names{};         ///< Where the layers are in the checkpoint, and which norms a block has.
  /// The kind of the blocks' norms and of the final norm. Those of q and k have their own,
  /// `AttentionSpec::head_norm`.
  NormSpec norm{};
  AttentionSpec attention{};  ///< The attention of every block, which is causal.
  MlpSpec mlp{};              ///< The MLP of every block that has no experts.
  /// The window and the rope of the blocks for which `is_local` is false or unset.
  AttentionSpan span{};
  /// The window and the rope of the blocks for which `is_local` is true. No field is inherited from
  /// `span`.
  AttentionSpan local_span{};
  /// Whether a block, counted from 0, takes `local_span`. If empty, no block does. Usually from
  /// `layer_types`; see `use_windows`.
  std::function<bool(Index block)> is_local{};
  /// The number of learned positions in the table `Names::positions`; a token at a later position
  /// is refused. Usually `n_positions` or `max_position_embeddings`. Unused without that table.
  Index positions = 0;
  /// Multiplies each token's embedding, but not a tied head. Gemma's is sqrt(`hidden`).
  float embedding_scale = 1;
  /// The token id, if any, whose embedding gets no gradient from the lookup, like PyTorch's
  /// `padding_idx`. It has no effect on a forward pass. Usually `pad_token_id`.
  std::optional<Index> padding_id{};
  bool tied = false;  ///< Whether the embedding is also the head. Usually `tie_word_embeddings`.
  /// Warnings for the user about the config, such as keys that were ignored.
  std::vector<std::string> warnings{};
  /// The mixture of experts that blocks have in place of `mlp`. With a count of 0 there is none.
  ExpertsSpec experts{};
  /// Whether a block, counted from 0, keeps `mlp` in a model with experts. If empty, no block does.
  /// Usually from `mlp_only_layers` and `decoder_sparse_step`.
  std::function<bool(Index block)> is_dense{};

  /// The number of multi-token prediction blocks that a file may have after the model's own. They
  /// are not read. Usually `num_nextn_predict_layers`.
  Index drafting_layers = 0;
  /// Why the model may not be trained, such as dropout in its config; empty if it may.
  /// `DecoderFamily::read` sets it.
  std::string training_refusal{};
  /// Optional: edits the `BlockSpec` that the fields above give block `number`, counted from 0. It
  /// may set other sizes, another of tpkit's layers, or a `custom_sublayer`, which rules out plans.
  /// Some families use it; to edit such a spec further, call the earlier function from yours.
  std::function<void(Index number, BlockSpec& block)> edit_block{};
  /// Unless 0, each logit z becomes logit_cap * tanh(z / logit_cap). Usually
  /// `final_logit_softcapping`.
  float logit_cap = 0;
  /// Per-layer embeddings, which each block's `BlockSpec::last` takes in. By default there are
  /// none.
  PerLayerSpec per_layer{};

  /// The full spec of block `number`, counted from 0.
  BlockSpec block(Index number) const {
    BlockSpec spec{HalfBlockSpec{attention, names.before_attention, names.after_attention},
                   HalfBlockSpec{mlp, names.before_mlp, names.after_mlp}, norm, span_of(number)};
    if (has_experts(number)) spec.feed_forward.layer = experts;
    if (per_layer.width > 0) spec.last = HalfBlockSpec{per_layer, "", "post_per_layer_input_norm"};
    if (edit_block) edit_block(number, spec);
    return spec;
  }

  /// Whether a block, counted from 0, has `experts` in place of `mlp`.
  bool has_experts(Index block) const {
    return experts.count > 0 && !(is_dense && is_dense(block));
  }

  /// `local_span` if `is_local` is true for `block`, and otherwise `span`.
  const AttentionSpan& span_of(Index block) const {
    return is_local && is_local(block) ? local_span : span;
  }

  /// The embedding's whole name in the checkpoint, without ".weight".
  std::string embedding_name() const {
    return names.stored_embedding.empty() ? names.prefix + names.embedding : names.stored_embedding;
  }

  /// A copy whose layer names and weight tying match `checkpoint`. A file may have any prefix, and
  /// may store a tied embedding, its head, or both; if both are stored and differ, they are untied.
  /// Throws a FileError if `layers` is more than the file could hold. `read_decoder` calls
  /// this.
  DecoderSpec fitted_to(const Checkpoint& checkpoint) const;

  /// Asks `source` for every weight of the model, and copies none. Throws a FileError that names a
  /// tensor that is missing or misshapen, or an adapter's layer that fits no linear.
  DecoderWeights weights(const WeightSource& source) const;

  /// The model's sizes and the costs of its pieces, for cutting stages and for `outline_of`.
  ModelOutline sizes() const;

 private:
  /// Checks the blocks that read another's keys, and makes tp cut their heads as it cuts that
  /// one's.
  void align_shared_keys(std::vector<BlockSpec::Weights>& blocks) const;

  /// Finds the prefix under which a multimodal model, or a training wrapper, nests the decoder.
  void find_prefixes(const Checkpoint& checkpoint);

  /// PEFT adapts or copies a tied embedding and head separately, but a weight that it merely loads
  /// into either one changes both. If an adapter touches either layer, this unties them, gives each
  /// the shared table as its weight, and returns true.
  bool untie_for_adapters(const WeightSource& source) const;
};

#if TPKIT_DEFINITIONS

TPKIT_INLINE DecoderSpec DecoderSpec::fitted_to(const Checkpoint& checkpoint) const {
  require_blocks(checkpoint, layers);
  DecoderSpec fitted = *this;
  if (checkpoint.tensors().empty()) {
    constexpr Index most = Index{1} << 16;
    if (layers * experts.count <= most) return fitted;
    detail::fail_in(checkpoint.config().file(), "it asks for ", layers, " blocks of ",
                    experts.count, " experts, but without weights the limit is ", most,
                    " experts in all");
  }
  fitted.find_prefixes(checkpoint);
  const Tensor table = checkpoint.find(fitted.embedding_name() + ".weight");
  const Tensor head = checkpoint.find(fitted.names.head + ".weight");
  const bool has_head = head || checkpoint.contains(fitted.names.head + ".weight_packed");
  fitted.tied = tied && (!has_head || !table || detail::are_copies(table, head));
  if (fitted.tied && has_head && !table) fitted.names.stored_embedding = fitted.names.head;
  // If tokens were added before fine-tuning, the resized embedding is saved with the adapter.
  for (const Adapter& adapter : checkpoint.adapters()) {
    const AdapterLayer* own = adapter.find(fitted.embedding_name());
    if (own && own->weight.dims() == 2 && own->weight.size(1) == hidden)
      fitted.vocabulary = own->weight.size(0);
  }
  return fitted;
}

TPKIT_INLINE DecoderWeights DecoderSpec::weights(const WeightSource& source) const {
  const WeightSource body = source.under(names.prefix);
  const bool shares_table = tied && !untie_for_adapters(source);
  DecoderWeights all{source.table(embedding_name(), {vocabulary, hidden})};
  all.embedding_adapters = source.embedding_adapters(embedding_name(), {vocabulary, hidden});
  if (source.statement().updates.tensors.contains(embedding_name() + ".weight"))
    source.note_setting("vocab_size", vocabulary);
  if (!names.positions.empty())
    all.positions = body.embedding(names.positions, {positions, hidden});
  if (per_layer.width > 0)
    all.per_layer = per_layer.embedding_weights(body, hidden, layers, norm, padding_id);
  for (Index index = 0; index < layers; ++index)
    all.blocks.push_back(block(index).weights(body.block(names.blocks, index), hidden));
  align_shared_keys(all.blocks);
  const WeightSource last = source.for_piece(layers + 1);
  all.norm = norm.weights(last, names.prefix + names.final_norm, hidden);
  if (shares_table) {
    last.table(embedding_name(), {vocabulary, hidden});  // The last stage holds it too.
  } else {
    all.head = last.linear(names.head, {vocabulary, hidden}, {.outputs = WeightCut::vocabulary});
  }
  for (Index index = layers; index < layers + std::min<Index>(drafting_layers, 64); ++index)
    source.pass_over(body.block(names.blocks, index).full_name(""));
  source.require_nothing_left();
  all.rounds_inputs = source.statement().rounds_inputs;
  return all;
}

TPKIT_INLINE ModelOutline DecoderSpec::sizes() const {
  ModelOutline outline{.hidden = hidden,
                       .heads = attention.heads,
                       .kv_heads = attention.kv_heads,
                       .head_dim = attention.head_dim,
                       .features = mlp.features,
                       .rotated_pairs = std::ssize(span.rope.frequencies),
                       .vocabulary = vocabulary,
                       .outputs = vocabulary,
                       .causal = true,
                       .tied = tied,
                       .costs = piece_costs(1, layers, 0, detail::real(vocabulary)),
                       .gated = !mlp.gate.empty(),
                       .norms_span_heads = attention.norms_span_heads};
  const BlockOutline usual = outline.block(0);
  outline.experts = {experts.count, experts.chosen, experts.expert.features};
  for (Index index = 0; index < layers; ++index) {
    const BlockSpec own = block(index);
    const std::optional<BlockOutline> known = detail::outline_of_block(own);
    outline.irregular = outline.irregular || !known;
    const BlockOutline sizes = known.value_or(usual);
    outline.block_sizes.push_back(sizes);
    outline.windows.push_back(own.span.window);
    if (const std::optional<Index> source = own.keys_from();
        source && Range{0, index}.contains(*source))
      detail::at(outline.block_sizes, *source).shares_keys = true;
    // A cost is the multiply-adds per token, divided by the hidden size.
    double& cost = detail::at(outline.costs, index + 1) =
        sizes.multiply_adds(hidden) / detail::real(hidden);
    if (!sizes.has_experts) continue;
    outline.experts.blocks.push_back(index);
    cost += detail::real(experts.count + experts.chosen * (experts.expert.gate.empty() ? 2 : 3) *
                                             experts.expert.features);
  }
  if (std::ssize(outline.experts.blocks) == layers) outline.features = experts.shared.features;
  return outline;
}

TPKIT_INLINE void DecoderSpec::align_shared_keys(std::vector<BlockSpec::Weights>& blocks) const {
  const auto attention_of = [&](Index index) {
    return std::get_if<AttentionWeights>(&detail::at(blocks, index).mixer.layer);
  };
  std::vector<std::pair<AttentionWeights*, AttentionWeights*>> readers;
  for (Index index = 0; index < layers; ++index) {
    const std::optional<Index> number = block(index).keys_from();
    if (!number) continue;
    AttentionWeights* const own = attention_of(index);
    AttentionWeights* const source =
        Range{0, index}.contains(*number) ? attention_of(*number) : nullptr;
    detail::require(source && source->k && source->head_dim == own->head_dim &&
                        source->window == own->window &&
                        source->q.out_features() == own->q.out_features() &&
                        source->k.out_features() == own->shared_kv_heads * own->head_dim,
                    "block ", index, " cannot read the keys of block ", *number,
                    ", which must be an earlier attention with keys of its own, and the same "
                    "heads and window");
    source->alignment = std::lcm(
        source->alignment, std::lcm(source->out.share_alignment(), own->out.share_alignment()));
    readers.emplace_back(own, source);
  }
  for (const auto& [own, source] : readers) own->alignment = source->alignment;
}

TPKIT_INLINE void DecoderSpec::find_prefixes(const Checkpoint& checkpoint) {
  const std::string norm_name = names.final_norm + ".weight";
  std::vector<std::string> found;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name != norm_name && !name.ends_with('.' + norm_name)) continue;
    const std::string prefix = name.substr(0, name.size() - norm_name.size());
    const std::string first_block = prefix + names.blocks + "0.";
    const auto next = checkpoint.tensors().lower_bound(first_block);
    if (next != checkpoint.tensors().end() && next->first.starts_with(first_block) &&
        !detail::is_other_model(name))
      found.push_back(prefix);
  }
  if (found.empty() || std::ranges::count(found, names.prefix) > 0) return;
  if (found.size() > 1) checkpoint.fail("it holds several decoders, under ", detail::join(found));
  names.prefix = found[0];
  // The head is a sibling of the decoder's module, or of one of that module's ancestors.
  const auto has_head = [&](const std::string& outer) {
    return !detail::suffixes_of(checkpoint, outer + names.head).empty();
  };
  const auto parent = [](const std::string& prefix) {
    return prefix.substr(0, prefix.rfind('.', prefix.size() - 2) + 1);
  };
  std::string outer = parent(names.prefix);
  while (!outer.empty() && !has_head(outer)) outer = parent(outer);
  if (!has_head(outer) && names.prefix.ends_with(".model.")) outer = parent(names.prefix);
  names.head = outer + names.head;
}

TPKIT_INLINE bool DecoderSpec::untie_for_adapters(const WeightSource& source) const {
  const Checkpoint& checkpoint = source.checkpoint();
  bool touched = false;
  Tensor table;
  for (const Adapter& adapter : checkpoint.adapters()) {
    for (const std::string& name : {names.prefix + names.embedding, names.head}) {
      const AdapterLayer* own = adapter.find(name);
      touched = touched || own != nullptr;
      if (own && own->weight && !own->is_copy && adapter.strength == 1) table = own->weight;
    }
  }
  if (!touched) return false;
  if (!names.stored_embedding.empty() && names.stored_embedding == names.head)
    checkpoint.fail("it has only ", names.head, ", and an adapter needs the embedding apart");
  if (!table) {
    const std::string stored = embedding_name() + ".weight";
    table = checkpoint.floats(stored, checkpoint.shape_of(stored));
  }
  for (const std::string& name : {embedding_name(), names.head})
    source.replace(name + ".weight", table);
  source.note_setting("tie_word_embeddings", false);
  return true;
}

#endif

}  // namespace tpkit
