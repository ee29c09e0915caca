#pragma once

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/facts.hpp"
#include "tpkit/train/gradient_reducer.hpp"
#include "tpkit/train/run_folder.hpp"
#include "tpkit/train/trainer_options.hpp"

namespace tpkit {

template <Communicator Comm>
class WeightMover;

/// What one step of a `Trainer` used.
struct StepResult {
  double learning_rate = 0;  ///< The schedule's rate for the step, or the one that it was given.
  float gradient_norm = 0;   ///< Over all trained parameters, before any clipping.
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
  /// Takes charge of this rank's `parameters`. They need names, and their f32 masters start as the
  /// tensors of those names in `weights`. A parameter can have one trainer at a time. If `weights`
  /// has adapters, the last is trained and all else is frozen.
  Trainer(const Mesh<Comm>& mesh, const Parameters& parameters, const Checkpoint& weights,
          const TrainerOptions& options = {})
      : mesh_(mesh),
        options_(checked(options, parameters)),
        shards_(mesh, parameters_of(parameters), frozen_filter(weights, options)),
        reducer_(shards_, options.bucket_bytes),
        prefetcher_(mesh, parameters_of(parameters)),
        folders_(options.overwrite) {
    detail::require(
        !mesh.options().exact || !options.fp8 || options.fp8->reduce_amax,
        "FP8 on an exact mesh needs reduce_amax, or the scales would depend on the mesh");
#ifdef __FAST_MATH__
    detail::require(!mesh.options().exact, "exact training cannot be compiled with -ffast-math");
#endif
    detail::add_settings(settings_, weights.config().json());
    if (!weights.adapters().empty()) {
      adapter_ = detail::adapter_to_train(weights, shards_);
      frozen_ = detail::facts_of_base(weights);
    }
    for (detail::Shard& shard : shards_) {
      if (shard.frozen) frozen_names_.push_back(shard.name);
      const auto place = adapter_ ? detail::find_trained(*adapter_, shard.name) : std::nullopt;
      if (adapter_ && !place) continue;
      const Tensor whole = adapter_ && place ? adapter_->layers.at(place->key).*place->member
                                             : weights.floats(shard.name, shard.whole);
      detail::require_shape(whole, shard.whole, shard.name);
      if (shard.frozen) {
        frozen_[shard.name] = detail::summary_of(whole, detail::weight_sample_bytes);
        continue;
      }
      names_.push_back(shard.name);
      shard.master = shards_.own_part(shard, whole);
      shard.first_moment = zeros(device(), shard.master.shape());
      shard.second_moment = zeros(device(), shard.master.shape());
    }
    detail::require(frozen_names_.empty() || !names_.empty(), "all ", frozen_names_.size(),
                    " parameters are frozen, so there is nothing to train");
    weights.require_unchanged();
    if (options.fp8) fp8_.emplace(shards_, *options.fp8);
    shards_.publish(options.bucket_bytes);
  }

  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Waits for any exchange that is under way. If that fails, the communicator's next use throws.
  ~Trainer() {
    if (std::uncaught_exceptions() > 0) return;
    try {
      reducer_.drain();
      prefetcher_.release();
    } catch (const std::exception& error) {
      mesh_.world().abort(error.what());
    }
  }

  /// The names of the tensors that are trained, on all stages, in alphabetical order.
  const std::vector<std::string>& names() const { return names_; }

  /// The names of the tensors that are frozen, on all stages, in alphabetical order.
  const std::vector<std::string>& frozen_names() const { return frozen_names_; }

  /// How many steps have been taken, with those of a resumed snapshot.
  Index steps() const { return steps_; }

  /// Whether the snapshot that was last resumed is the one in `folder`.
  bool has_resumed(const Path& folder) const { return folders_.has_resumed(folder); }

  /// Updates the weights by the gradients since the last step, and then clears those. A parameter
  /// without a gradient counts as having zeros. A `learning_rate` replaces that of the schedule.
  ///
  /// The host waits for the gradients' norm. If that is not finite, all ranks throw a
  /// NotFiniteError. The gradients are then cleared and nothing else has changed, so training can
  /// go on.
  StepResult step(std::optional<double> learning_rate = {}) {
    AdamW adamw = options_.adamw;
    adamw.learning_rate =
        learning_rate.value_or(adamw.learning_rate * options_.rates.factor(steps_));
    detail::require_valid(adamw);
    reducer_.finish();
    prefetcher_.release();
    const Tensor squares = squared_norm();
    const float norm = root_of(squares);
    if (!std::isfinite(norm)) refuse_step();
    const detail::Clipping clipping{options_.max_gradient_norm ? squares.data<float>() : nullptr,
                                    static_cast<float>(options_.max_gradient_norm.value_or(0))};
    set_steps(steps_ + 1);
    for (detail::Shard* shard : shards_.trained()) {
      adamw.weight_decay = decays(*shard) ? options_.adamw.weight_decay : 0;
      detail::adamw_update(device(), shard->master, shard->first_moment, shard->second_moment,
                           own_gradient(*shard), adamw, steps_, clipping);
      shard->gradient = {};
    }
    shards_.publish(options_.bucket_bytes);
    if (fp8_) fp8_->update();
    return {adamw.learning_rate, norm};
  }

  /// Forgets the gradients since the last step.
  void clear_gradients() {
    reducer_.finish();
    for (detail::Shard& shard : shards_) shard.gradient = {};
  }

  /// On rank 0, the gradients since the last step, before any clipping: whole f32 host tensors by
  /// name. Other ranks get an empty map.
  TensorMap gradients() {
    reducer_.finish();
    return gather([&](const detail::Shard& shard) { return own_gradient(shard); });
  }

  /// The L2 norm over all gradients since the last step, before any clipping. All ranks get it.
  float gradient_norm() {
    reducer_.finish();
    return root_of(squared_norm());
  }

  /// On rank 0, the trained weights: whole f32 host tensors by name. Other ranks get an empty map.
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

  /// Checks `folder` early: throws a FileError now if `save` or `export_weights` would refuse it
  /// later. Also copies into `folder` what the export needs from the files of `original`, so that
  /// later changes to those files cannot affect the export. Call before the first step, after any
  /// `resume`.
  void claim(const Path& folder, const Checkpoint& original) {
    detail::on_first_rank(mesh_.world(), [&] {
      const detail::FolderContent content = content_of(original, DType::f32);
      folders_.claim_snapshot(folder);
      folders_.claim_export(folder, content, detail::files_read(original));
      create_folder(folder);
      kept_ = {detail::private_copy(untrained(original), folder), content.small};
      original.require_unchanged();
    });
  }

  /// Has rank 0 write a `Snapshot` into `folder`, one tensor at a time. The new file replaces an
  /// earlier one only once it is whole. Weights that are not finite are a NotFiniteError, and are
  /// not saved. A snapshot holds no gradients, so call this after `step`. `notes` and `position`
  /// come back in the snapshot's header. Another run's snapshot is a FileError, unless the options
  /// say to `overwrite` it.
  void save(const Path& folder, const Metadata& notes = {},
            std::optional<DataPosition> position = {}) {
    detail::on_first_rank(mesh_.world(), [&] { folders_.claim_snapshot(folder); });
    TensorMap extra;
    for (const auto& [name, tensor] : fp8_state()) {
      // The amax of the step in progress is not saved.
      if (name.ends_with(".history")) *tensor.template data<float>() = 0;
      extra["fp8." + name] = tensor;
    }
    const SnapshotHeader header{.steps = steps_,
                                .adamw = options_.adamw,
                                .max_gradient_norm = options_.max_gradient_norm,
                                .fp8 = fp8_ ? std::optional(fp8_->recipe()) : std::nullopt,
                                .notes = notes,
                                .rates = options_.rates,
                                .decay_vectors = options_.decay_vectors,
                                .position = position,
                                .frozen = frozen_,
                                .config = settings_};
    detail::write_shards<detail::ChecksumWriter>(shards_, folder / Snapshot::file_name,
                                                 detail::optimiser_state, DType::f32, extra,
                                                 detail::metadata_of(header));
  }

  /// Takes the weights, moments, step count and FP8 state from `snapshot`, which any mesh may have
  /// written, and clears the gradients. The trainer keeps its own options. Throws, and changes
  /// nothing, if the snapshot does not fit (a FileError) or ranks pass different ones (a
  /// MismatchError).
  void resume(const Snapshot& snapshot) {
    require_same(mesh_.world(), facts_of(snapshot));
    const std::optional<Fp8Recipe>& recipe = snapshot.header().fp8;
    if (fp8_ && recipe && *recipe != fp8_->recipe()) {
      detail::fail_in(snapshot.path().native(), "its FP8 recipe is ", *recipe,
                      ", but this run's is ", fp8_->recipe());
    }
    const TensorMap scales = fp8_ && recipe ? fp8_->tensors() : TensorMap{};
    for (const auto& [name, view] : scales) snapshot.tensor("fp8." + name, view.shape());
    detail::require_same_kind(snapshot, names_);
    detail::require_same_frozen(snapshot, frozen_);
    detail::require_fit(snapshot, shards_.trained());
    detail::require_same_config(snapshot, settings_);

    clear_gradients();
    prefetcher_.release();
    for (detail::Shard* shard : shards_.trained()) {
      for (const auto& [prefix, member] : detail::optimiser_state) {
        shard->*member =
            shards_.own_part(*shard, snapshot.tensor(prefix + shard->name, shard->whole));
      }
    }
    for (const auto& [name, view] : scales) {
      copy(device(), view, upload(device(), snapshot.tensor("fp8." + name, view.shape())));
    }
    if (fp8_ && recipe) fp8_->refresh();
    set_steps(snapshot.header().steps);
    folders_.resumed(snapshot.path().parent_path());
    shards_.publish(options_.bucket_bytes);
  }

  /// Has rank 0 write a model that transformers and tpkit load into `folder`: `original`, with its
  /// config and its `companion_files`, but with the trained weights, in `dtype`. Frozen tensors are
  /// copied unchanged. If `original` has adapters, the result is a PEFT folder of the trained
  /// adapter alone. A model or adapter already in `folder` is a FileError, unless this run wrote it
  /// or `overwrite` is set; then all its files are replaced or removed. See `claim`.
  void export_weights(const Path& folder, const Checkpoint& original, DType dtype = DType::f32) {
    detail::require(is_compute_type(dtype), "weights are exported in f32, bf16 or f16, not ",
                    dtype);
    detail::FolderContent content;
    std::vector<Path> stale;
    TensorMap as_they_were;
    detail::on_first_rank(mesh_.world(), [&] {
      if (!kept_ && !adapter_) original.require_unchanged();
      content = content_of(original, dtype);
      stale = folders_.claim_export(folder, content, detail::files_read(original));
      as_they_were = kept_ ? kept_->tensors : untrained(original);
    });
    if (adapter_) {
      detail::export_adapter(shards_, folder / detail::peft_weights_file, *adapter_, dtype);
    } else {
      detail::write_shards<SafetensorsWriter>(shards_, folder / detail::transformers_weights_file,
                                              detail::weights_alone, dtype, as_they_were,
                                              {{"format", "pt"}});
    }
    detail::on_first_rank(mesh_.world(), [&] { detail::finish_folder(folder, content, stale); });
  }

 private:
  friend class WeightMover<Comm>;

  /// What `claim` has copied from the original's files.
  struct Kept {
    TensorMap tensors;
    detail::SmallFiles companions;
  };

  TensorMap untrained(const Checkpoint& original) const {
    return adapter_ ? TensorMap{} : detail::untrained_tensors(original, shards_.trained(), frozen_);
  }

  detail::FolderContent content_of(const Checkpoint& original, DType dtype) const {
    return detail::content_of_run(original, adapter_ ? &*adapter_ : nullptr, dtype,
                                  kept_ ? kept_->companions : detail::read_companions(original));
  }

  void set_steps(Index steps) {
    steps_ = steps;
    for (const detail::Shard& shard : shards_) {
      for (const detail::Shard::Part& part : shard.parts) {
        if (part.parameter) part.parameter.state().steps = steps;
      }
    }
  }

  static TrainerOptions checked(const TrainerOptions& options, const Parameters& parameters) {
    options.check();
    for (const Parameter& parameter : parameters) {
      detail::require(!parameter.state().on_gradient && !parameter.state().frozen, parameter.name(),
                      " already has a trainer");
    }
    return options;
  }

  static NameFilter frozen_filter(const Checkpoint& weights, const TrainerOptions& options) {
    return [&](std::string_view name) {
      return (!weights.adapters().empty() &&
              !detail::find_trained(weights.adapters().back(), name)) ||
             (options.frozen && options.frozen(name));
    };
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  bool decays(const detail::Shard& shard) const {
    return (options_.decay_vectors || shard.whole.dims() > 1) &&
           (!options_.decayed || options_.decayed(shard.name));
  }

  Tensor own_gradient(const detail::Shard& shard) const {
    return shard.gradient ? detail::rounded_total(device(), shard.gradient)
                          : zeros(device(), shard.master.shape());
  }

  TensorMap gather(const std::function<Tensor(const detail::Shard&)>& own) {
    TensorMap all;
    for (const detail::Shard* shard : shards_.trained())
      all[shard->name] = shards_.whole(*shard, own(*shard));
    return mesh_.world().rank() == 0 ? all : TensorMap{};
  }

  /// The gradients' squared L2 norm. Each element has one owner, so none is counted twice.
  Tensor squared_norm() {
    Tensors terms;
    for (const detail::Shard& shard : shards_) {
      if (shard.gradient) terms.push_back(shard.gradient);
    }
    if (mesh_.options().exact)
      return upload(
          device(),
          from_values(std::vector{detail::exact_sum_of_squares(mesh_.world(), terms)}, {}));
    for (Tensor& term : terms) term = detail::sum_all(device(), term, {.square = true});
    return all_reduce(mesh_.world(),
                      detail::reduce_into(device(), device().empty({}, DType::f32), terms));
  }

  float root_of(const Tensor& squares) const {
    return std::sqrt(to_values<float>(device().download(squares))[0]);
  }

  /// Discards the step's gradients, and throws an error that names the one with the largest norm.
  [[noreturn]] void refuse_step() {
    const Tensor own = device().empty({std::ssize(names_)}, DType::f32);
    Index place = 0;
    for (const detail::Shard* shard : shards_.trained()) {
      copy(device(), own.select(0, place++),
           detail::sum_all(device(), own_gradient(*shard), {.square = true}));
    }
    const auto squares = to_values<float>(device().download(all_reduce(mesh_.world(), own)));
    const auto worst = std::ranges::max_element(
        squares, {}, [](float square) { return std::isnan(square) ? INFINITY : square; });
    for (detail::Shard& shard : shards_) shard.gradient = {};
    if (fp8_) fp8_->discard_step();
    detail::fail<NotFiniteError>(
        "step ", steps_ + 1, " was not taken: the norm of its gradients is not finite; that of ",
        printable(detail::at(names_, worst - squares.begin())), " is ",
        std::abs(std::sqrt(*worst)));
  }

  Mesh<Comm> mesh_;
  TrainerOptions options_;
  detail::Shards<Comm> shards_;
  detail::GradientReducer<Comm> reducer_;
  detail::Prefetcher<Comm> prefetcher_;
  detail::RunFolders folders_;
  std::optional<Kept> kept_;  ///< On rank 0.
  std::optional<Adapter> adapter_;
  Facts settings_;  ///< Of the model's config.
  std::optional<detail::Fp8Layers<Comm>> fp8_;
  std::vector<std::string> names_;
  std::vector<std::string> frozen_names_;
  Facts frozen_;  ///< Summaries of the frozen tensors, which a resumed run must match.
  Index steps_ = 0;
};

}  // namespace tpkit
