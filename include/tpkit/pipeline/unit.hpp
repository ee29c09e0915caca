#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/ops/parameter.hpp"

// A model that is to be traced and split is written as calls of named units on values.

namespace tpkit {

class Unit;
class Value;
/// The inputs or the outputs of a `Unit`.
using Values = std::vector<Value>;

namespace detail {

/// The callback that records a unit's call in a dry run.
using Tracer = std::function<Values(const Unit& unit, const Values& inputs)>;

/// Wraps `function` to map a list to a list. The list's elements become its arguments, unless it
/// takes the list itself.
template <class Item, class Result, class... Arguments>
auto on_lists(std::function<Result(Arguments...)> function) {
  using List = std::vector<Item>;
  return [function = std::move(function)](const List& all) {
    if constexpr (sizeof...(Arguments) == 1 &&
                  (std::same_as<std::decay_t<Arguments>, List> && ...)) {
      return List{function(all)};
    } else {
      require(all.size() == sizeof...(Arguments), "a unit that takes ", sizeof...(Arguments),
              " values was called with ", all.size());
      return [&]<std::size_t... index>(std::index_sequence<index...>) {
        return List{function(all[index]...)};
      }(std::index_sequence_for<Arguments...>{});
    }
  };
}

}  // namespace detail

/// What units take and return: a tensor or, in a dry run, a placeholder. It may be absent.
class Value {
 public:
  Value() = default;
  /// A value that holds `tensor`. An absent tensor gives an absent value.
  Value(Tensor tensor) : tensor_(std::move(tensor)) {}

  /// A dry run's placeholder with the number `id`, which is negative for an absent value. For
  /// tpkit's own `trace`.
  Value(const detail::Tracer& tracer, int id) : tracer_(&tracer), id_(id) {}

  /// Whether the value is present. A composite unit may test this in a dry run too.
  explicit operator bool() const { return tensor_ || id_ >= 0; }

  /// The tensor that the value holds. Throws an InvalidArgument in a dry run, which has none.
  const Tensor& tensor() const {
    detail::require(tracer_ == nullptr,
                    "a composite unit looked at a tensor while it was traced; name it as atomic");
    return tensor_;
  }

  /// The dry run that the value belongs to, or null. For tpkit's own `trace`.
  const detail::Tracer* tracer() const { return tracer_; }
  /// A placeholder's number in the `Trace`. -1 if the value is absent, or is no placeholder.
  int id() const { return id_; }

 private:
  Tensor tensor_;
  const detail::Tracer* tracer_ = nullptr;
  int id_ = -1;
};

/// A leaf `Unit` once it is built: its computation and its parameters.
struct Module {
  /// A module that computes `function` with the parameters `used`. `function` takes tensors, one by
  /// one or as `Tensors`, and returns a `Tensor` or `Tensors`.
  template <class Function>
    requires requires(Function function) { std::function(function); }
  Module(Function function, Parameters used = {})
      : forward(detail::on_lists<Tensor>(std::function(std::move(function)))),
        parameters(std::move(used)) {}

  /// A module that holds a copy of a `layer` with one input, such as a `Norm` or a
  /// `ReplicatedLinear`.
  template <class Layer>
    requires requires(const Layer layer, Tensor x) {
      layer.forward(x);
      layer.parameters();
    }
  Module(const Layer& layer)
      : Module([layer](const Tensor& x) { return layer.forward(x); }, layer.parameters()) {}

  std::function<Tensors(const Tensors&)> forward;  ///< From the unit's inputs to its outputs.
  Parameters parameters;  ///< Those that `forward` uses, for a `Trainer` to update.
};

/// What a dry run cannot learn about a `Unit` without running it.
struct UnitOptions {
  double cost = 1;  ///< A leaf's work, in any measure. `split_by_cost` balances it.
  int outputs = 1;  ///< How many values a leaf returns, or a composite that is named as atomic.
};

/// A named part of a model. Calling it runs it or, on a dry run's values, records the call. A cheap
/// handle, for one rank.
class Unit {
 public:
  /// A unit that computes. `build` returns its `Module`. It is called once, and only on the ranks
  /// that run the unit or ask for its parameters.
  static Unit leaf(std::string name, std::function<Module()> build,
                   const UnitOptions& options = {}) {
    return Unit({std::move(name), options, std::move(build), {}, {}, {}});
  }

  /// A leaf with no parameters. `function` takes tensors, one by one or as `Tensors`, and returns a
  /// `Tensor` or `Tensors`.
  template <class Function>
  static Unit function(std::string name, Function function, const UnitOptions& options = {}) {
    return leaf(
        std::move(name), [function = std::move(function)] { return Module(function); }, options);
  }

  /// A unit that only calls its `children`. `forward` takes values, one by one or as `Values`, and
  /// returns a `Value` or `Values`. It may test whether they are absent. To look at their tensors,
  /// the unit must be named as atomic in `trace`.
  template <class Forward>
  static Unit composite(std::string name, std::vector<Unit> children, Forward forward,
                        const UnitOptions& options = {}) {
    return Unit({std::move(name),
                 options,
                 {},
                 {},
                 std::move(children),
                 detail::on_lists<Value>(std::function(std::move(forward)))});
  }

  /// What a `Cut` or an error calls the unit.
  const std::string& name() const { return state_->name; }
  /// The cost and the count of outputs that the unit was made with.
  const UnitOptions& options() const { return state_->options; }
  /// The units that a composite may call. A leaf has none.
  const std::vector<Unit>& children() const { return state_->children; }
  /// Whether the unit computes by itself. Otherwise it is a composite.
  bool is_leaf() const { return !state_->forward; }

  /// A leaf's cost from its options, or the sum of the costs of a composite's children.
  double cost() const {
    double total = is_leaf() ? options().cost : 0;
    for (const Unit& child : children()) total += child.cost();
    return total;
  }

  /// The parameters of the unit and its children. Builds any of them that is not yet built.
  Parameters parameters() const {
    return is_leaf() ? built().parameters : parameters_of(children());
  }

  /// Runs the unit on `inputs` or, if they belong to a dry run, records the call. Returns all its
  /// outputs.
  Values call(const Values& inputs) const {
    const auto traced = std::ranges::find_if(inputs, &Value::tracer);
    return traced != inputs.end() ? (*traced->tracer())(*this, inputs) : run(inputs);
  }

  /// `call` for a unit with one output. Throws an InvalidArgument if it has another number.
  template <std::convertible_to<Value>... Inputs>
  Value operator()(const Inputs&... inputs) const {
    const Values outputs = call({Value(inputs)...});
    detail::require(outputs.size() == 1, "unit ", name(), " returned ", outputs.size(),
                    " values; use call for that");
    return outputs[0];
  }

  /// Runs the unit's forward, and does not record the call even in a dry run. A model uses `call`.
  Values run(const Values& inputs) const {
    if (!is_leaf()) return state_->forward(inputs);
    Tensors tensors;
    for (const Value& input : inputs) tensors.push_back(input.tensor());
    tensors = built().forward(tensors);
    return {tensors.begin(), tensors.end()};
  }

 private:
  struct State {
    std::string name;
    UnitOptions options;
    std::function<Module()> build;
    std::optional<Module> module;
    std::vector<Unit> children;
    std::function<Values(const Values&)> forward;
  };

  explicit Unit(State state) : state_(std::make_shared<State>(std::move(state))) {}

  const Module& built() const {
    std::optional<Module>& module = state_->module;
    return module ? *module : module.emplace(state_->build());
  }

  std::shared_ptr<State> state_;
};

}  // namespace tpkit
