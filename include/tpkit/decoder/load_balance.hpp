#pragma once

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "tpkit/layers/experts.hpp"
#include "tpkit/runtime/experts_spec.hpp"
#include "tpkit/runtime/stages.hpp"

namespace tpkit::detail {

/// Sums the routers' choices and probabilities; row r of `tallies` covers tokens r, r + `rows`...
/// Probabilities are added in fixed point, so that the sums do not depend on how tokens are split.
struct TallyChoices {
  static constexpr Index rows = 64;
  static constexpr float unit = 0x1p30F;

  Rows<const float> probabilities;
  Rows<const Index> choices;
  Index tokens;
  Index experts;
  Index slots;
  Rows<Index> tallies;  ///< Each expert's count, then each expert's summed probability * `unit`.

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    Index* tally = tallies[row];
    for (Index token = row; token < tokens; token += rows) {
      lanes.for_each(slots, [&](Index slot) { ++tally[choices[token][slot]]; });
      lanes.for_each(experts, [&](Index expert) {
        const float share = probabilities[token][expert];
        tally[experts + expert] += share > 0 ? static_cast<Index>(share * unit) : 0;  // Not NaN.
      });
    }
  }
};

/// The load-balancing loss of one batch, as transformers defines it. Over all layers and
/// tokens, let f be the fraction of tokens routed to an expert, and p its mean probability. The
/// loss is the number of experts times the sum of f * p, and only p has a gradient.
///
/// It must outlive the backward passes of the routers that it has observed.
template <Communicator Comm>
class LoadBalance {
 public:
  /// The loss is multiplied by `weight`, and its gradient also by `scale`.
  LoadBalance(const Mesh<Comm>& mesh, Index experts, Index chosen, float weight, float scale)
      : mesh_(mesh),
        experts_(experts),
        chosen_(chosen),
        weight_(weight),
        scale_(scale),
        tallies_(zeros(mesh.device(), {TallyChoices::rows, 2 * experts}, DType::i64)) {}

  /// An observer for the routers, which counts tokens until `settle` is called.
  RouterObserver observer() {
    return [this](const Tensor& logits, const Tensor& choices) { observe(logits, choices); };
  }

  /// Ends the counting, once every router has seen the whole batch and before any backward. All
  /// ranks must call it. Later calls do nothing.
  void settle() {
    if (slopes_) return;
    const std::vector<Index> tallies =
        to_values<Index>(mesh_.device().download(all_reduce(mesh_.world(), tallies_)));
    std::vector<Index> sums(to_size(2 * experts_));
    for (std::size_t i = 0; i < tallies.size(); ++i) sums[i % sums.size()] += tallies[i];
    const Index choices = std::accumulate(sums.begin(), sums.begin() + experts_, Index{0});
    const auto tokens = static_cast<double>(std::max<Index>(choices / chosen_, 1));

    std::vector<float> slopes;
    for (Index expert = 0; expert < experts_; ++expert) {
      const double slope =
          weight_ * static_cast<double>(experts_ * at(sums, expert)) / tokens / tokens;
      loss_ += slope * static_cast<double>(at(sums, experts_ + expert)) / TallyChoices::unit;
      slopes.push_back(static_cast<float>(slope * scale_));
    }
    slopes_ = upload(mesh_.device(), from_values(slopes, {1, experts_}));
  }

  /// The loss times its weight, once `settle` has run.
  float loss() const { return static_cast<float>(loss_); }

 private:
  void observe(const Tensor& logits, const Tensor& choices) const {
    const auto& device = mesh_.device();
    const Tensor probabilities = as_matrix(device, softmax(device, logits));
    if (!slopes_) {
      device.for_rows(
          TallyChoices::rows, experts_,
          TallyChoices{Rows<const float>(probabilities),
                       Rows<const Index>(as_matrix(device, choices)), probabilities.size(0),
                       experts_, chosen_, Rows<Index>(tallies_)});
    }
    const auto backward = [this, tokens = probabilities.size(0)](const Tensor& /*nothing*/) {
      return Tensors{
          take_rows(mesh_.device(), slopes_, zeros(mesh_.device(), {tokens}, DType::i64))};
    };
    record(device.empty({0}, DType::f32), {probabilities}, backward, IfUnused::run);
  }

  Mesh<Comm> mesh_;
  Index experts_;
  Index chosen_;
  double weight_;
  double scale_;
  Tensor tallies_;
  Tensor slopes_;  // f32 [1, experts]: the gradient of each token's probabilities.
  double loss_ = 0;
};

/// `Stages::loss_of`, plus any load-balancing loss. `stage(work, x, balance)` runs one stage of the
/// microbatch number `work.rows.start`, and reports its routers to the `LoadBalance` unless that is
/// null.
template <Communicator Comm, class Stage>
float loss_with_balance(const Mesh<Comm>& mesh, const Stages<Comm>& stages,
                        const ExpertsSpec& experts, Index microbatches,
                        const BackwardOptions& options, const Stage& stage) {
  std::unique_ptr<LoadBalance<Comm>> balance;
  const bool training = options.schedule != ScheduleKind::forward_only;
  const float weight = options.balance_loss.value_or(training ? experts.balance_loss : 0);
  if (weight != 0) {
    require(weight > 0 && weight < 1e38,
            "the weight of the load-balancing loss must be finite and not negative, got ", weight);
    require(experts.count > 0, "a load-balancing loss needs a model with experts");
    balance = std::make_unique<LoadBalance<Comm>>(mesh, experts.count, experts.chosen, weight,
                                                  options.scale);
  }
  const bool in_one_go = microbatches == 1 && mesh.pp().size() == 1;
  const auto pass = [&](ScheduleKind schedule) {
    BackwardOptions now = options;
    now.schedule = schedule;
    const float loss = stages.loss_of(
        balanced_ranges(microbatches, microbatches), now, [&](StageWork work, Tensors x) {
          work.training = training;  // Also in the pass that only counts choices.
          x = stage(work, std::move(x), balance.get());
          if (balance && in_one_go && work.output) balance->settle();
          return x;
        });
    if (!balance) return loss;
    balance->settle();
    return loss + balance->loss();
  };
  // Count all the routers' choices first: the load-balancing gradient needs the whole batch's.
  if (balance && !in_one_go && training) pass(ScheduleKind::forward_only);
  return pass(options.schedule);
}

}  // namespace tpkit::detail
