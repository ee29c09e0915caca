#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "tpkit/cuda/attention/forward.cuh"
#include "tpkit/cuda/attention/gradient.cuh"
#include "tpkit/cuda/attention/staging.cuh"
#include "tpkit/cuda/attention/trial.hpp"

namespace tpkit::cuda::detail {

/// Runs `part` on tpkit's kernels, which want contiguous statistics.
template <class D>
void run_on_own_kernels(const D& device, AttentionWork part, int* arrivals = nullptr) {
  AttentionProblem& problem = part.forward;
  const Tensor log_sum_exp = problem.log_sum_exp;
  problem.log_sum_exp = contiguous(device, log_sum_exp.detached());
  if (part.d_out) {
    part.delta = contiguous(device, part.delta.detached());
    return cuda::attention_gradient(part, device.stream());
  }
  const Tensor workspace = device.empty({attention_workspace_size(problem)});
  require_valid(problem);
  detail::attention(problem, device.stream(), workspace.data<float>(), arrivals);
  if (!log_sum_exp.is_contiguous()) copy(device, log_sum_exp, problem.log_sum_exp);
}

/// One device's use of an `AttentionLibrary`: which classes of shapes have passed their trial, and
/// which reasons for falling back have been reported.
class CheckedLibrary {
 public:
  /// The default keeps a part's scratch for its pairs to 1 GiB.
  explicit CheckedLibrary(AttentionLibrary library, Index most_pairs = Index{1} << 29)
      : library_(std::move(library)), most_pairs_(most_pairs) {}

  /// Runs valid `work`, each part on the library or else on tpkit's kernels.
  template <class D>
  void run(const D& device, const AttentionWork& work) {
    if (!work.d_out && is_decoding(work.forward)) {
      if (!arrivals_ && !device.queue()->capturing())
        arrivals_ = zeros(device, {StepGrid::wanted_blocks}, DType::i32);
      return run_on_own_kernels(device, work, arrivals_ ? arrivals_.data<int>() : nullptr);
    }
    if (!library_.run || !is_offered(work.forward)) return run_on_own_kernels(device, work);
    if (const std::string reason = obstacle(work.forward); !reason.empty()) {
      report(work, reason);
      return run_on_own_kernels(device, work);
    }
    for_each_part(work, most_pairs_, [&](const AttentionWork& part) {
      if (is_offered(part.forward)) {
        const std::string reason = offer(device, part);
        if (reason.empty()) return;
        report(part, reason);
      }
      run_on_own_kernels(device, part);
    });
  }

 private:
  /// Decoding and ragged batches stay with tpkit's kernels, since each new length would cost a
  /// library a new plan.
  static bool is_offered(const AttentionProblem& problem) {
    return !problem.q.empty() && !problem.k.empty() && !is_decoding(problem) &&
           !problem.mask.sequence_starts;
  }

  std::string obstacle(const AttentionProblem& problem) const {
    if (problem.q.dtype() == DType::f32) return "the type is f32";
    if (!is_standard(problem)) return "the scores are capped, or keys and values differ in width";
    if (!(problem.scale > 0)) return "the scale is not positive";
    if (problem.q.size(3) % 8 != 0)
      return concat("heads of ", problem.q.size(3), " are no multiple of 8");
    for (const Tensor* x : {&problem.q, &problem.k, &problem.v, &problem.out}) {
      if (*x && !rows_aligned(*x, 16)) return "the heads are not aligned to 16 bytes";
    }
    const double flop =
        4 * static_cast<double>(problem.q.count()) * static_cast<double>(problem.k.size(1));
    if ((problem.q.size(1) % 128 != 0 || problem.k.size(1) % 128 != 0) &&
        flop < library_.least_ragged_flop)
      return "a small call whose lengths are no multiples of 128 is not worth a plan";
    return {};
  }

  /// Returns why the library did not run `part`, or nothing if it did.
  template <class D>
  std::string offer(const D& device, const AttentionWork& part) {
    const auto ours = [&](const AttentionWork& work) { run_on_own_kernels(device, work); };
    const auto theirs = [&](const AttentionWork& work) -> std::string {
      try {
        run_on_library(device, library_, work);
        return {};
      } catch (const std::exception&) {
        return "it declined: " + cause_of(std::current_exception());
      }
    };
    const AttentionProblem& problem = part.forward;
    if (met_.size() > 4096) met_.clear();
    if (met_.insert({problem.q.count(), problem.k.count(),
                     problem.mask.query_offset - problem.mask.key_offset, part.d_out ? 1 : 0})
            .second)
      device.queue()->prepare_to_load();
    const ShapeClass kind = ShapeClass::of(part);
    if (!verdicts_.contains(kind)) verdicts_.emplace(kind, trial(device, kind, ours, theirs));
    const std::string& verdict = verdicts_.at(kind);
    return verdict.empty() ? theirs(part) : verdict;
  }

  void report(const AttentionWork& work, const std::string& reason) {
    const std::string message = concat("tpkit's kernels replace ", library_.name, " in attention",
                                       work.d_out ? "'s backward" : "", ": ", reason);
    if (reported_.insert(message).second && library_.report) library_.report(message);
  }

  AttentionLibrary library_;
  Index most_pairs_;
  std::map<ShapeClass, std::string> verdicts_;  ///< Empty for a class that passed.
  std::set<std::string> reported_;
  std::set<std::array<Index, 4>> met_;  ///< Shapes whose kernels the library has loaded.
  Tensor arrivals_;                     ///< For `StepAttention`.
};

}  // namespace tpkit::cuda::detail
