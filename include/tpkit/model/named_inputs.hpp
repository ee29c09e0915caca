#pragma once

#include <string>
#include <vector>

#include "tpkit/core/tensor.hpp"

namespace tpkit {

/// What files call one member of a model's struct of inputs.
template <class Inputs>
struct InputName {
  const char* name;
  Tensor Inputs::* member;
  bool optional = false;
};

/// A struct of inputs returns these from its static `names()`.
template <class Inputs>
using InputNames = std::vector<InputName<Inputs>>;

/// Picks a model's inputs out of `tensors`. Throws if one that it needs is missing.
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
