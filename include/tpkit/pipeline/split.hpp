#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

#include "tpkit/pipeline/trace.hpp"

namespace tpkit {

/// Where one stage ends and the next begins.
struct Cut {
  /// A cut that makes the unit of that name the first of a stage.
  static Cut before(std::string unit) { return {std::move(unit), false}; }
  /// A cut that makes the unit of that name the last of a stage.
  static Cut after(std::string unit) { return {std::move(unit), true}; }

  std::string unit;  ///< The name of the unit beside the cut.
  bool at_end;       ///< Whether the cut follows the unit's last call, or precedes its first.
};

/// A traced model split into stages. Plain data, identical on every rank.
struct PipelinePlan {
  /// Consecutive calls that one rank runs. Values are numbered as in the `Trace`.
  struct Stage {
    Range calls;  ///< The stage's indices in `Trace::calls`.
    /// The values passed to the stage: every earlier value that this stage or a later one still
    /// needs.
    std::vector<int> inputs;
    /// The next stage's `inputs` or, for the last stage, the model's outputs.
    std::vector<int> outputs;
  };

  Trace trace;                ///< The whole model's calls.
  std::vector<Stage> stages;  ///< In the order of the forward pass.

  /// A line for each stage: its first and last unit, its cost and how many values it is passed.
  friend std::ostream& operator<<(std::ostream& out, const PipelinePlan& plan) {
    for (std::size_t i = 0; i < plan.stages.size(); ++i) {
      const Stage& stage = plan.stages[i];
      const auto unit = [&](Index call) { return detail::at(plan.trace.calls, call).unit; };
      double cost = 0;
      for (Index call = stage.calls.start; call < stage.calls.stop; ++call)
        cost += unit(call).cost();
      out << "stage " << i << ": " << printable(unit(stage.calls.start).name()) << " to "
          << printable(unit(stage.calls.stop - 1).name()) << ", cost " << cost << ", "
          << stage.inputs.size() << " in\n";
    }
    return out;
  }
};

namespace detail {

/// For each value, the last call that reads it: past the end for an output, -1 if there is none.
inline std::vector<Index> last_reads(const Trace& trace) {
  std::vector<Index> last(to_size(trace.values), -1);
  for (Index call = 0; call <= std::ssize(trace.calls); ++call) {
    for (const int id :
         call < std::ssize(trace.calls) ? at(trace.calls, call).inputs : trace.outputs) {
      if (id >= 0) at(last, id) = call;
    }
  }
  return last;
}

inline PipelinePlan split_calls(const Trace& trace, const Ranges& parts) {
  const std::vector<Index> last = last_reads(trace);
  PipelinePlan plan{trace, {}};
  std::vector<int> live = trace.inputs;
  std::erase(live, -1);
  for (const Range calls : parts) {
    PipelinePlan::Stage& stage = plan.stages.emplace_back(PipelinePlan::Stage{calls, live, {}});
    for (Index call = calls.start; call < calls.stop; ++call) {
      const std::vector<int>& made = at(trace.calls, call).outputs;
      live.insert(live.end(), made.begin(), made.end());
    }
    std::erase_if(live, [&](int id) { return at(last, id) < calls.stop; });
    stage.outputs = live;
  }
  plan.stages.back().outputs = trace.outputs;
  return plan;
}

}  // namespace detail

/// Splits a traced model into stages at the `cuts`, which may be in any order. Throws an
/// InvalidArgument if a cut names no traced unit, or leaves a stage empty.
inline PipelinePlan split(const Trace& trace, const std::vector<Cut>& cuts) {
  const auto refuse = [&](const Cut& cut, const std::string& why) {
    detail::fail("cannot cut ", cut.at_end ? "after " : "before ", printable(cut.unit), ": ",
                 printable(why), "; the units are ", detail::unit_names(trace));
  };
  std::vector<Index> edges{0, std::ssize(trace.calls)};
  for (const Cut& cut : cuts) {
    const auto found =
        std::ranges::find(trace.spans, cut.unit, &std::pair<std::string, Range>::first);
    if (found == trace.spans.end()) {
      const auto hidden = trace.hidden.find(cut.unit);
      refuse(cut, hidden == trace.hidden.end() ? "there is no such unit"
                                               : "it is inside the atomic unit " + hidden->second);
    }
    const Index edge = cut.at_end ? found->second.stop : found->second.start;
    if (std::ranges::count(edges, edge) > 0) refuse(cut, "that leaves a stage empty");
    edges.push_back(edge);
  }
  detail::require(!trace.calls.empty(), "the model calls no unit");
  std::ranges::sort(edges);
  Ranges parts;
  for (std::size_t i = 1; i < edges.size(); ++i) parts.push_back({edges[i - 1], edges[i]});
  return detail::split_calls(trace, parts);
}

/// Splits a traced model into `stages` stages, minimising the cost of the most expensive one. A
/// stage's cost is the sum of its units' costs.
inline PipelinePlan split_by_cost(const Trace& trace, int stages) {
  if (stages < 1 || stages > std::ssize(trace.calls)) {
    detail::fail("cannot cut ", trace.calls.size(), " calls into ", stages,
                 " stages with none empty; the units are ", detail::unit_names(trace));
  }
  std::vector<double> costs;
  for (const Trace::Call& call : trace.calls) costs.push_back(call.unit.cost());
  return detail::split_calls(trace, cost_balanced_ranges(costs, stages));
}

/// A plan in which each unit of `stages` is one whole stage, and takes the outputs of the one
/// before. `example` is a microbatch's inputs, as for `trace`.
inline PipelinePlan split_by_hand(const std::vector<Unit>& stages, const Tensors& example) {
  std::vector<std::string> names;
  for (const Unit& stage : stages) names.push_back(stage.name());
  const Unit model = Unit::composite("all stages", stages, [stages](Values values) {
    for (const Unit& stage : stages) values = stage.call(values);
    return values;
  });
  return split_by_cost(trace(model, example, names), static_cast<int>(stages.size()));
}

}  // namespace tpkit
