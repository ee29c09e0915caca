#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/core/progress.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/partition/experts.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/pipeline/schedule.hpp"
#include "tpkit/runtime/offload.hpp"
#include "tpkit/runtime/pieces.hpp"

namespace tpkit {

/// How a model is built.
struct ModelOptions {
  DType dtype = DType::f32;  ///< The type of the activations: f32, bf16 or f16.
  Progress progress{};       ///< Counts the blocks loaded.
  int stages_per_rank = 1;   ///< The stages on each rank along pp. More than one interleaves them.
  Offload offload = Offload::none;  ///< Which weights stay in the checkpoint until they are used.
  ExpertOptions experts{};          ///< How any experts are spread over the mesh.
};

/// How a model's `backward` works through a batch. Only `scale` and `balance_loss` change the
/// gradients.
struct BackwardOptions {
  /// The number of microbatches per replica, at least. They may be uneven, or empty.
  Index microbatches = 1;
  /// The order of the microbatches' forwards and backwards.
  ScheduleKind schedule = ScheduleKind::one_f_one_b;
  bool recompute = false;  ///< Activation checkpointing: whether to keep only each block's input.
  float scale = 1;         ///< Multiplies the gradients, as for gradient accumulation.
  Pass pass = Pass::last;  ///< Whether more batches follow before the parameters are updated.
  /// The weight of the load-balancing loss of a decoder's experts; by default
  /// `ExpertsSpec::balance_loss`. With several microbatches or a pipeline it costs a further
  /// forward pass, since it needs the whole batch's choices first.
  std::optional<float> balance_loss{};
  /// A decoder takes more microbatches if they would average more tokens than this on a rank, by
  /// default 2048. It does not split a sequence. On an exact mesh it counts the tokens of a whole
  /// microbatch, by default 512, and is the only setting here that changes the gradients' last
  /// bits.
  std::optional<Index> microbatch_tokens{};

  static constexpr Index exact_microbatch_tokens = 512;  ///< That default on an exact mesh.
};

namespace detail {

/// For `TokenNumbers`: token number `token` of sequence number `sequence` of a step.
inline Index token_number(Index sequence, Index token) { return (sequence << 32) + token; }

}  // namespace detail

/// What a stage is to do now: any input layers, then some blocks, then any output layers.
struct StageWork {
  bool input = false;   ///< Whether to run the input layers.
  Range blocks{};       ///< The numbers of the blocks to run.
  bool output = false;  ///< Whether to run the output layers.
  Range rows{};         ///< The range of batch items to work on, when a loss is computed.
  Tape tape{};          ///< The autograd tape for the input layers. Records only for a backward.
  /// For `Stages::through_blocks`: whether to keep only the blocks' inputs.
  bool recompute = false;
  Progress progress{};    ///< For `Stages::through_blocks`: counts the blocks run.
  bool training = false;  ///< Whether the pass is part of a training step, so that dropout applies.

  /// `tokens`, with the numbers that layers need for dropout.
  TokenShare with_rows(TokenShare tokens) const {
    if (!training) return tokens;
    tokens.training = [first = rows.start](Index item, Index position) {
      return detail::token_number(first + item, position);
    };
    return tokens;
  }
};

/// The mesh to build a model on. If a layer quantises its inputs (`rounds_inputs`), a last-bit
/// difference can become a whole quantisation step, which later layers magnify. On the CPU such a
/// model therefore sums in a fixed order, so that every mesh gives the single-rank result.
template <Communicator Comm>
Mesh<Comm> mesh_for_model(const Mesh<Comm>& mesh, bool rounds_inputs) {
  using D = typename Comm::Device;
  const bool can_fix =
      detail::capabilities_of<D>.exact && D::memory == Memory::host && !mesh.options().fp8_wire;
  return rounds_inputs && can_fix ? mesh.with_fixed_order() : mesh;
}

/// The value of a `layer` that only the ranks of its stage have built. Throws an InvalidArgument on
/// the other ranks.
template <class Layer>
const Layer& held(const std::optional<Layer>& layer) {
  if (!layer) throw InvalidArgument("this rank does not hold the stage that it was to run");
  return *layer;
}

/// A model's pieces (its input layers, each block, and its output layers), cut into stages for the
/// mesh's pp axis. With no such axis there is one stage.
template <Communicator Comm>
class Stages {
 public:
  /// Does one stage's `work`. It gets the tensors that the stage before returned, or none in the
  /// first stage, and returns those for the next.
  using Forward = std::function<Tensors(const StageWork& work, Tensors carried)>;

  /// Cuts the pieces so that the stages' `costs` are balanced; see `piece_costs`. Spare stages
  /// only pass their input on. Does not communicate.
  Stages(const Mesh<Comm>& mesh, const std::vector<double>& costs, int stages_per_rank = 1,
         Offload offload = Offload::none)
      : mesh_(mesh), blocks_(std::ssize(costs) - 2), offload_(offload) {
    detail::require(stages_per_rank >= 1, "a rank needs at least one stage, got ", stages_per_rank);
    stages_ = detail::stages_of(costs, Index{stages_per_rank} * mesh.pp().size());
  }

  /// Whether this rank must build the input layers.
  bool holds_input() const { return holds(0); }
  /// Whether this rank must build the output layers.
  bool holds_output() const { return holds(blocks_ + 1); }

  /// This rank's blocks, each made by `build(number)` from the `checkpoint`. They are offloaded if
  /// the constructor's `offload` includes `kind`, so `build` must meet `BlockStore`'s requirements.
  template <class Build, class Block = std::invoke_result_t<Build, Index>>
  BlockStore<Block> own_blocks(const Checkpoint& checkpoint, const Progress& progress, Build build,
                               Offload kind = Offload::blocks) const {
    std::vector<Index> numbers;
    for (Index index = 0; index < blocks_; ++index) {
      if (holds(index + 1)) numbers.push_back(index);
    }
    if (offload_ >= kind) return {numbers, std::move(build), mesh_.device(), checkpoint};
    return {numbers, [&](Index index) {
              Block block = build(index);
              detail::report(progress, index + 1, blocks_);
              return block;
            }};
  }

  /// Replaces `carried[0]` by `block(index, carried)` for each block of `work`. A backward may
  /// recompute `block`, so it must capture by value, and get every tensor that needs a gradient
  /// through `carried`.
  Tensors through_blocks(const StageWork& work, Tensors carried,
                         const std::function<Tensor(Index, const Tensors&)>& block) const {
    return through_blocks(work, std::move(carried), [block](Index index, const Tensors& inputs) {
      return Tensors{block(index, inputs)};
    });
  }

  /// `through_blocks` for blocks that also hand other tensors to later ones. Each of a block's
  /// results that is present replaces the tensor at its place in `carried`.
  Tensors through_blocks(const StageWork& work, Tensors carried,
                         const std::function<Tensors(Index, const Tensors&)>& block) const {
    for (Index index = work.blocks.start; index < work.blocks.stop; ++index) {
      const auto again = [block, index](const Tensors& inputs) { return block(index, inputs); };
      const Tensors results = work.recompute ? detail::recompute_all(mesh_.device(), carried, again)
                                             : block(index, carried);
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (results[i]) carried.at(i) = results[i];
      }
      detail::report(work.progress, index + 1, blocks_);
    }
    return carried;
  }

  /// One forward pass. Returns the last stage's tensors on its ranks, and none elsewhere. All ranks
  /// must call it.
  Tensors forward(const Forward& run, const Progress& progress = {}) const {
    Tensors result;
    step({.schedule = ScheduleKind::forward_only}, Ranges(1), progress, run,
         [&](const Tensors& last) { result = last; });
    return result;
  }

  /// Broadcasts `results[index]` of `forward` from the last stage to all stages. It has that
  /// `shape` and `dtype`. All ranks must call it.
  Tensor from_output(const Tensors& results, Index index, const Shape& shape, DType dtype) const {
    const Comm& pp = mesh_.pp();
    const Tensor x = holds_output() ? detail::checked_at(results, index, "result")
                                    : mesh_.device().empty(shape, dtype);
    return pp.size() == 1 ? x : broadcast(pp, x, pp.size() - 1);
  }

  /// This rank's term of a `loss` that every rank of its replica has computed in full. The terms of
  /// the replica's ranks add up to `loss`.
  Tensor term_of(const Tensor& loss) const {
    const Comm& replica = mesh_.replica();
    // In a fixed order rank 0 takes it all: equal fractions would not sum back bit for bit.
    const float all_or_nothing = replica.rank() == 0 ? 1 : 0;
    return sum(mesh_.device(), loss,
               mesh_.fixed_order() ? all_or_nothing : 1 / static_cast<float>(replica.size()));
  }

  /// Runs this replica's part of a batch of `batch` items through the stages. In the last stage,
  /// `run` returns one tensor: this rank's term of the loss. Returns the sum of all ranks' terms,
  /// and unless the schedule is forward only, adds that sum's gradient to the parameters. All ranks
  /// must call it.
  float loss(Index batch, const BackwardOptions& options, const Forward& run) const {
    const Range rows = mesh_.rows(batch);
    detail::require(options.microbatches >= 1, "a step needs at least one microbatch, got ",
                    options.microbatches);
    // On an exact mesh each item is a microbatch, so that no sum over items depends on the mesh.
    const Index count = mesh_.options().exact
                            ? std::max<Index>(std::ranges::max(range_lengths(weighted_ranges(
                                                  batch, mesh_.plan().replica_weights()))),
                                              1)
                            : options.microbatches;
    Ranges microbatches = balanced_ranges(rows.size(), count, EmptyShares::allow);
    for (Range& part : microbatches) part = part.shifted(rows.start);
    return loss_of(microbatches, options, run);
  }

  /// `loss` for `microbatches` of your own choice, which become each `StageWork::rows`. Every
  /// replica must have the same number.
  float loss_of(const Ranges& microbatches, const BackwardOptions& options,
                const Forward& run) const {
    detail::require(offload_ == Offload::none || options.schedule == ScheduleKind::forward_only,
                    "an offloaded model cannot be trained");
    const auto& device = mesh_.device();
    Tensors terms;
    step(options, microbatches, {}, run, [&](Tensors& last) {
      terms.push_back(detail::checked_at(last, 0, "loss").detached());
      last[0] = sum(device, last[0], options.scale);
    });
    if (mesh_.options().exact) return detail::sum_in_order(mesh_.world(), terms);
    const Tensor total = detail::reduce_into(device, device.empty({}, DType::f32), terms);
    return to_values<float>(device.download(all_reduce(mesh_.world(), total)))[0];
  }

 private:
  bool holds(Index piece) const {
    const auto stage = std::ranges::upper_bound(stages_, piece, {}, &Range::stop) - stages_.begin();
    return stage % mesh_.pp().size() == mesh_.pp().rank();
  }

  void step(const BackwardOptions& options, const Ranges& microbatches, const Progress& progress,
            const Forward& run, const std::function<void(Tensors&)>& finish) const {
    const auto forward = [&](int stage, Index microbatch, const Tensors& inputs, const Tape& tape) {
      const Range pieces = detail::at(stages_, stage);
      const StageWork work{pieces.contains(0),
                           intersect(pieces.shifted(-1), {0, blocks_}),
                           pieces.contains(blocks_ + 1),
                           detail::at(microbatches, microbatch),
                           tape,
                           options.recompute,
                           progress,
                           options.schedule != ScheduleKind::forward_only};
      Tensors outputs = run(work, inputs);
      if (work.output) finish(outputs);
      return outputs;
    };
    run_schedule(mesh_.pp(),
                 make_schedule(options.schedule, mesh_.pp().size(),
                               static_cast<int>(stages_.size()), std::ssize(microbatches)),
                 forward, options.pass);
  }

  Mesh<Comm> mesh_;
  Index blocks_;
  Offload offload_;
  Ranges stages_;
};

}  // namespace tpkit
