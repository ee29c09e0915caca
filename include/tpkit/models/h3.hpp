#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/core/progress.hpp"
#include "tpkit/models/h3_input_layers.hpp"
#include "tpkit/models/stages.hpp"

namespace tpkit {

struct H3Options {
  /// Of the blocks. Patch projections, time and the final layer stay f32.
  DType dtype = DType::f32;
  QkvOrder qkv_order = QkvOrder::stacked;
  Progress progress{};      ///< Counts the blocks loaded.
  int stages_per_rank = 1;  ///< Along pp. More than one interleaves them.
};

/// The loss of some `rows` of a batch, as one element, from the outputs for those rows.
using H3Loss = std::function<Tensor(const H3Outputs& outputs, Range rows)>;

/// MiniMax-H3, the video and audio diffusion transformer, on any mesh.
template <Communicator Comm>
class H3 {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate.
  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Options& options = {})
      : H3(mesh, checkpoint, H3Config::read(checkpoint), options) {}

  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Config& config,
     const H3Options& options)
      : H3(mesh, detail::H3Weights(checkpoint, config, options.qkv_order), options) {}

  const H3Config& config() const { return config_; }
  /// This rank's, by their number in the model.
  const std::map<Index, TransformerBlock<Comm>>& blocks() const { return blocks_; }
  Parameters parameters() const {
    return parameters_of(input_, time_, modulations_, blocks_, final_);
  }

  /// How this model divides `count` tokens.
  TokenShare token_share(Index count) const { return mesh_.tokens(count); }

  /// The video and audio velocities, with diffusers' sign, whole and on the device. All ranks must
  /// call it.
  H3Outputs forward(const H3Inputs& inputs, const Progress& progress = {}) const {
    const detail::H3Packing packing(inputs, config_);
    const Tensor x = stages_.forward([&](Range pieces, Tensor before) {
      return run(pieces, std::move(before), inputs, packing, {}, false, progress);
    });
    const H3Outputs outputs = final_ ? finish(x, packing) : H3Outputs{};
    return {stages_.from_output(outputs.video, inputs.hidden_states.shape(), DType::f32),
            stages_.from_output(outputs.audio, inputs.audio_hidden_states.shape(), DType::f32)};
  }

  /// Returns the sum of `loss` over the parts of the batch that replicas and microbatches take, and
  /// adds its gradient to the `parameters`. All ranks must call it.
  float backward(const H3Inputs& inputs, const H3Loss& loss,
                 const BackwardOptions& options = {}) const {
    const detail::H3Packing packing(inputs, config_);
    const auto forward = [&](Range pieces, Range rows, Tensor x, const Tape& tape) {
      x = run(pieces, std::move(x), inputs.slice(rows), packing, tape, options.recompute, {});
      if (!pieces.contains(config_.layers + 1)) return x;
      // Every rank of a replica has the whole outputs, and so the whole loss.
      return sum(device(), loss(finish(x, packing), rows),
                 1 / static_cast<float>(mesh_.replica().size()));
    };
    return stages_.loss(inputs.hidden_states.size(0), options, forward);
  }

 private:
  H3(const Mesh<Comm>& mesh, const detail::H3Weights& weights, const H3Options& options)
      : mesh_(mesh),
        config_(weights.config),
        stages_(mesh, detail::piece_costs(config_), options.stages_per_rank),
        time_(mesh, weights.time()) {
    if (stages_.holds_input()) input_.emplace(mesh, weights, options.dtype);
    for (Index index = 0; index < config_.layers; ++index) {
      if (!stages_.holds(index + 1)) continue;
      const std::string name = weights.names.block(index);
      blocks_.try_emplace(index, mesh, weights.block(name), options.dtype);
      // Two fifths of the released model's weights, so they are cut like any others.
      modulations_.try_emplace(index, mesh, weights.linear(name + "adaln_proj.linear"));
      detail::report(options.progress, index + 1, config_.layers);
    }
    if (stages_.holds_output()) final_.emplace(mesh, weights.final_layer(), time_);
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  /// The input layers and the blocks among `pieces`. Returns [batch, own tokens, hidden].
  Tensor run(Range pieces, Tensor x, const H3Inputs& inputs, const detail::H3Packing& packing,
             const Tape& tape, bool recompute, const Progress& progress) const {
    const TokenShare tokens = token_share(packing.total);
    const AttentionInputs shared{
        make_rotation(device(), detail::select_rows(inputs.position_ids, tokens.gathered),
                      config_.rope_frequencies)};
    const Tensor time = time_.forward(packing.timesteps, tape);
    std::vector<Index> table_rows;
    for (const Index token : indices_of(tokens.own)) {
      table_rows.push_back(3 * detail::at(packing.times, token) + detail::at(packing.tags, token));
    }
    const Tensor tags = upload(device(), from_values(table_rows));

    if (pieces.contains(0)) x = detail::held(input_).forward(inputs, packing, tokens, tape);
    for (Index index = 0; index < config_.layers; ++index) {
      if (!pieces.contains(index + 1)) continue;
      const auto block = [this, index, tokens, shared, tags](const Tensors& in) {
        return blocks_.at(index).forward(in[0], tokens, shared, modulation(index, in[1], tags));
      };
      x = detail::maybe_recompute(recompute, device(), {x, time}, block);
      detail::report(progress, index + 1, config_.layers);
    }
    return x;
  }

  BlockModulation modulation(Index block, const Tensor& time, const Tensor& tags) const {
    const Tensor table =
        all_gather_along_dim(mesh_.tp(), modulations_.at(block).forward_gathered(time)[0], -1,
                             mesh_.plan().features(18 * config_.hidden));
    return BlockModulation::from_table(table.reshape({3 * time.size(0), 6, config_.hidden}), tags);
  }

  H3Outputs finish(const Tensor& x, const detail::H3Packing& packing) const {
    return detail::held(final_).forward_sequence_parallel(
        x, token_share(packing.total), packing.timesteps, output_rows(packing, packing.video),
        output_rows(packing, packing.audio));
  }

  static H3Rows output_rows(const detail::H3Packing& packing, const std::vector<Index>& rows) {
    std::vector<Index> times;
    times.reserve(rows.size());
    for (const Index token : rows) times.push_back(detail::at(packing.times, token));
    return {rows, times};
  }

  Mesh<Comm> mesh_;
  H3Config config_;
  detail::ModelStages<Comm> stages_;
  H3TimeEmbedding<Comm> time_;
  std::optional<detail::H3InputLayers<Comm>> input_;
  std::map<Index, TransformerBlock<Comm>> blocks_;
  std::map<Index, ColumnParallelLinear<Comm>> modulations_;
  std::optional<H3FinalLayer<Comm>> final_;
};

}  // namespace tpkit
