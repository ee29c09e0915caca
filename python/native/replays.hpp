#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include <nanobind/nanobind.h>

namespace tpkit::python {

namespace nb = nanobind;

/// Remembers what the Python rules made of operations on sharded tensors, and repeats that without
/// them. A decoding step has hundreds of small operations, on which the rules would take longer
/// than the arithmetic.
///
/// `decide(function, args, kwargs)` returns the operation's result, or else an `OnShares` of
/// dispatch.py: one call on the shares. That is remembered if it takes only constants and the
/// operation's own operands. It is then good for all operands of the same shapes, types and cuts.
class Replays {
 public:
  /// `library` has the classes and functions that `Names` lists.
  Replays(nb::object decide, nb::handle library) : decide_(std::move(decide)), names_(library) {}

  nb::object operator()(nb::handle function, nb::handle args, nb::handle kwargs) {
    Operands operands;
    operands.add_identity(function);
    const bool is_ordinary =
        names_.is_outside_function() && describe(args, operands) && describe(kwargs, operands);
    const auto found = is_ordinary ? recipes_.find(operands.key) : recipes_.end();
    const bool is_new = is_ordinary && found == recipes_.end();
    if (const auto recipe = found == recipes_.end() ? nullptr : found->second)
      return replay(*recipe, operands);

    nb::object decision = decide_(function, args, kwargs);
    if (!decision.type().is(names_.on_shares)) return decision;
    nb::object result = decision.attr("run")();
    if (is_new) remember(decision, result, std::move(operands));
    return result;
  }

 private:
  struct Names {
    explicit Names(nb::handle library)
        : sharded(library.attr("sharded")),
          tensor(library.attr("tensor")),
          on_shares(library.attr("on_shares")),
          new_shell(library.attr("new_shell")),
          grad_mode(library.attr("is_grad_enabled")),
          in_function(library.attr("is_in_function")) {}

    bool is_outside_function() const { return in_function().is(Py_False); }

    nb::object sharded, tensor, on_shares, new_shell, grad_mode, in_function;
    nb::object local = interned("local"), axis = interned("axis"), cut = interned("cut");
    nb::object shape = interned("shape"), dtype = interned("dtype");
    nb::object requires_grad = interned("requires_grad"), suspect = interned("made_in_function");

    static nb::object interned(const char* name) {
      return nb::steal(PyUnicode_InternFromString(name));
    }
  };

  /// What a call's rule may look at, as `key`, and the values that it can only pass on.
  struct Operands {
    Operands() {
      key.reserve(512);
      identities.reserve(8);
      values.reserve(8);
      owners.reserve(8);
    }

    void add(std::int64_t number) { key.append(reinterpret_cast<const char*>(&number), 8); }
    void add_identity(nb::handle object) {
      add(reinterpret_cast<std::intptr_t>(object.ptr()));
      identities.push_back(nb::borrow(object));
    }

    std::string key;
    std::vector<nb::object> identities;  ///< Kept alive, so that their addresses stay their own.
    std::vector<nb::object> values;      ///< Shares, plain tensors, floats and the like.
    std::vector<nb::handle> owners;      ///< For each value, the argument that it came from.
  };

  /// How to make an argument: it is a constant, an operand, or a container of such arguments.
  struct Argument {
    nb::object constant;  ///< For a list or a tuple, its type; for a dict, its keys.
    std::optional<std::size_t> operand{};
    std::optional<std::vector<Argument>> items{};
  };

  struct Recipe {
    nb::object function, axis, cut, shape;
    Argument args, kwargs;
    std::vector<nb::object> identities;
  };

  static bool is_a(nb::handle object, nb::handle type) {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  }
  static bool is_container(nb::handle x) {
    return PyTuple_Check(x.ptr()) || PyList_CheckExact(x.ptr()) || PyDict_CheckExact(x.ptr());
  }
  static bool is_constant(nb::handle x) {
    return x.is_none() || x.is(Py_Ellipsis) || PyLong_Check(x.ptr()) || PySlice_Check(x.ptr());
  }

  /// Adds `x` to `operands`. Returns false if the call must not be replayed.
  bool describe(nb::handle x, Operands& operands) const {
    operands.add(reinterpret_cast<std::intptr_t>(x.type().ptr()));
    const auto all = [&](std::initializer_list<nb::handle> items) {
      return std::ranges::all_of(items, [&](nb::handle item) { return describe(item, operands); });
    };
    if (x.is_none() || x.is(Py_Ellipsis)) return true;
    if (PyLong_Check(x.ptr())) {
      int overflows = 0;
      operands.add(PyLong_AsLongLongAndOverflow(x.ptr(), &overflows));
      return overflows == 0;
    }
    if (PySlice_Check(x.ptr())) {
      const auto* slice = reinterpret_cast<PySliceObject*>(x.ptr());
      const std::size_t before = operands.values.size();
      return all({slice->start, slice->stop, slice->step}) && operands.values.size() == before;
    }
    if (PyDict_CheckExact(x.ptr())) {
      operands.add(PyDict_GET_SIZE(x.ptr()));
      for (const auto [name, item] : nb::borrow<nb::dict>(x)) {
        operands.add_identity(name);
        if (!describe(item, operands)) return false;
      }
      return true;
    }
    if (is_container(x)) {
      const auto count = static_cast<std::size_t>(PySequence_Fast_GET_SIZE(x.ptr()));
      operands.add(static_cast<std::int64_t>(count));
      return std::ranges::all_of(std::span(PySequence_Fast_ITEMS(x.ptr()), count),
                                 [&](PyObject* item) { return describe(item, operands); });
    }
    return describe_value(x, operands);
  }

  bool describe_value(nb::handle x, Operands& operands) const {
    const bool is_sharded = is_a(x, names_.sharded);
    operands.values.push_back(is_sharded ? nb::getattr(x, names_.local) : nb::borrow(x));
    operands.owners.push_back(x);
    if (is_sharded) {
      operands.add_identity(nb::getattr(x, names_.axis));
      operands.add_identity(nb::getattr(x, names_.cut));
      if (nb::getattr(x, names_.suspect).is(Py_True)) return false;
    } else if (!is_a(x, names_.tensor)) {
      operands.add(PyFloat_Check(x.ptr()) && PyFloat_AS_DOUBLE(x.ptr()) == 0 ? 1 : 0);
      return PyIndex_Check(x.ptr()) == 0;  // A rule would read NumPy's integers.
    }
    const nb::handle value = operands.values.back();
    const bool needs_gradient =
        nb::getattr(value, names_.requires_grad).is(Py_True) && names_.grad_mode().is(Py_True);
    operands.add(needs_gradient ? 1 : 0);
    operands.add(reinterpret_cast<std::intptr_t>(nb::getattr(value, names_.dtype).ptr()));
    const nb::object shape = nb::getattr(x, names_.shape);
    operands.add(PyTuple_GET_SIZE(shape.ptr()));
    bool is_scalar = true;  // A rule may read a tensor of one element as a size.
    for (const nb::handle size : nb::borrow<nb::tuple>(shape)) {
      if (!PyLong_CheckExact(size.ptr())) return false;
      const std::int64_t length = PyLong_AsLongLong(size.ptr());
      operands.add(length);
      is_scalar = is_scalar && length == 1;
    }
    return !is_scalar;
  }

  /// How to make `x` from operands like these. Nothing if it holds a value that a rule computed.
  static std::optional<Argument> explain(nb::handle x, const Operands& operands) {
    if (is_constant(x)) return Argument{nb::borrow(x)};
    if (!is_container(x)) {
      const auto is_it = [&](const nb::object& value) { return value.is(x); };
      if (std::ranges::count_if(operands.values, is_it) != 1) return {};
      const auto place = std::ranges::find_if(operands.values, is_it) - operands.values.begin();
      return Argument{{}, static_cast<std::size_t>(place)};
    }
    const bool is_dict = PyDict_CheckExact(x.ptr());
    Argument container{is_dict ? nb::tuple(x) : nb::borrow(x.type()), {}, std::vector<Argument>{}};
    for (const nb::handle item : is_dict ? nb::object(x.attr("values")()) : nb::borrow(x)) {
      std::optional<Argument> argument = explain(item, operands);
      if (!argument) return {};
      container.items->push_back(std::move(*argument));
    }
    return container;
  }

  static nb::object make(const Argument& argument, const Operands& operands) {
    if (argument.operand) return operands.values[*argument.operand];
    if (!argument.items) return argument.constant;
    const Py_ssize_t count = std::ssize(*argument.items);
    const bool is_list = argument.constant.is(reinterpret_cast<PyObject*>(&PyList_Type));
    nb::object items = nb::steal(is_list ? PyList_New(count) : PyTuple_New(count));
    if (!items.is_valid()) throw nb::python_error();
    PyObject** place = PySequence_Fast_ITEMS(items.ptr());
    for (const Argument& item : *argument.items) *place++ = make(item, operands).release().ptr();
    if (argument.constant.is_type()) return items;
    nb::dict named;
    for (Py_ssize_t at = 0; at < count; ++at) named[argument.constant[at]] = items[at];
    return named;
  }

  void remember(nb::handle decision, nb::handle result, Operands operands) {
    constexpr std::size_t most_recipes = 4096;  // A growing cache brings new shapes at every step.
    if (recipes_.size() >= most_recipes) recipes_.clear();
    std::optional<Argument> args = explain(decision.attr("args"), operands);
    std::optional<Argument> kwargs = explain(decision.attr("kwargs"), operands);
    if (!args || !kwargs) return;
    recipes_[operands.key] = std::make_shared<const Recipe>(
        Recipe{decision.attr("function"), result.attr(names_.axis), result.attr(names_.cut),
               result.attr(names_.shape), std::move(*args), std::move(*kwargs),
               std::move(operands.identities)});
  }

  nb::object replay(const Recipe& recipe, const Operands& operands) const {
    const nb::object args = make(recipe.args, operands);
    const bool has_kwargs = recipe.kwargs.items && !recipe.kwargs.items->empty();
    const nb::object kwargs = has_kwargs ? make(recipe.kwargs, operands) : nb::object();
    const nb::object local =
        nb::steal(PyObject_Call(recipe.function.ptr(), args.ptr(), kwargs.ptr()));
    if (!local.is_valid()) throw nb::python_error();
    if (local.is(operands.values.front())) return nb::borrow(operands.owners.front());
    nb::object result = names_.new_shell();
    nb::setattr(result, names_.local, local);
    nb::setattr(result, names_.axis, recipe.axis);
    nb::setattr(result, names_.cut, recipe.cut);
    nb::setattr(result, names_.shape, recipe.shape);
    return result;
  }

  nb::object decide_;
  Names names_;
  std::unordered_map<std::string, std::shared_ptr<const Recipe>> recipes_;
};

}  // namespace tpkit::python
