#pragma once

#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/checkpoint.hpp"
#include "tpkit/train/fp8_layers.hpp"
#include "tpkit/train/gradient_reducer.hpp"
#include "tpkit/train/snapshot.hpp"

namespace tpkit {

struct TrainerOptions {
  AdamW adamw{};
  NameFilter decayed{};  ///< The parameters that weight decay applies to; all by default.
  std::optional<double> max_gradient_norm{};  ///< Clips by the norm over all parameters.
  std::optional<Fp8Options> fp8{};
  Index bucket_bytes = Index{8} << 20;  ///< About how much gradient travels at a time.
};

/// Trains parameters with AdamW on any mesh. Run any number of backward passes, then `step`.
///
/// While a backward runs, the trainer sums each gradient over all ranks that share its elements:
/// replicas, sequence shards, tp members with the same KV head, stages with a tied weight. Each
/// element's f32 master and moments live on just one of them.
///
/// All ranks must call the constructor and every function that is not const, in the same order.
template <Communicator Comm>
class Trainer {
 public:
  /// `parameters` are this rank's. They need names, and their masters start as the tensors of those
  /// names in `weights`. A parameter can have one trainer at a time.
  Trainer(const Mesh<Comm>& mesh, const Parameters& parameters, const Checkpoint& weights,
          const TrainerOptions& options = {})
      : mesh_(mesh),
        options_(checked(options, parameters)),
        shards_(mesh, parameters_of(parameters)),
        reducer_(shards_, options.bucket_bytes),
        prefetcher_(mesh, parameters_of(parameters)) {
    for (detail::Shard& shard : shards_) {
      names_.push_back(shard.name);
      shard.master = shards_.own_part(shard, weights.floats(shard.name, shard.whole));
      shard.first_moment = zeros(device(), shard.master.shape());
      shard.second_moment = zeros(device(), shard.master.shape());
    }
    if (options.fp8) fp8_.emplace(shards_, *options.fp8);
    shards_.publish(options.bucket_bytes);
  }

  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Waits for what is under way. A failure to do so shows in the communicator's next use.
  ~Trainer() {
    if (std::uncaught_exceptions() > 0) return;
    try {
      reducer_.drain();
      prefetcher_.release();
    } catch (const std::exception& error) {
      mesh_.world().abort(error.what());
    }
  }

  /// The model's tensors, on all stages, in order.
  const std::vector<std::string>& names() const { return names_; }
  Index steps() const { return steps_; }

  /// Updates the weights by the gradients so far, which it then clears. A parameter without one
  /// counts as having zeros. Does not wait for the device.
  void step(std::optional<double> learning_rate = {}) {
    AdamW adamw = options_.adamw;
    adamw.learning_rate = learning_rate.value_or(adamw.learning_rate);
    detail::require_valid(adamw);
    reducer_.finish();
    prefetcher_.release();
    const Tensor squares = options_.max_gradient_norm ? squared_norm() : Tensor{};
    const detail::Clipping clipping{squares ? squares.data<float>() : nullptr,
                                    static_cast<float>(options_.max_gradient_norm.value_or(0))};
    ++steps_;
    for (detail::Shard& shard : shards_) {
      adamw.weight_decay =
          !options_.decayed || options_.decayed(shard.name) ? options_.adamw.weight_decay : 0;
      detail::adamw_update(device(), shard.master, shard.first_moment, shard.second_moment,
                           own_gradient(shard), adamw, steps_, clipping);
      shard.gradient = {};
    }
    shards_.publish(options_.bucket_bytes);
    if (fp8_) fp8_->update();
  }

  /// Forgets the gradients so far.
  void clear_gradients() {
    reducer_.finish();
    for (detail::Shard& shard : shards_) shard.gradient = {};
  }

  /// On rank 0, the whole f32 gradients so far, before any clipping, on the host. Elsewhere none.
  TensorMap gradients() {
    reducer_.finish();
    return gather([&](const detail::Shard& shard) { return own_gradient(shard); });
  }

  /// The norm of all gradients so far, before any clipping.
  float gradient_norm() {
    reducer_.finish();
    return std::sqrt(to_values<float>(device().download(squared_norm()))[0]);
  }

  /// On rank 0, the whole f32 masters, on the host. Elsewhere none.
  TensorMap weights() {
    return gather([](const detail::Shard& shard) { return shard.master; });
  }

  /// Host copies of this rank's FP8 histories and scales, named
  /// LAYER.{input,weight,gradient}.history and .scale. None without FP8.
  TensorMap fp8_state() const {
    TensorMap state = fp8_ ? fp8_->tensors() : TensorMap{};
    for (auto& [name, tensor] : state) tensor = device().download(tensor);
    return state;
  }

  /// Rank 0 writes a `Snapshot` into `folder`, one tensor at a time. It replaces an earlier one
  /// only once it is whole. Gradients are not part of it, so call this after `step`.
  void save(const Path& folder, const Metadata& notes = {}) {
    TensorMap extra;
    for (const auto& [name, tensor] : fp8_state()) {
      // What this step has seen so far is not state yet.
      if (name.ends_with(".history")) *tensor.template data<float>() = 0;
      extra["fp8." + name] = tensor;
    }
    const SnapshotHeader header{steps_, options_.adamw, options_.max_gradient_norm,
                                fp8_ ? std::optional(fp8_->recipe()) : std::nullopt, notes};
    write(folder, Snapshot::file_name, {kinds.begin(), kinds.end()}, DType::f32, extra,
          detail::metadata_of(header));
  }

  /// Takes the weights, moments, step count and FP8 state from `snapshot`, which any mesh may have
  /// written, and clears the gradients. The options stay. If it does not fit, nothing changes.
  void resume(const Snapshot& snapshot) {
    const std::optional<Fp8Recipe>& recipe = snapshot.header().fp8;
    if (fp8_ && recipe && *recipe != fp8_->recipe()) {
      detail::fail_in(snapshot.path().native(), "its FP8 recipe is ", *recipe,
                      ", but this run's is ", fp8_->recipe());
    }
    const TensorMap scales = fp8_ && recipe ? fp8_->tensors() : TensorMap{};
    for (const auto& [name, view] : scales) snapshot.tensor("fp8." + name, view.shape());
    for (const detail::Shard& shard : shards_) {
      for (const Kind& kind : kinds) snapshot.tensor(kind.prefix + shard.name, shard.whole);
    }
    for (const auto& [name, tensor] : snapshot.tensors()) {
      const std::string_view prefix = kinds[0].prefix;
      if (name.starts_with(prefix) &&
          !std::ranges::binary_search(names_, name.substr(prefix.size()))) {
        detail::fail_in(snapshot.path().native(), "the model has no use for its tensor ", name,
                        "; is it another model's snapshot?");
      }
    }
    detail::check_agreement(
        mesh_.world(), detail::Call("resume from step " + std::to_string(snapshot.header().steps)));

    clear_gradients();
    prefetcher_.release();
    for (detail::Shard& shard : shards_) {
      for (const Kind& kind : kinds) {
        shard.*kind.member =
            shards_.own_part(shard, snapshot.tensor(kind.prefix + shard.name, shard.whole));
      }
    }
    for (const auto& [name, view] : scales) {
      copy(device(), view, upload(device(), snapshot.tensor("fp8." + name, view.shape())));
    }
    if (fp8_ && recipe) fp8_->refresh();
    steps_ = snapshot.header().steps;
    shards_.publish(options_.bucket_bytes);
  }

  /// Rank 0 writes model.safetensors and config.json into `folder`, as transformers and tpkit load
  /// them: `original` with the trained weights, in `dtype`, and with no optimiser or FP8 state.
  void export_weights(const Path& folder, const Checkpoint& original, DType dtype = DType::f32) {
    detail::require(is_compute_type(dtype), "weights are exported in f32, bf16 or f16, not ",
                    dtype);
    refuse_to_overwrite(folder / "model.safetensors", original.files());
    refuse_to_overwrite(folder / "config.json", original.files());
    TensorMap untrained = original.tensors();
    for (const std::string& name : names_) untrained.erase(name);
    // A second copy of a tied head would be out of date.
    if (original.config().flag("tie_word_embeddings") == true &&
        std::ranges::any_of(names_, [](const std::string& name) {
          return name.ends_with("embed_tokens.weight");
        })) {
      untrained.erase("lm_head.weight");
    }
    write(folder, "model.safetensors", {Kind{"", &detail::Shard::master}}, dtype, untrained,
          {{"format", "pt"}});
    if (mesh_.world().rank() == 0 && !original.config().empty()) {
      detail::Json config = original.config().json();
      for (const char* key : {"dtype", "torch_dtype"}) {
        if (config.contains(key))
          config[key] =
              std::array{"float32", "bfloat16", "float16"}[static_cast<std::size_t>(dtype)];
      }
      Config::parse(detail::to_text(config), original.config().file())
          .write(folder / "config.json");
    }
    barrier(mesh_.world());
  }

 private:
  struct Kind {
    const char* prefix;
    Tensor detail::Shard::* member;
  };

  static constexpr std::array<Kind, 3> kinds{Kind{"weight.", &detail::Shard::master},
                                             Kind{"first_moment.", &detail::Shard::first_moment},
                                             Kind{"second_moment.", &detail::Shard::second_moment}};

  static TrainerOptions checked(const TrainerOptions& options, const Parameters& parameters) {
    detail::require_valid(options.adamw);
    detail::require(
        options.max_gradient_norm.value_or(1) > 0 && options.max_gradient_norm.value_or(1) < 1e38,
        "the largest gradient norm must be positive and finite, got ",
        options.max_gradient_norm.value_or(1));
    for (const Parameter& parameter : parameters) {
      detail::require(!parameter.state().on_gradient, parameter.name(), " already has a trainer");
    }
    return options;
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  Tensor own_gradient(const detail::Shard& shard) const {
    return shard.gradient ? shard.gradient : zeros(device(), shard.master.shape());
  }

  TensorMap gather(const std::function<Tensor(const detail::Shard&)>& own) {
    TensorMap all;
    for (const detail::Shard& shard : shards_) all[shard.name] = shards_.whole(shard, own(shard));
    return mesh_.world().rank() == 0 ? all : TensorMap{};
  }

  /// Each element has one owner, so none is counted twice.
  Tensor squared_norm() {
    Transfer total{device().empty({}, DType::f32), {}};
    for (const detail::Shard& shard : shards_) {
      if (shard.gradient)
        total.from.push_back(detail::sum_all(device(), shard.gradient, {.square = true}));
    }
    device().transfer({&total, 1}, Reduction::sum);
    return all_reduce(mesh_.world(), total.to);
  }

  void write(const Path& folder, const char* name, const std::vector<Kind>& wanted, DType dtype,
             const TensorMap& extra, const Metadata& metadata) {
    std::optional<SafetensorsWriter> writer;
    if (mesh_.world().rank() == 0) {
      TensorSpecs specs;
      for (const auto& [key, tensor] : extra) specs[key] = {tensor.dtype(), tensor.shape()};
      for (const detail::Shard& shard : shards_) {
        for (const Kind& kind : wanted) specs[kind.prefix + shard.name] = {dtype, shard.whole};
      }
      create_folder(folder);
      writer.emplace(folder / name, specs, metadata);
      for (const auto& [key, tensor] : extra) writer->write(key, tensor);
    }
    for (const detail::Shard& shard : shards_) {
      for (const Kind& kind : wanted) {
        const Tensor whole = shards_.whole(shard, cast(device(), shard.*kind.member, dtype));
        if (writer) writer->write(kind.prefix + shard.name, whole);
      }
    }
    if (writer) writer->commit();
    barrier(mesh_.world());  // No rank may believe in a file that was not written.
  }

  Mesh<Comm> mesh_;
  TrainerOptions options_;
  detail::Shards<Comm> shards_;
  detail::GradientReducer<Comm> reducer_;
  detail::Prefetcher<Comm> prefetcher_;
  std::optional<detail::Fp8Layers<Comm>> fp8_;
  std::vector<std::string> names_;
  Index steps_ = 0;
};

}  // namespace tpkit
