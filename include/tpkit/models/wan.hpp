#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tpkit/diffusion/patches.hpp"
#include "tpkit/diffusion/timesteps.hpp"
#include "tpkit/layers/cross_attention.hpp"
#include "tpkit/models/family.hpp"
#include "tpkit/models/wan_config.hpp"

namespace tpkit {

/// Computes a scalar loss for the batch items `rows`, from the output for those items.
using WanLoss = std::function<Tensor(const Tensor& sample, Range rows)>;

/// Wan, the video diffusion transformer, on any mesh. Patches, time and the final layer stay f32.
template <Communicator Comm>
class Wan {
 public:
  /// The usual block, with a cross-attention between its halves.
  struct Block : TransformerBlock<Comm> {
    std::optional<Norm<Comm>> cross_norm;  ///< Of the cross-attention's input, if there is one.
    CrossAttention<Comm> cross;            ///< From the video's tokens to the text.
    Parameter table;  ///< [1, 6, hidden]: the block's offset to the shared modulation.

    /// This rank's parts of all the block's weights.
    Parameters parameters() const {
      return parameters_of(table, TransformerBlock<Comm>::parameters(), cross_norm, cross);
    }
  };

  /// Copies this rank's part of the weights to its device. Does not communicate.
  Wan(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const ModelOptions& options = {})
      : Wan(mesh, checkpoint, WanConfig::read(checkpoint).weights(WeightSource(checkpoint)),
            options) {}

  /// What was read from the checkpoint's config.
  const WanConfig& config() const { return config_; }
  /// This rank's blocks, whether offloaded or not.
  const BlockStore<Block>& blocks() const { return blocks_; }
  /// This rank's parts of the weights that can be trained. Offloaded blocks have none.
  Parameters parameters() const {
    return parameters_of(patches_, patch_bias_, time_, text_, blocks_, final_table_, out_);
  }

  /// This rank's share of a sequence of `count` tokens.
  TokenShare token_share(Index count) const { return mesh_.tokens(count); }

  /// The velocity, f32 [batch, out_channels, frames, height, width], whole and on the device. All
  /// ranks must call it.
  Tensor forward(const WanInputs& inputs, const Progress& progress = {}) const {
    inputs.checked_grid(config_);
    const auto stage = [&](const StageWork& work, const Tensors& x) {
      return run(work, x, inputs);
    };
    return stages_.from_output(stages_.forward(stage, progress), 0,
                               inputs.hidden_states.shape().with(1, config_.out_channels),
                               DType::f32);
  }

  /// Returns the sum of `loss` over the parts of the batch that replicas and microbatches take, and
  /// adds its gradient to the `parameters`. All ranks must call it.
  float backward(const WanInputs& inputs, const WanLoss& loss,
                 const BackwardOptions& options = {}) const {
    inputs.checked_grid(config_);
    return stages_.loss(inputs.hidden_states.size(0), options,
                        [&](const StageWork& work, Tensors x) {
                          x = run(work, x, inputs.slice(work.rows));
                          return work.output ? Tensors{stages_.term_of(loss(x[0], work.rows))} : x;
                        });
  }

 private:
  /// What stages pass on: own tokens, the whole text, and per distinct timestep its embedding and
  /// its modulation.
  enum Carried : std::uint8_t { rows, text, time, modulation };

  Wan(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const WanWeights& all,
      const ModelOptions& options)
      : mesh_(mesh_for_model(mesh, all.rounds_inputs)),
        config_(WanConfig::read(checkpoint)),
        dtype_(options.dtype),
        stages_(mesh_, config_.sizes().costs, options.stages_per_rank, options.offload),
        blocks_(
            stages_.own_blocks(checkpoint, options.progress,
                               [mesh = mesh_, blocks = all.blocks, dtype = dtype_](Index index) {
                                 return make_block(mesh, detail::at(blocks, index), dtype);
                               })) {
    if (stages_.holds_input()) {
      patches_ = {mesh_, all.patches, config_.prefix + "patch_embedding.weight"};
      patch_bias_ = {mesh_, all.patch_bias, config_.prefix + "patch_embedding.bias"};
      for (const Linear& layer : {all.time_in, all.time_out, all.modulation})
        time_.emplace_back(mesh_, layer);
      for (const Linear& layer : {all.text_in, all.text_out})
        text_.emplace_back(mesh_, layer, dtype_);
    }
    if (!stages_.holds_output()) return;
    final_table_ = {mesh_, all.final_table,
                    config_.prefix + detail::WanNames{config_.original_names}.final_table};
    out_.emplace(mesh_, all.out);
  }

  static Block make_block(const Mesh<Comm>& mesh, const WanWeights::Block& weights, DType dtype) {
    std::optional<Norm<Comm>> cross_norm;
    if (weights.cross_norm) cross_norm.emplace(mesh, *weights.cross_norm);
    return {TransformerBlock<Comm>(mesh, weights.plain, dtype), cross_norm,
            CrossAttention<Comm>(mesh, weights.cross, dtype),
            Parameter(mesh, weights.table, weights.table_name)};
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  Tensors run(const StageWork& work, Tensors x, const WanInputs& inputs) const {
    const Shape grid = inputs.checked_grid(config_);
    const TokenShare tokens = work.with_rows(token_share(grid.count()));
    const Timesteps times =
        distinct_timesteps(inputs.timestep, inputs.hidden_states.size(0), tokens);
    const Tensor tags = upload(device(), times.tags);
    if (work.input) x = embed(inputs, times.values, tokens, work.tape);

    // Frames, height and width divide a head's rope pairs; frames get any remainder.
    const Index pairs = config_.head_dim / 6;
    const AttentionInputs shared{grid_rotation(device(), grid, tokens.gathered,
                                               {config_.head_dim / 2 - 2 * pairs, pairs, pairs},
                                               10000, Pairing::neighbours)};
    const auto block = [this, tokens, shared, tags](Index i, const Tensors& in) {
      const std::shared_ptr<const Block> own = blocks_.use(i);
      const auto by = BlockModulation::from_table(plus(in[modulation], own->table), tags);
      Tensor y = own->mix(in[rows], tokens, shared, by);
      const auto asking = [&] { return own->cross_norm ? own->cross_norm->forward(y) : y; };
      y = add(device(), y, own->cross.forward(asking(), tokens, in[text]));
      return own->feed_forward(y, tokens, by);
    };
    x = stages_.through_blocks(work, std::move(x), block);
    if (!work.output) return x;

    const Tensor table = plus(concatenate(device(), {x[time], x[time]}, 1), final_table_);
    const Tensor normed =
        normalize(device(), cast(device(), x[rows], DType::f32), config_.plain_norm(),
                  {TaggedRows{table.select(1, 0), tags}, TaggedRows{table.select(1, 1), tags}});
    return {from_patches(device(), all_tokens(mesh_, held(out_).forward(normed), tokens), grid,
                         config_.patch)};
  }

  Tensors embed(const WanInputs& inputs, const std::vector<float>& times, const TokenShare& tokens,
                const Tape& tape) const {
    // A convolution whose stride is its size is a linear on each patch.
    const Tensor own = tape.constant(
        upload(device(), to_patches(inputs.hidden_states, config_.patch, tokens.own), DType::f32));
    const Linear projection{patches_.value(own).flatten(1, -1), patch_bias_.value(own)};
    const Tensor prompt = tape.constant(upload(device(), inputs.encoder_hidden_states, dtype_));
    const Tensor waves =
        tape.constant(upload(device(), sinusoids(times, config_.time_frequencies)));
    const auto after = [&](Activation activation, const Tensor& x, const auto& layer) {
      return layer.forward(activate(device(), x, activation));
    };
    const Tensor embedded = after(Activation::silu, time_[0].forward(waves), time_[1]);
    const Tensor projected =
        detail::apply_linear(device(), own, projection, DType::f32, std::identity{}, {}, {},
                             detail::exact_backward(mesh_, mesh_.alone(), mesh_.replica()));
    return {cast(device(), projected, dtype_),
            after(Activation::gelu_tanh, text_[0].forward(prompt), text_[1]), embedded,
            after(Activation::silu, embedded, time_[2])};
  }

  /// [times, n * width] plus a `table` [1, n, width] -> [times, n, width]
  Tensor plus(const Tensor& by_time, const Parameter& table) const {
    const Tensor own = table.value(by_time);
    const Tensor repeated =
        take_rows(device(), own.flatten(1, 2), zeros(device(), {by_time.size(0)}, DType::i64));
    return shared_by_tokens(mesh_, add(device(), by_time, repeated))
        .unflatten(1, {own.size(1), own.size(2)});
  }

  Mesh<Comm> mesh_;
  WanConfig config_;
  DType dtype_;
  Stages<Comm> stages_;
  BlockStore<Block> blocks_;
  Parameter patches_, patch_bias_, final_table_;
  std::vector<ReplicatedLinear<Comm>> time_, text_;
  std::optional<ReplicatedLinear<Comm>> out_;
};

/// Wan as an entry for `read_model`. Its inputs are named as in `WanInputs`, and its output is
/// "sample".
template <Communicator Comm>
Family<Comm> wan_family() {
  const auto read = [](const WeightSource& source) {
    Blueprint<Comm> model{describe<WanInputs>("Wan", WanConfig::read(source.checkpoint()), source)};
    model.build = [source](const Mesh<Comm>& mesh, const ModelOptions& options) {
      const auto forward = [](const Wan<Comm>& wan, const TensorMap& in, const Progress& progress) {
        return TensorMap{{"sample", wan.forward(inputs_from<WanInputs>(in), progress)}};
      };
      return AnyModel<Comm>(Wan(mesh, source.checkpoint(), options), forward);
    };
    return model;
  };
  return {"WanTransformer3DModel", read, WanConfig::has_original_names};
}

}  // namespace tpkit
