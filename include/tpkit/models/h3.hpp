#pragma once

#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <vector>

#include "tpkit/models/family.hpp"
#include "tpkit/models/h3/clip_share.hpp"
#include "tpkit/models/h3/input_layers.hpp"
#include "tpkit/models/h3/qkv_order.hpp"

namespace tpkit {

/// Computes a scalar loss for the batch items `rows`, from the outputs for those items.
using H3Loss = std::function<Tensor(const H3Outputs& outputs, Range rows)>;

/// MiniMax-H3, the video and audio diffusion transformer, on any mesh.
template <Communicator Comm>
class H3 {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate. The options'
  /// `dtype` is the blocks'; patch projections, time and the final layer stay f32. To sample,
  /// offload at least `Offload::used_once`: the modulations are two fifths of the weights.
  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const ModelOptions& options = {})
      : H3(mesh, checkpoint, H3Config::read(checkpoint), options) {}

  /// Builds the model from a given `config`, in place of the checkpoint's own. Does not
  /// communicate.
  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Config& config,
     const ModelOptions& options)
      : H3(mesh, checkpoint, config.weights(WeightSource(checkpoint)), config, options) {}

  /// What the model was built from.
  const H3Config& config() const { return config_; }
  /// This rank's blocks, by their number in the model.
  const BlockStore<TransformerBlock<Comm>>& blocks() const { return blocks_; }
  /// This rank's parts of the weights that can be trained. Offloaded layers have none.
  Parameters parameters() const {
    return parameters_of(input_, time_, modulations_, blocks_, final_);
  }

  /// This rank's share of a sequence of `count` tokens.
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
      return Tensors{stages_.term_of(loss(finish(x[0], packing), work.rows))};
    };
    return stages_.loss(inputs.hidden_states.size(0), options, stage);
  }

  /// Precomputes what a clip's steps share: the refined text, the rotary embeddings, and each
  /// block's modulation for the whole schedule, which `progress` counts. Noise that the request
  /// leaves out comes from `seed`. The streams are "latents" and "audio_latents". The result shares
  /// this model's weights, and may outlive it. All ranks must call it.
  Denoiser denoiser(const H3Request& request, const ClipSize& size, const H3Schedule& schedule,
                    std::uint64_t seed = 0, const Progress& progress = {}) const {
    const H3Clip clip = request.checked_clip(config_, size);
    const detail::H3LatentShapes shapes(config_, clip);
    const detail::H3RequestRows rows(request, shapes, seed);
    const detail::H3ClipShare<Comm> share(mesh_, clip);
    Prepared ready{share, schedule, rotation(clip.positions(), share.tokens()),
                   share.kinds(request.text_token_tags)};
    if (input_) {
      const Tensor text = input_->text(request.prompt_embeds).select(0, 0);
      const Tensor keyframes = input_->video(share.scatter(rows.keyframes, clip.keyframes()));
      ready.fixed_rows =
          concatenate(device(), {text.slice(0, share.rows_of(clip.text())), keyframes}, 0);
    }
    ready.modulations = all_modulations(share, schedule, progress);

    Denoiser result;
    result.streams = {Denoiser::Stream{"latents", schedule.video},
                      Denoiser::Stream{"audio_latents", schedule.audio}};
    result.noise = {share.scatter(rows.video, clip.video()),
                    share.scatter(rows.audio, clip.audio())};
    result.velocities = [model = *this, ready](const Tensors& own, Index step) {
      return model.velocities(ready, own, step);
    };
    result.gather = [share, clip, shapes](const Tensors& own) {
      const Tensor video = H3Clip::from_rows(share.gather(own.at(0), clip.video()), shapes.video);
      const Tensor audio = H3Clip::from_rows(share.gather(own.at(1), clip.audio()), shapes.audio);
      return TensorMap{{"latents", video}, {"audio_latents", audio}};
    };
    return result;
  }

  /// Makes the model ready to `denoise` a `request` whose tensors are named as in `H3Request`, with
  /// the `H3Schedule` of the `options`. All ranks must call it.
  Denoiser denoiser(const TensorMap& request, const ClipOptions& options,
                    const Progress& progress = {}) const {
    return denoiser(H3Request::from(request), options.size, H3Schedule::of(options), options.seed,
                    progress);
  }

 private:
  /// What the steps of a clip share.
  struct Prepared {
    detail::H3ClipShare<Comm> share;
    H3Schedule schedule;
    AttentionInputs attention;
    Tensor kinds;
    Tensor fixed_rows{};  ///< This rank's text and keyframe tokens, embedded for the first block.
    std::map<Index, Tensor> modulations{};  ///< By block: f32 [steps, kinds, 6, hidden].
  };

  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const detail::H3Weights& weights,
     const H3Config& config, const ModelOptions& options)
      : mesh_(mesh_for_model(mesh, weights.rounds_inputs)),
        config_(config),
        stages_(mesh_, config.sizes().costs, options.stages_per_rank, options.offload),
        time_(mesh_, weights.final_layer.time),
        blocks_(stages_.own_blocks(checkpoint, options.progress,
                                   detail::block_builder(mesh_, weights.blocks, options.dtype))),
        modulations_(stages_.own_blocks(
            checkpoint, {}, modulation_builder(mesh_, weights.modulations), Offload::used_once)) {
    if (stages_.holds_input())
      input_.emplace(mesh_, checkpoint, weights, options.dtype, options.offload);
    if (stages_.holds_output()) final_.emplace(mesh_, weights.final_layer, time_);
  }

  static std::function<ColumnParallelLinear<Comm>(Index)> modulation_builder(
      const Mesh<Comm>& mesh, const std::vector<Linear>& all) {
    return [mesh, all](Index index) {
      return ColumnParallelLinear<Comm>::for_few_rows(mesh, detail::at(all, index));
    };
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  /// Runs a stage's input layers and blocks. Stages pass on [batch, own tokens, hidden]. Each
  /// embeds the timesteps itself, except where that would split an exact gradient.
  Tensors run(const StageWork& work, Tensors x, const H3Inputs& inputs,
              const detail::H3Packing& packing) const {
    const TokenShare tokens = work.with_rows(token_share(packing.total));
    const AttentionInputs shared = rotation(inputs.position_ids, tokens);
    const Tensor time = x.size() > 1 ? x[1] : time_.forward(packing.timesteps, work.tape);
    std::vector<Index> table_rows;
    for (const Index token : indices_of(tokens.own)) {
      table_rows.push_back(3 * detail::at(packing.times, token) + detail::at(packing.tags, token));
    }
    const Tensor tags = upload(device(), from_values(table_rows));

    if (work.input) x = {held(input_).forward(inputs, packing, tokens, work.tape)};
    const auto block = [this, tokens, shared, tags](Index index, const Tensors& in) {
      const Tensor table =
          shared_by_tokens(mesh_, modulation(index, in[1])).unflatten(1, {6, config_.hidden});
      return blocks_.use(index)->forward(in[0], tokens, shared,
                                         BlockModulation::from_table(table, tags));
    };
    x.resize(2);
    x[1] = time;
    x = stages_.through_blocks(work, std::move(x), block);
    x.resize(work.training && mesh_.options().exact ? 2 : 1);
    return x;
  }

  AttentionInputs rotation(const Tensor& positions, const TokenShare& tokens) const {
    return {make_rotation(device(), detail::select_rows(positions, tokens.gathered),
                          config_.rope_frequencies)};
  }

  /// A block's modulation, from timestep embeddings: f32 [timesteps * 3 tags, 6 * hidden].
  Tensor modulation(Index block, const Tensor& time) const {
    const Tensor own = modulations_.use(block)->forward_gathered(
        detail::used_in_parts(mesh_, mesh_.tp(), time))[0];
    return all_gather_along_dim(mesh_.tp(), own, -1, mesh_.plan().features(18 * config_.hidden))
        .reshape({3 * time.size(0), 6 * config_.hidden});
  }

  std::map<Index, Tensor> all_modulations(const detail::H3ClipShare<Comm>& share,
                                          const H3Schedule& schedule,
                                          const Progress& progress) const {
    const Index steps = schedule.steps();
    detail::require(steps >= 1, "a schedule needs at least two levels, got ", steps + 1);
    std::vector<float> times;
    for (Index step = 0; step < steps; ++step)
      std::ranges::copy(schedule.times(step), std::back_inserter(times));
    const Tensor time = time_.forward(times);
    const Tensor used = share.modulation_rows(steps);
    std::map<Index, Tensor> tables;
    for (const Index block : modulations_.numbers()) {
      tables[block] = take_rows(device(), modulation(block, time), used)
                          .reshape({steps, used.count() / steps, 6, config_.hidden});
      detail::report(progress, block + 1, config_.layers);
    }
    return tables;
  }

  Tensors velocities(const Prepared& ready, const Tensors& latents, Index step) const {
    const std::vector<float> times = ready.schedule.times(step);
    const Segment video = ready.share.segment(ready.share.clip().video(), 0);
    const Segment audio = ready.share.segment(ready.share.clip().audio(), 1);
    detail::require(latents.size() == 2, "H3 has 2 streams of latents, got ", latents.size());
    detail::require_shape(latents[0], {video.stop - video.start, config_.video_width},
                          "the rank's latents");
    detail::require_shape(latents[1], {audio.stop - audio.start, config_.audio_width},
                          "the rank's audio_latents");

    const auto block = [&](Index index, const Tensors& in) {
      const Tensor table = ready.modulations.at(index).select(0, step);
      return blocks_.use(index)->forward(in[0], ready.share.tokens(), ready.attention,
                                         BlockModulation::from_table(table, ready.kinds));
    };
    const Tensors own = stages_.forward([&](const StageWork& work, Tensors x) {
      if (work.input) {
        x = {concatenate(
                 device(),
                 {ready.fixed_rows, held(input_).audio(latents[1]), held(input_).video(latents[0])},
                 0)
                 .with_batch()};
      }
      x = stages_.through_blocks(work, std::move(x), block);
      if (!work.output) return x;
      const H3Outputs outputs = held(final_).forward(x[0].select(0, 0), times, video, audio);
      return Tensors{outputs.video, outputs.audio};
    });
    // All stages split the tokens alike, so a rank needs only its last-stage counterpart's output.
    return {stages_.from_output(own, 0, latents[0].shape(), DType::f32),
            stages_.from_output(own, 1, latents[1].shape(), DType::f32)};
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
  BlockStore<TransformerBlock<Comm>> blocks_;
  BlockStore<ColumnParallelLinear<Comm>> modulations_;
  std::optional<detail::H3InputLayers<Comm>> input_;
  std::optional<H3FinalLayer<Comm>> final_;
};

namespace detail {

inline ClipSummary h3_clips(const H3Config& config, const Config& json) {
  const auto describe = [json](const H3Clip& clip, const ClipSize& asked) {
    if (json.has("patch_size") && json.json().at("patch_size") != Json{1, 2, 2})
      json.refuse("patch_size", "sampling needs [1, 2, 2]");
    CheckedInputs checked{clip.tokens()};
    if (const Index frames = clip.size().frames; frames != asked.frames) {
      checked.warnings = {
          concat("a clip has 17 n + 5 frames, so ", asked.frames, " become ", frames)};
    }
    return checked;
  };
  return {
      [=](const TensorMap& request, const ClipOptions& options) {
        return describe(H3Request::from(request).checked_clip(config, options.size), options.size);
      },
      [=](const ClipSize& size, Index prompt, Index keyframes) {
        require(0 <= keyframes && keyframes <= 2, "a clip has up to 2 keyframes, got ", keyframes);
        return describe(H3Clip(size, prompt, {keyframes > 0, keyframes > 1}), size);
      }};
}

}  // namespace detail

/// MiniMax-H3 as an entry for `read_model`. Its inputs are named as in `H3Inputs`, and its outputs
/// are "sample" and "audio_sample". It takes the hint "qkv-order", which is "stacked" or
/// "interleaved".
template <Communicator Comm>
Family<Comm> h3_family() {
  const auto read = [](const WeightSource& source) {
    const Checkpoint& checkpoint = source.checkpoint();
    const H3Config config = checkpoint.tensors().empty() ? H3Config::read(checkpoint.config())
                                                         : H3Config::read(checkpoint);
    require_blocks(checkpoint, std::max(config.layers, config.refiner_layers));

    Blueprint<Comm> model{describe<H3Inputs>("MiniMax-H3", config, source)};
    model.notes = {detail::qkv_note(checkpoint, config.naming == H3Naming::original)};
    model.clips = detail::h3_clips(config, detail::h3_settings(checkpoint));
    model.build = [=](const Mesh<Comm>& mesh, const ModelOptions& options) {
      const auto forward = [](const H3<Comm>& h3, const TensorMap& inputs,
                              const Progress& progress) {
        const H3Outputs outputs = h3.forward(inputs_from<H3Inputs>(inputs), progress);
        return TensorMap{{"sample", outputs.video}, {"audio_sample", outputs.audio}};
      };
      return AnyModel<Comm>(H3(mesh, source.checkpoint(), config, options), forward);
    };
    return model;
  };
  return {"MiniMaxH3Transformer3DModel", read, H3Config::describes, {"qkv-order"}};
}

}  // namespace tpkit
