#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder_spec.hpp"
#include "tpkit/decoder/sequence_cache.hpp"
#include "tpkit/runtime/stages.hpp"

namespace tpkit::detail {

/// A rank's part of a decoder below the final norm: the embeddings, and the blocks.
///
/// Blocks and stages hand on a list of tensors. The first is the hidden state, [batch, own tokens,
/// hidden]. Any per-layer inputs follow, and then k and v of each block whose keys others read.
template <Communicator Comm>
class Trunk {
 public:
  Trunk(const Mesh<Comm>& mesh, const Stages<Comm>& stages, const Checkpoint& checkpoint,
        const DecoderSpec& spec, const std::shared_ptr<const DecoderWeights>& weights,
        const ModelOptions& options)
      : mesh_(mesh),
        stages_(stages),
        blocks_(stages.own_blocks(
            checkpoint, options.progress,
            [group = ExpertGroup(mesh, options.experts), weights, dtype = options.dtype](
                Index number) { return DecoderBlock(group, at(weights->blocks, number), dtype); })),
        has_per_layer_(weights->per_layer),
        carried_(has_per_layer_ ? 2 : 1),
        captures_(can_capture(mesh, options)) {
    for (Index number = 0; number < spec.layers; ++number) wire(spec.block(number));
    if (!stages.holds_input()) return;
    embedding_ = embedding_of(mesh, spec, *weights, options.dtype);
    if (weights->positions)
      positions_.emplace(mesh, weights->positions, options.dtype,
                         spec.names.prefix + spec.names.positions);
    if (const auto& inputs = weights->per_layer) per_layer_.emplace(mesh, *inputs, options.dtype);
  }

  static VocabParallelEmbedding<Comm> embedding_of(const Mesh<Comm>& mesh, const DecoderSpec& spec,
                                                   const DecoderWeights& weights, DType dtype) {
    return {mesh,
            weights.embedding,
            dtype,
            {spec.embedding_scale, spec.padding_id, weights.embedding_adapters}};
  }

  /// Absent except in the first stage.
  const std::optional<VocabParallelEmbedding<Comm>>& embedding() const { return embedding_; }
  const BlockStore<DecoderBlock<Comm>>& blocks() const { return blocks_; }
  /// Each of the blocks' ropes, once.
  const std::vector<Rope>& ropes() const { return ropes_; }
  Parameters parameters() const {
    return parameters_of(embedding_, positions_, per_layer_, blocks_);
  }

  /// `batch` as a pass with a cache takes it.
  PackedBatch for_cache(const PackedBatch& batch) const {
    return captures_ && batch.is_step() ? batch.in_bucket() : batch;
  }

  /// Does a stage's `work`, up to the output layers, on what the stage before `carried` to it.
  Tensors run(const StageWork& work, Tensors carried, const PackedBatch& batch,
              const TokenShare& tokens, SequenceCache* cache,
              const RouterObserver& observer = {}) const {
    const bool is_step = cache && batch.is_step() && !has_custom_layers_;
    const auto of_pass = std::make_shared<SublayerInputs>(SublayerInputs{
        is_step ? tokens.replicated_over_tp() : tokens, batch.sequences, {}, observer});
    if (work.input) carried = embed(batch, of_pass->tokens, work.tape);
    std::vector<Rotation> rotations;
    for (const Rope& rope : ropes_)
      rotations.push_back(batch.rotation(mesh_.device(), rope, tokens.gathered));
    if (!cache)
      of_pass->attention.sequence_starts = upload(mesh_.device(), batch.sequence_starts());
    if (!is_step) return through_blocks(work, std::move(carried), of_pass, rotations, cache);

    const auto step = [&](Tensors given) {
      const std::size_t count = given.size() - 2 * rotations.size();
      for (std::size_t i = 0; i < rotations.size(); ++i)
        rotations[i] = {given[count + 2 * i], given[count + 2 * i + 1], rotations[i].pairing};
      given.resize(count);
      Tensor update;
      given = through_blocks(work, std::move(given), of_pass, rotations, cache, &update);
      if (update) given[0] = add(mesh_.device(), given[0], update);
      if (work.output) given[0] = given[0].slice(1, at(tokens.tp, mesh_.tp().rank()));
      return given;
    };
    for (const Rotation& rotation : rotations)
      carried.insert(carried.end(), {rotation.cos, rotation.sin});
    if constexpr (capabilities_of<typename Comm::Device>.graphs) {
      if (batch.repeats && !work.blocks.empty())
        return cache->replay(mesh_.replica(), identity_, work.blocks.start, carried, step);
    }
    return step(std::move(carried));
  }

 private:
  /// Whether graphs may serve the steps, if the layers allow it. It is the same on all ranks.
  /// Replicas differ in their steps, so they must have nothing to exchange.
  static bool can_capture(const Mesh<Comm>& mesh, const ModelOptions& options) {
    if constexpr (capabilities_of<typename Comm::Device>.graphs) {
      const bool shares_experts =
          mesh.axis("dp").size() > 1 && std::ranges::count(expert_axes(options.experts), "dp") > 0;
      return mesh.device().uses_graphs() && options.offload < Offload::blocks &&
             mesh.axis("fsdp").size() == 1 && !shares_experts &&
             (mesh.replica().size() == 1 || options_of(mesh.replica()).capturable);
    }
    return false;
  }

  /// See `DecoderBlock::forward` for `update`.
  Tensors through_blocks(const StageWork& work, Tensors carried,
                         const std::shared_ptr<SublayerInputs>& of_pass,
                         const std::vector<Rotation>& rotations, SequenceCache* cache,
                         Tensor* update = nullptr) const {
    const auto block = [this, of_pass, rotations, cache, update](Index number, const Tensors& in) {
      const auto [rope, keys, reads_keys] = at(wiring_, number);
      SublayerInputs own = *of_pass;
      own.attention.rotation = at(rotations, rope);
      if (has_per_layer_) own.per_layer_input = in[1].select(2, number);
      SharedKeys shared = reads_keys ? SharedKeys{in[keys], in[keys + 1]} : SharedKeys{};
      if (keys > 0) own.attention.shared_keys = &shared;
      const auto used = blocks_.use(number);
      Tensors out{cache ? cache->forward(number, *used, in[0], std::move(own), update)
                        : used->forward(in[0], std::move(own))};
      if (keys == 0 || reads_keys) return out;
      out.resize(keys);
      out.insert(out.end(), {shared.k, shared.v});
      return out;
    };
    return stages_.through_blocks(work, std::move(carried), block);
  }

  /// What a block gets besides the hidden state.
  struct Wiring {
    Index rope;            // Among `ropes_`.
    std::size_t keys = 0;  // The place of its k among the carried tensors, or 0 if it shares none.
    bool reads_keys = false;
  };

  void wire(const BlockSpec& block) {
    Wiring own{std::ranges::find(ropes_, block.span.rope) - ropes_.begin()};
    if (own.rope == std::ssize(ropes_)) ropes_.push_back(block.span.rope);
    if (const std::optional<Index> source = block.keys_from()) {
      std::size_t& place = at(wiring_, *source).keys;
      if (place == 0) place = std::exchange(carried_, carried_ + 2);
      own = {own.rope, place, true};
    }
    wiring_.push_back(own);
    for (const HalfBlockSpec& half :
         {block.mixer, block.feed_forward, block.last.value_or(block.mixer)}) {
      has_custom_layers_ = has_custom_layers_ || std::holds_alternative<CustomSpec>(half.layer);
      // Each step leaves a recurrent state at a new address.
      captures_ = captures_ && !has_custom_layers_ && half.state() != StateKind::recurrent;
    }
  }

  Tensors embed(const PackedBatch& batch, const TokenShare& tokens, const Tape& tape) const {
    const Tensor ids = batch.table(batch.ids);
    Tensors x(carried_);
    x[0] = held(embedding_).forward(ids, tokens, tape);
    if (positions_)
      x[0] = add(mesh_.device(), x[0],
                 positions_->forward(batch.table(batch.positions), tokens, tape));
    if (per_layer_) x[1] = per_layer_->forward(ids, x[0], tokens);
    return x;
  }

  Mesh<Comm> mesh_;
  Stages<Comm> stages_;
  BlockStore<DecoderBlock<Comm>> blocks_;
  bool has_per_layer_;
  std::size_t carried_;  // How many tensors are handed on.
  bool captures_;
  bool has_custom_layers_ = false;  // They may count on the usual share of the tokens.
  std::shared_ptr<const void> identity_ = std::make_shared<char>();  // Shared with copies alone.
  std::vector<Rope> ropes_;
  std::vector<Wiring> wiring_;
  std::optional<VocabParallelEmbedding<Comm>> embedding_;
  std::optional<VocabParallelEmbedding<Comm>> positions_;
  std::optional<PerLayerEmbedding<Comm>> per_layer_;
};

}  // namespace tpkit::detail
