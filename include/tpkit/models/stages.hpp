#pragma once

#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/models/pieces.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/pipeline/schedule.hpp"

namespace tpkit {

/// How a model's `backward` works through a batch. Only `scale` changes the gradients.
struct BackwardOptions {
  Index microbatches = 1;  ///< Parts of a replica's rows. They may be uneven, or empty.
  ScheduleKind schedule = ScheduleKind::one_f_one_b;
  bool recompute = false;  ///< Keep only each block's input, and run the block again.
  float scale = 1;         ///< Multiplies the gradients, as when several batches make one step.
  Pass pass = Pass::last;
};

namespace detail {

/// A layer that only the ranks of its stage have built.
template <class Layer>
const Layer& held(const std::optional<Layer>& layer) {
  if (!layer) throw InvalidArgument("this rank does not hold the stage that it was to run");
  return *layer;
}

/// A model's pieces, cut into stages for the mesh's pp axis. They pass one tensor along.
template <Communicator Comm>
class ModelStages {
 public:
  /// Runs `pieces` on `rows` of the batch. `x` is absent for the first piece.
  using Forward = std::function<Tensor(Range pieces, Range rows, Tensor x, const Tape& tape)>;

  ModelStages(const Mesh<Comm>& mesh, const std::vector<double>& costs, int stages_per_rank)
      : mesh_(mesh) {
    require(stages_per_rank >= 1, "a rank needs at least one stage, got ", stages_per_rank);
    stages_ = stages_of(costs, Index{stages_per_rank} * mesh.pp().size());
  }

  bool holds(Index piece) const {
    const auto stage = std::ranges::upper_bound(stages_, piece, {}, &Range::stop) - stages_.begin();
    return stage % mesh_.pp().size() == mesh_.pp().rank();
  }
  bool holds_input() const { return holds(0); }
  bool holds_output() const { return holds(stages_.back().stop - 1); }

  /// One forward pass. Returns the last piece's result on the ranks that hold it.
  Tensor forward(const std::function<Tensor(Range pieces, Tensor x)>& run) const {
    Tensor result;
    step(
        ScheduleKind::forward_only, Ranges(1),
        [&](Range pieces, Range, Tensor x, const Tape&) { return run(pieces, std::move(x)); },
        [&](const Tensor& last) { result = last; });
    return result;
  }

  /// `x`, of that shape and type, from the ranks that hold the last piece to the others.
  Tensor from_output(const Tensor& x, const Shape& shape, DType dtype) const {
    const Comm& pp = mesh_.pp();
    if (pp.size() == 1) return x;
    return broadcast(pp, x ? x : mesh_.device().empty(shape, dtype), pp.size() - 1);
  }

  /// A step over this replica's rows, whose last piece returns this rank's term of the loss.
  /// Returns the sum of all ranks' terms.
  float loss(Index batch, const BackwardOptions& options, const Forward& run) const {
    const Range rows = mesh_.rows(batch);
    require(options.microbatches >= 1, "a step needs at least one microbatch, got ",
            options.microbatches);
    Ranges microbatches = balanced_ranges(rows.size(), options.microbatches, EmptyShares::allow);
    for (Range& part : microbatches) part = part.shifted(rows.start);
    const auto& device = mesh_.device();
    Transfer total{device.empty({}, DType::f32), {}};
    const auto keep = [&](Tensor& loss) {
      total.from.push_back(loss.detached());
      loss = sum(device, loss, options.scale);
    };
    step(options.schedule, microbatches, run, keep, options.pass);
    device.transfer({&total, 1}, Reduction::sum);
    return to_values<float>(device.download(all_reduce(mesh_.world(), total.to)))[0];
  }

 private:
  void step(ScheduleKind kind, const Ranges& microbatches, const Forward& run,
            const std::function<void(Tensor&)>& finish, Pass pass = Pass::last) const {
    const auto stages = static_cast<int>(stages_.size());
    const auto forward = [&](int stage, Index microbatch, const Tensors& inputs, const Tape& tape) {
      Tensor x = run(at(stages_, stage), at(microbatches, microbatch),
                     inputs.empty() ? Tensor{} : inputs[0], tape);
      if (stage + 1 == stages) finish(x);
      return Tensors{x};
    };
    run_schedule(mesh_.pp(),
                 make_schedule(kind, mesh_.pp().size(), stages, std::ssize(microbatches)), forward,
                 pass);
  }

  Mesh<Comm> mesh_;
  Ranges stages_;
};

/// `forward(inputs)`, recomputed in the backward if `again`.
template <Device D>
Tensor maybe_recompute(bool again, const D& device, const Tensors& inputs,
                       const std::function<Tensor(const Tensors&)>& forward) {
  return again ? recompute(device, inputs, forward) : forward(inputs);
}

}  // namespace detail
}  // namespace tpkit
