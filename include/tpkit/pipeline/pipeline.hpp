#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/ops/loss.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/pipeline/schedule.hpp"
#include "tpkit/pipeline/split.hpp"

namespace tpkit {

/// Some items of a batch, which pass through a pipeline together. Its tensors are on the device,
/// and any may be absent.
struct Microbatch {
  Tensors inputs{};   ///< The model's inputs. Only the first stage's rank needs them.
  Tensors targets{};  ///< For the loss. Only the last stage's rank needs them.
  float share = 1;    ///< Its fraction of the batch's items, by which a mean loss is weighted.
};

/// Cuts a batch's tensors along their first dimension into `count` microbatches of views, as evenly
/// as possible. If the batch has fewer than `count` items, some microbatches are empty.
inline std::vector<Microbatch> split_batch(const Tensors& inputs, const Tensors& targets,
                                           Index count) {
  std::optional<Index> rows;
  for (const Tensors* tensors : {&inputs, &targets}) {
    for (const Tensor& x : *tensors) {
      if (!x) continue;
      detail::require(rows.value_or(x.size(0)) == x.size(0), "a batch's tensors have ",
                      rows.value_or(0), " and ", x.size(0), " rows");
      rows = x.size(0);
    }
  }
  std::vector<Microbatch> microbatches;
  for (const Range part : balanced_ranges(rows.value_or(0), count, EmptyShares::allow)) {
    Microbatch& microbatch = microbatches.emplace_back();
    for (const Tensor& x : inputs) microbatch.inputs.push_back(x ? x.slice(0, part) : x);
    for (const Tensor& x : targets) microbatch.targets.push_back(x ? x.slice(0, part) : x);
    microbatch.share =
        part.empty() ? 0 : static_cast<float>(part.size()) / static_cast<float>(rows.value_or(1));
  }
  return microbatches;
}

/// How `Pipeline::step` runs its microbatches.
struct PipelineOptions {
  ScheduleKind schedule = ScheduleKind::one_f_one_b;  ///< The order of forwards and backwards.
  /// Returns one microbatch's loss, as one element, from the model's outputs and the microbatch's
  /// targets. Every schedule but `forward_only` needs it.
  std::function<Tensor(const Tensors& outputs, const Tensors& targets)> loss{};
  /// Whether each microbatch's gradients are weighted by its share, as suits a mean loss.
  bool scale_gradients = true;
  /// Whether the result holds the model's outputs. With `forward_only` it always does.
  bool keep_outputs = false;
  /// `Pass::more_follow` if another step will add to the gradients before the weights are updated.
  Pass pass = Pass::last;
};

/// What `Pipeline::step` returns on the last stage's rank. On other ranks it is empty.
struct PipelineResult {
  Tensors losses;                ///< One per microbatch, on the device, not weighted by `share`.
  std::vector<Tensors> outputs;  ///< One list per microbatch, if the options keep outputs.
};

/// A split model on the ranks along a mesh's pp axis. With n such ranks, stage s is on rank s
/// modulo n, and n must divide the number of stages.
template <Communicator Comm>
class Pipeline {
 public:
  /// Builds this rank's units, and no others. Does not communicate.
  Pipeline(const Mesh<Comm>& mesh, PipelinePlan plan)
      : pp_(mesh.pp()), plan_(std::move(plan)), last_reads_(detail::last_reads(plan_.trace)) {
    detail::require(stages() % pp_.size() == 0, "a split into ", stages(), " stages cannot run on ",
                    pp_.size(), " ranks along pp");
    std::vector<Unit> own;
    for (int stage = pp_.rank(); stage < stages(); stage += pp_.size()) {
      const Range calls = detail::at(plan_.stages, stage).calls;
      for (Index call = calls.start; call < calls.stop; ++call) {
        own.push_back(detail::at(plan_.trace.calls, call).unit);
      }
    }
    parameters_ = parameters_of(own);
  }

  /// How many stages there are on all ranks together.
  int stages() const { return static_cast<int>(plan_.stages.size()); }

  /// The parameters of this rank's stages. A `Trainer` sums the gradients of those that share a
  /// name across stages.
  const Parameters& parameters() const { return parameters_; }

  /// Runs the microbatches forward and, unless the schedule is `forward_only`, backward, adding to
  /// the parameters' gradients. All ranks must call it, with the same number of microbatches.
  PipelineResult step(const std::vector<Microbatch>& microbatches,
                      const PipelineOptions& options) const {
    const bool trains = options.schedule != ScheduleKind::forward_only;
    detail::require(options.loss || !trains, "a schedule with a backward needs a loss");
    for (const Microbatch& microbatch : microbatches) {
      if (pp_.rank() == 0 || !microbatch.inputs.empty()) require_as_traced(microbatch.inputs);
    }
    PipelineResult result;
    const auto forward = [&](int stage, Index index, const Tensors& passed, const Tape& tape) {
      const Microbatch& microbatch = detail::at(microbatches, index);
      Tensors outputs = run(stage, stage == 0 ? first_inputs(microbatch, tape) : passed);
      if (stage + 1 < stages()) return outputs;
      if (options.keep_outputs || !trains) {
        Tensors& kept = result.outputs.emplace_back();
        for (const Tensor& x : outputs) kept.push_back(x.detached());
      }
      if (!options.loss) return Tensors{};
      const Tensor loss = options.loss(outputs, microbatch.targets);
      detail::require(loss.count() == 1, "a loss needs one element, got shape ", loss.shape());
      result.losses.push_back(loss.detached());
      return Tensors{options.scale_gradients ? sum(pp_.device(), loss, microbatch.share) : loss};
    };
    run_schedule(pp_,
                 make_schedule(options.schedule, pp_.size(), stages(), std::ssize(microbatches)),
                 forward, options.pass);
    return result;
  }

 private:
  void require_as_traced(const Tensors& inputs) const {
    const std::vector<int>& traced = plan_.trace.inputs;
    detail::require(inputs.size() == traced.size(), "the model was traced with ", traced.size(),
                    " inputs, but a microbatch has ", inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      detail::require(traced[i] >= 0 || !inputs[i], "input ", i,
                      " was absent when the model was traced, so no microbatch may have it");
    }
  }

  Tensors first_inputs(const Microbatch& microbatch, const Tape& tape) const {
    Tensors inputs;
    for (std::size_t i = 0; i < microbatch.inputs.size(); ++i) {
      if (plan_.trace.inputs[i] >= 0) inputs.push_back(tape.constant(microbatch.inputs[i]));
    }
    return inputs;
  }

  Tensors run(int number, const Tensors& passed) const {
    using detail::at;
    const PipelinePlan::Stage& stage = at(plan_.stages, number);
    detail::require<MismatchError>(passed.size() == stage.inputs.size(), "stage ", number,
                                   " takes ", stage.inputs.size(), " values but was passed ",
                                   passed.size(), "; do all ranks have the same split?");
    std::map<int, Tensor> values;
    for (std::size_t i = 0; i < passed.size(); ++i) values[stage.inputs[i]] = passed[i];
    for (Index index = stage.calls.start; index < stage.calls.stop; ++index) {
      const Trace::Call& call = at(plan_.trace.calls, index);
      Values inputs;
      for (const int id : call.inputs) inputs.emplace_back(values[id]);
      const Values outputs = call.unit.run(inputs);
      detail::require(outputs.size() == call.outputs.size(), "unit ", call.unit.name(),
                      " returned ", outputs.size(), " values, but its options say ",
                      call.outputs.size());
      for (std::size_t i = 0; i < outputs.size(); ++i)
        values[call.outputs[i]] = outputs[i].tensor();
      std::erase_if(values, [&](const auto& value) {
        return value.first < 0 || at(last_reads_, value.first) <= index;
      });
    }
    Tensors outputs;
    for (const int id : stage.outputs) outputs.push_back(values[id]);
    return outputs;
  }

  Comm pp_;
  PipelinePlan plan_;
  std::vector<Index> last_reads_;
  Parameters parameters_;
};

}  // namespace tpkit
