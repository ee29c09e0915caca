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
using Values = std::vector<Value>;

namespace detail {

/// What a unit's call goes to in a dry run.
using Tracer = std::function<Values(const Unit& unit, const Values& inputs)>;

/// Calls `function` with the elements of `all` as its arguments, or with `all` if that is what it
/// takes, and gives its result as a list.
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

/// What units take and return: a tensor or, in a dry run, a stand-in for one. It may be absent.
class Value {
 public:
  Value() = default;
  Value(Tensor tensor) : tensor_(std::move(tensor)) {}

  /// A stand-in; `id` is negative for an absent one.
  Value(const detail::Tracer& tracer, int id) : tracer_(&tracer), id_(id) {}

  explicit operator bool() const { return tensor_ || id_ >= 0; }

  const Tensor& tensor() const {
    detail::require(tracer_ == nullptr,
                    "a composite unit looked at a tensor while it was traced; name it as atomic");
    return tensor_;
  }

  /// For tracing.
  const detail::Tracer* tracer() const { return tracer_; }
  int id() const { return id_; }

 private:
  Tensor tensor_;
  const detail::Tracer* tracer_ = nullptr;
  int id_ = -1;
};

/// What a leaf unit is once it is built.
struct Module {
  /// `function` takes tensors, one by one or as `Tensors`, and returns a `Tensor` or `Tensors`.
  template <class Function>
    requires requires(Function function) { std::function(function); }
  Module(Function function, Parameters used = {})
      : forward(detail::on_lists<Tensor>(std::function(std::move(function)))),
        parameters(std::move(used)) {}

  /// From a layer such as `Norm` or `ReplicatedLinear`.
  template <class Layer>
    requires requires(const Layer layer, Tensor x) {
      layer.forward(x);
      layer.parameters();
    }
  Module(const Layer& layer)
      : Module([layer](const Tensor& x) { return layer.forward(x); }, layer.parameters()) {}

  std::function<Tensors(const Tensors&)> forward;
  Parameters parameters;
};

struct UnitOptions {
  double cost = 1;  ///< Of a leaf, in any measure: what an automatic split balances.
  int outputs = 1;  ///< Of a leaf, or of a composite that is named as atomic.
};

/// A named part of a model. Calling it runs it or, on a dry run's values, records the call. A cheap
/// handle, for one rank.
class Unit {
 public:
  /// A unit that computes. `build` returns its `Module`, and runs only on ranks that come to run
  /// it.
  static Unit leaf(std::string name, std::function<Module()> build,
                   const UnitOptions& options = {}) {
    return Unit({std::move(name), options, std::move(build), {}, {}, {}});
  }

  /// A leaf with nothing to build; `function` is as for a `Module`.
  template <class Function>
  static Unit function(std::string name, Function function, const UnitOptions& options = {}) {
    return leaf(
        std::move(name), [function = std::move(function)] { return Module(function); }, options);
  }

  /// A unit that only calls its `children`. `forward` takes values, one by one or as `Values`, and
  /// returns a `Value` or `Values`. It may test whether they are absent; to look inside them it
  /// must be named as atomic.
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

  const std::string& name() const { return state_->name; }
  const UnitOptions& options() const { return state_->options; }
  const std::vector<Unit>& children() const { return state_->children; }
  bool is_leaf() const { return !state_->forward; }

  /// A leaf's own; a composite's is that of its children.
  double cost() const {
    double total = is_leaf() ? options().cost : 0;
    for (const Unit& child : children()) total += child.cost();
    return total;
  }

  /// Builds it, with its children, unless that has been done.
  Parameters parameters() const {
    return is_leaf() ? built().parameters : parameters_of(children());
  }

  Values call(const Values& inputs) const {
    const auto traced = std::ranges::find_if(inputs, &Value::tracer);
    return traced != inputs.end() ? (*traced->tracer())(*this, inputs) : run(inputs);
  }

  /// For a unit with one output.
  template <std::convertible_to<Value>... Inputs>
  Value operator()(const Inputs&... inputs) const {
    const Values outputs = call({Value(inputs)...});
    detail::require(outputs.size() == 1, "unit ", name(), " returned ", outputs.size(),
                    " values; use call for that");
    return outputs[0];
  }

  /// Its own forward, whatever the values are.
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
