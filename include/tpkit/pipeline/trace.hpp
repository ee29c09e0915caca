#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/pipeline/unit.hpp"

namespace tpkit {

/// Which unit consumes which value in a model's forward. Values are numbered from 0, and -1 stands
/// for an absent one.
struct Trace {
  /// One call of a leaf or of an atomic unit.
  struct Call {
    Unit unit;                 ///< The unit that is called.
    std::vector<int> inputs;   ///< The values that the call takes.
    std::vector<int> outputs;  ///< The values that the call makes.
  };

  std::vector<int> inputs{};   ///< The values that the model takes.
  std::vector<Call> calls{};   ///< In the order in which they run.
  std::vector<int> outputs{};  ///< The values that the model returns.
  int values = 0;              ///< How many values there are.
  /// The name of each unit that was called, composites too, with the range of `calls` from its
  /// first call to its last.
  std::vector<std::pair<std::string, Range>> spans{};
  /// For the name of each unit inside an atomic one, the atomic unit's name.
  std::map<std::string, std::string, std::less<>> hidden{};
};

namespace detail {

inline std::string unit_names(const Trace& trace) {
  std::vector<std::string_view> names;
  for (const auto& [name, span] : trace.spans) names.push_back(name);
  return printable(join(names));
}

inline void hide_children(Trace& trace, const Unit& unit, const std::string& atomic) {
  for (const Unit& child : unit.children()) {
    trace.hidden.emplace(child.name(), atomic);
    hide_children(trace, child, atomic);
  }
}

inline std::vector<int> value_ids(const Values& values, std::string_view unit) {
  std::vector<int> ids;
  for (const Value& value : values) {
    require(value.tracer() != nullptr || !value, "unit ", unit,
            " met a tensor that is no input of the model; make it one, or keep it inside a leaf");
    ids.push_back(value.id());
  }
  return ids;
}

}  // namespace detail

/// Records the calls of `model` in a dry run. Of the `example` microbatch, it only checks which
/// inputs are present. It builds nothing, computes nothing and does not communicate. It follows the
/// calls inside composite units, except those whose names are among `atomic`.
inline Trace trace(const Unit& model, const Tensors& example,
                   const std::vector<std::string>& atomic = {}) {
  Trace result;
  std::map<std::string, std::size_t> places;
  const detail::Tracer tracer = [&](const Unit& unit, const Values& inputs) {
    const auto [place, is_new] = places.try_emplace(unit.name(), result.spans.size());
    if (is_new) result.spans.emplace_back(unit.name(), Range{std::ssize(result.calls), 0});
    Values outputs;
    if (unit.is_leaf() || std::ranges::count(atomic, unit.name()) > 0) {
      for (int i = 0; i < unit.options().outputs; ++i)
        outputs.emplace_back(tracer, result.values++);
      result.calls.push_back(
          {unit, detail::value_ids(inputs, unit.name()), detail::value_ids(outputs, unit.name())});
      detail::hide_children(result, unit, unit.name());
    } else {
      outputs = unit.run(inputs);
    }
    result.spans[place->second].second.stop = std::ssize(result.calls);
    return outputs;
  };

  detail::require(!example.empty(), "a model needs an input to be traced");
  Values inputs;
  for (const Tensor& x : example) inputs.emplace_back(tracer, x ? result.values++ : -1);
  result.inputs = detail::value_ids(inputs, model.name());
  result.outputs = detail::value_ids(model.call(inputs), model.name());
  for (const std::string& name : atomic) {
    if (places.contains(name) || result.hidden.contains(name)) continue;
    detail::fail("there is no unit ", printable(name), " to keep atomic; the units are ",
                 detail::unit_names(result));
  }
  return result;
}

}  // namespace tpkit
