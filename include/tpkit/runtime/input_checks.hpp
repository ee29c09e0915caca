#pragma once

#include <string_view>
#include <vector>

#include "tpkit/core/host.hpp"

// Checks of a model's inputs, which are host tensors. Each throws an InvalidArgument that gives the
// input's `name` and the offending numbers.

namespace tpkit {

/// Throws an InvalidArgument whose message is the `parts`, streamed one after the other.
template <class... Parts>
[[noreturn]] void refuse_input(const Parts&... parts) {
  detail::fail(parts...);
}

/// The values of a host `input`. Throws an InvalidArgument that mentions `name`, unless the input
/// holds integers of that `shape`, each within `valid`.
inline std::vector<Index> checked_indices(const Tensor& input, const Shape& shape, Range valid,
                                          std::string_view name) {
  detail::require_shape(input, shape, name);
  detail::require(is_integer(input.dtype()), name, " must hold integers, got ", input.dtype());
  std::vector<Index> values = to_values<Index>(input);
  for (Index i = 0; i < std::ssize(values); ++i) {
    detail::require(valid.contains(detail::at(values, i)), name, " holds ", detail::at(values, i),
                    " at element ", i, ", outside ", valid);
  }
  return values;
}

/// The shape of `input`. Throws an InvalidArgument that mentions `name`, unless the input holds
/// floats and matches `pattern`, in which -1 is any size. `meaning` names the dimensions for the
/// error message, as in "[batch, tokens, width]".
inline Shape checked_floats(const Tensor& input, Shape pattern, std::string_view name,
                            std::string_view meaning) {
  detail::require_dims(input, pattern.dims(), name, meaning);
  for (int dim = 0; dim < pattern.dims(); ++dim) {
    if (pattern[dim] < 0) pattern[dim] = input.size(dim);
  }
  detail::require_shape(input, pattern, name);
  detail::require(!is_integer(input.dtype()), name, " must hold floats, got ", input.dtype());
  return pattern;
}

}  // namespace tpkit
