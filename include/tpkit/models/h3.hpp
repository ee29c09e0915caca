#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/model/family.hpp"
#include "tpkit/models/h3/input_layers.hpp"
#include "tpkit/models/h3/qkv_order.hpp"

namespace tpkit {

struct H3Options {
  /// Of the blocks. Patch projections, time and the final layer stay f32.
  DType dtype = DType::f32;
  /// Of a fused qkv_proj: ComfyUI's files are stacked, and the original release's interleaved.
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
      : H3(mesh, config.weights(WeightSource(checkpoint), options.qkv_order), config, options) {}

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
    const auto stage = [&](const StageWork& work, Tensors x) {
      x = run(work, std::move(x), inputs, packing);
      if (!work.output) return x;
      const H3Outputs outputs = finish(x[0], packing);
      return Tensors{outputs.video, outputs.audio};
    };
    const Tensors outputs = stages_.forward(stage, progress);
    return {stages_.from_output(outputs, 0, inputs.hidden_states.shape(), DType::f32),
            stages_.from_output(outputs, 1, inputs.audio_hidden_states.shape(), DType::f32)};
  }

  /// Returns the sum of `loss` over the parts of the batch that replicas and microbatches take, and
  /// adds its gradient to the `parameters`. All ranks must call it.
  float backward(const H3Inputs& inputs, const H3Loss& loss,
                 const BackwardOptions& options = {}) const {
    const detail::H3Packing packing(inputs, config_);
    const auto stage = [&](const StageWork& work, Tensors x) {
      x = run(work, std::move(x), inputs.slice(work.rows), packing);
      if (!work.output) return x;
      // Every rank of a replica has the whole outputs, and so the whole loss.
      return Tensors{sum(device(), loss(finish(x[0], packing), work.rows),
                         1 / static_cast<float>(mesh_.replica().size()))};
    };
    return stages_.loss(inputs.hidden_states.size(0), options, stage);
  }

 private:
  H3(const Mesh<Comm>& mesh, const detail::H3Weights& weights, const H3Config& config,
     const H3Options& options)
      : mesh_(mesh),
        config_(config),
        stages_(mesh, config.sizes().costs, options.stages_per_rank),
        time_(mesh, weights.final_layer.time) {
    if (stages_.holds_input()) input_.emplace(mesh, weights, options.dtype);
    stages_.for_own_blocks(options.progress, [&](Index index) {
      blocks_.try_emplace(index, mesh, detail::at(weights.blocks, index), options.dtype);
      modulations_.try_emplace(index, mesh, detail::at(weights.modulations, index));
    });
    if (stages_.holds_output()) final_.emplace(mesh, weights.final_layer, time_);
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  /// A stage's input layers and blocks. It carries one tensor, [batch, own tokens, hidden].
  Tensors run(const StageWork& work, Tensors x, const H3Inputs& inputs,
              const detail::H3Packing& packing) const {
    const TokenShare tokens = token_share(packing.total);
    const AttentionInputs shared{
        make_rotation(device(), detail::select_rows(inputs.position_ids, tokens.gathered),
                      config_.rope_frequencies)};
    const Tensor time = time_.forward(packing.timesteps, work.tape);
    std::vector<Index> table_rows;
    for (const Index token : indices_of(tokens.own)) {
      table_rows.push_back(3 * detail::at(packing.times, token) + detail::at(packing.tags, token));
    }
    const Tensor tags = upload(device(), from_values(table_rows));

    if (work.input) x = {held(input_).forward(inputs, packing, tokens, work.tape)};
    const auto block = [this, tokens, shared, tags](Index index, const Tensors& in) {
      return blocks_.at(index).forward(in[0], tokens, shared, modulation(index, in[1], tags));
    };
    x.push_back(time);
    return {stages_.through_blocks(work, std::move(x), block)[0]};
  }

  BlockModulation modulation(Index block, const Tensor& time, const Tensor& tags) const {
    const Tensor table =
        all_gather_along_dim(mesh_.tp(), modulations_.at(block).forward_gathered(time)[0], -1,
                             mesh_.plan().features(18 * config_.hidden));
    return BlockModulation::from_table(table.reshape({3 * time.size(0), 6, config_.hidden}), tags);
  }

  H3Outputs finish(const Tensor& x, const detail::H3Packing& packing) const {
    return held(final_).forward_sequence_parallel(x, token_share(packing.total), packing.timesteps,
                                                  output_rows(packing, packing.video),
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
  Stages<Comm> stages_;
  H3TimeEmbedding<Comm> time_;
  std::optional<detail::H3InputLayers<Comm>> input_;
  std::map<Index, TransformerBlock<Comm>> blocks_;
  std::map<Index, ColumnParallelLinear<Comm>> modulations_;
  std::optional<H3FinalLayer<Comm>> final_;
};

/// It takes the hint "qkv-order", which is "stacked" or "interleaved".
template <Communicator Comm>
Family<Comm> h3_family() {
  const auto read = [](const WeightSource& source) {
    const Checkpoint& checkpoint = source.checkpoint();
    const H3Config config = checkpoint.tensors().empty() ? H3Config::read(checkpoint.config())
                                                         : H3Config::read(checkpoint);
    require_blocks(checkpoint, std::max(config.layers, config.refiner_layers));
    const QkvOrder order = detail::hinted_qkv_order(checkpoint);

    Blueprint<Comm> model{describe<H3Inputs>("MiniMax-H3", config, source)};
    model.notes = {detail::qkv_note(config, checkpoint)};
    model.build = [=](const Mesh<Comm>& mesh, const ModelOptions& options) {
      const auto forward = [](const H3<Comm>& h3, const TensorMap& inputs,
                              const Progress& progress) {
        const H3Outputs outputs = h3.forward(inputs_from<H3Inputs>(inputs), progress);
        return TensorMap{{"sample", outputs.video}, {"audio_sample", outputs.audio}};
      };
      return AnyModel<Comm>(
          H3(mesh, source.checkpoint(), config,
             H3Options{options.dtype, order, options.progress, options.stages_per_rank}),
          forward);
    };
    return model;
  };
  return {"MiniMaxH3Transformer3DModel", read, H3Config::describes, {"qkv-order"}};
}

}  // namespace tpkit
