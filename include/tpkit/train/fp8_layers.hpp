#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tpkit/train/name_filter.hpp"
#include "tpkit/train/prefetcher.hpp"
#include "tpkit/train/shards.hpp"

namespace tpkit {

/// Which linears a `Trainer` runs in FP8, and how it scales them.
struct Fp8Options {
  Fp8Recipe recipe{};  ///< How each step chooses the next scales.
  /// Chooses, by name, the linears that multiply in FP8. By default they are those of numbered
  /// blocks, except modulations ("adaln").
  NameFilter layers = [](std::string_view name) {
    return !detail::block_of(name).empty() && name.find("adaln") == std::string_view::npos;
  };
  /// Whether each step all-reduces the largest magnitudes (amax) over all ranks. If false, each
  /// rank scales by its local amax, and the ranks drift apart.
  bool reduce_amax = true;
};

namespace detail {

/// Delayed scaling for a model's FP8 linears. Every rank keeps the scales of all linears, even
/// other pipeline stages', so that two all-reduces, for forward and backward, synchronise them.
template <Communicator Comm>
class Fp8Layers {
 public:
  Fp8Layers(Shards<Comm>& shards, const Fp8Options& options)
      : world_(shards.mesh().world()),
        options_(options),
        chosen_(choose(shards, options.layers)),
        forward_(world_.device(), 2 * std::ssize(chosen_), DType::e4m3, options.recipe),
        backward_(world_.device(), std::ssize(chosen_), DType::e5m2, options.recipe) {
    for (Index i = 0; i < std::ssize(chosen_); ++i) {
      attach(*at(chosen_, i), std::make_shared<const Fp8Scales>(
                                  Fp8Scales{forward_[2 * i], forward_[2 * i + 1], backward_[i]}));
    }
  }

  Fp8Layers(const Fp8Layers&) = delete;
  Fp8Layers& operator=(const Fp8Layers&) = delete;

  ~Fp8Layers() {
    for (const Shard* shard : chosen_) attach(*shard, nullptr);
  }

  const Fp8Recipe& recipe() const { return options_.recipe; }

  /// Ends a step. All ranks must call it.
  void update() const {
    for (const DelayedScales* scales : {&forward_, &backward_}) {
      const Tensor latest = scales->history().select(1, 0);
      if (options_.reduce_amax)
        copy(world_.device(), latest, all_reduce(world_, latest, Reduction::max));
      scales->update(world_.device());
    }
  }

  /// Discards the amax values recorded in the current step.
  void discard_step() const {
    for (const DelayedScales* scales : {&forward_, &backward_}) {
      const Tensor latest = scales->history().select(1, 0);
      copy(world_.device(), latest, zeros(world_.device(), latest.shape()));
    }
  }

  /// Views, on the device, named LAYER.{input,weight,gradient}.{history,scale}.
  TensorMap tensors() const {
    TensorMap all;
    for (Index i = 0; i < std::ssize(chosen_); ++i) {
      const auto add = [&](const char* tensor, const DelayedScales& scales, Index row) {
        const std::string name = std::string(layer_of(*at(chosen_, i))) + tensor;
        all[name + ".history"] = scales.history().select(0, row);
        all[name + ".scale"] = scales.scales().select(0, row);
      };
      add(".input", forward_, 2 * i);
      add(".weight", forward_, 2 * i + 1);
      add(".gradient", backward_, i);
    }
    return all;
  }

  /// Call between steps, after writing to `tensors`. No amax is pending, so nothing else changes.
  void refresh() const {
    forward_.update(world_.device());
    backward_.update(world_.device());
  }

 private:
  static std::string_view layer_of(const Shard& shard) {
    return std::string_view(shard.name).substr(0, shard.name.rfind('.'));
  }

  static std::vector<const Shard*> choose(Shards<Comm>& shards, const NameFilter& wanted) {
    std::vector<const Shard*> chosen;
    for (const Shard& shard : shards) {
      if (shard.of_linear && (!wanted || wanted(layer_of(shard)))) chosen.push_back(&shard);
    }
    require(!chosen.empty(),
            "FP8 training was asked for, but no linear was chosen for it. It casts unquantised "
            "weights, so a model whose weights are quantised already trains in bf16 or f32");
    return chosen;
  }

  static void attach(const Shard& shard, const std::shared_ptr<const Fp8Scales>& scales) {
    for (const Shard::Part& part : shard.parts) {
      if (part.parameter) part.parameter.state().fp8 = scales;
    }
  }

  Comm world_;
  Fp8Options options_;
  std::vector<const Shard*> chosen_;
  DelayedScales forward_;
  DelayedScales backward_;
};

}  // namespace detail
}  // namespace tpkit
