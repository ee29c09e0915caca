#pragma once

#include <string>
#include <vector>

#include "tpkit/core/tensor.hpp"

namespace tpkit {

/// What files call one member of a model's struct of inputs.
template <class Inputs>
struct InputName {
  const char* name;         ///< The tensor's name in a file or a `TensorMap`.
  Tensor Inputs::* member;  ///< The member that takes the tensor.
  bool optional = false;    ///< Whether the tensor may be left out.
};

/// What the static `names()` of a struct of inputs returns: an entry for each tensor.
template <class Inputs>
using InputNames = std::vector<InputName<Inputs>>;

/// Picks a model's inputs out of `tensors` by `Inputs::names()`, and ignores the rest. Throws an
/// InvalidArgument if one that is not optional is missing.
template <class Inputs>
Inputs inputs_from(const TensorMap& tensors) {
  Inputs inputs;
  for (const auto& [name, member, optional] : Inputs::names()) {
    const auto found = tensors.find(name);
    detail::require(optional || found != tensors.end(), "the input ", name, " is missing");
    if (found != tensors.end()) inputs.*member = found->second;
  }
  return inputs;
}

}  // namespace tpkit
