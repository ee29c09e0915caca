#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <vector>

#include "tpkit/core/host.hpp"

namespace tpkit {

/// Maps a tensor's name in a file to one member of a model's struct of inputs.
template <class Inputs>
struct InputName {
  const char* name;         ///< The tensor's name in a file or a `TensorMap`.
  Tensor Inputs::* member;  ///< The member that takes the tensor.
  bool optional = false;    ///< Whether the tensor may be left out.
};

/// What the static `names()` of a struct of inputs returns: an entry for each tensor.
template <class Inputs>
using InputNames = std::vector<InputName<Inputs>>;

namespace detail {

/// Whether an input is safe to ignore: an extra that tokenizers and data sets commonly add.
inline bool is_harmless_input(const std::string& name, const Tensor& tensor) {
  if (name == "token_type_ids")
    return std::ranges::none_of(to_values<Index>(tensor), std::identity{});
  constexpr std::array names{"labels", "special_tokens_mask", "offset_mapping", "length",
                             "overflow_to_sample_mapping"};
  return std::ranges::count(names, name) > 0;
}

}  // namespace detail

/// Picks a model's inputs out of `tensors` by `Inputs::names()`. Throws an InvalidArgument if a
/// required input is missing, or if a tensor has an unknown name: a misspelt mask would otherwise
/// be silently dropped. `labels`, and the extras that tokenizers add, are ignored.
template <class Inputs>
Inputs inputs_from(TensorMap tensors) {
  Inputs inputs;
  std::vector<std::string> known;
  for (const auto& [name, member, optional] : Inputs::names()) {
    const auto found = tensors.extract(known.emplace_back(name));
    detail::require(optional || !found.empty(), "the input ", name, " is missing");
    if (found) inputs.*member = found.mapped();
  }
  if (std::ranges::count(known, "input_ids") > 0) known.emplace_back("labels");
  for (const auto& [name, tensor] : tensors) {
    detail::require(detail::is_harmless_input(name, tensor), "the input ", printable(name),
                    " is unknown; rename or remove it, since the model takes ",
                    detail::join(known));
  }
  return inputs;
}

}  // namespace tpkit
