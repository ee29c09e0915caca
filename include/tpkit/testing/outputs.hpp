#pragma once

#include <algorithm>
#include <ostream>
#include <span>

#include "tpkit/testing/parity.hpp"

// Checks of a model's outputs, which are whole contiguous tensors on the host.

namespace tpkit {

/// Throws a NotFiniteError that names an f32 output with an infinity or a NaN. `activations` is the
/// model's type, for the advice.
inline void require_finite(const TensorMap& outputs, DType activations) {
  for (const auto& [name, tensor] : outputs) {
    detail::require<NotFiniteError>(
        tensor.dtype() != DType::f32 || detail::is_finite(tensor), "the output ", name,
        " is not all finite", activations == DType::f16 ? "; f16 overflows easily, try bf16" : "");
  }
}

/// The check of `tpkit run --check`: throws a ParityError unless the `outputs` of a mesh are the
/// `expected` ones of a single rank, and writes a line about each to `log`.
///
/// On an exact mesh the bits must be the same. Otherwise f32 `activations` may differ by 1e-4 of an
/// output's largest value, and generated ids not at all. Narrower ones, or FP8 on the wire, may
/// differ by 5e-2, and their ids are only counted, since a near tie may fall either way.
inline void require_one_rank_answer(const TensorMap& outputs, const TensorMap& expected,
                                    DType activations, const MeshOptions& mesh, std::ostream& log) {
  const auto bytes = [](const Tensor& x) {
    return std::span(x.address(), detail::to_size(x.bytes()));
  };
  const bool precise = activations == DType::f32 && !mesh.fp8_wire;
  const double allowed = precise ? 1e-4 : 5e-2;
  for (const auto& [name, got] : outputs) {
    detail::require<ParityError>(expected.contains(name), "one rank gave no ", name);
    if (mesh.exact) {
      detail::require<ParityError>(std::ranges::equal(bytes(got), bytes(expected.at(name))), name,
                                   " does not have the same bits as one rank's");
    } else if (!is_integer(got.dtype())) {
      const Comparison result = compare(got, expected.at(name), {.of_largest = allowed});
      log << detail::concat("check ", name, ": ", result, '\n');
      detail::require<ParityError>(
          static_cast<bool>(result), name, " differs from one rank's by more than ", allowed,
          " of its largest value; on a GPU, layers that quantise their input magnify rounding, so "
          "use --exact or --activations full");
    }
  }
  for (const auto& [name, got] : outputs) {
    if (mesh.exact || !is_integer(got.dtype())) continue;
    // Rows that differ may also end at different lengths.
    const Tensor& want = expected.at(name);
    const Range both{0, std::min(got.size(1), want.size(1))};
    const Index differing = compare(got.slice(1, both), want.slice(1, both)).outliers;
    log << detail::concat("check ", name, ": ", differing, " of ", got.count(), " ids differ\n");
    detail::require<ParityError>(differing == 0 || !precise, name, " differs from one rank's");
  }
  log << "check passed: the same " << (mesh.exact ? "bits" : "answer") << " as one rank\n";
}

}  // namespace tpkit
