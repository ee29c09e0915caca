#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tpkit/io/read_linear.hpp"
#include "tpkit/ops/linear.hpp"

#include "support/support.hpp"

// Quantised layers as other tools write them, and what they stand for, by plain loops in float64.

namespace tests::published {

struct Layer {
  Tensor codes;
  Tensor scales;
  Tensor values;  ///< The weight that the layer multiplies by, with any rotation undone.
};

/// Element (row, column) of ConvRot's matrix for groups of `size`.
inline double rotation_entry(Index row, Index column, Index size) {
  double entry = 1;
  for (; size > 1; size /= 4, row /= 4, column /= 4)
    entry *= row % 4 + column % 4 == 3 ? -0.5 : 0.5;
  return entry;
}

/// Random codes of `dtype`, with a scale for each `block` that keeps activations near unit size.
inline Layer layer(const Shape& shape, DType dtype, const Shape& block, Index rotation = 1) {
  Random random(detail::to_size(shape.count()));
  const Index width = shape[1];
  const Shape grid{detail::ceil_div(shape[0], block[0]), detail::ceil_div(width, block[1])};
  const Tensor codes = host_clone(random.integers(shape, {-127, 128}), dtype);
  const Tensor scales =
      tabulate(grid, [&](Index) { return (0.5 + random.uniform()) / (73 * std::sqrt(width)); });
  const std::vector<double> code = to_values<double>(codes);
  const std::vector<double> scale = to_values<double>(scales);
  const auto value = [&](Index i) {
    const Index row = i / width;
    const Index first = i % width / rotation * rotation;
    double sum = 0;
    for (Index k = first; k < first + rotation; ++k) {
      sum += detail::at(code, row * width + k) *
             detail::at(scale, row / block[0] * grid[1] + k / block[1]) *
             rotation_entry(k - first, i % width - first, rotation);
    }
    return sum;
  };
  return {codes, scales, tabulate(shape, value)};
}

inline Tensor marker(const std::string& text) {
  return from_values(std::vector<std::uint8_t>(text.begin(), text.end()));
}

inline Config config_with(const std::string& settings) {
  return Config::parse(R"({"quantization_config": )" + settings + '}', "config.json");
}

/// A config of compressed-tensors with one group.
inline std::string one_group(const std::string& weights, const std::string& inputs = "null",
                             const std::string& more = "") {
  return R"({"quant_method": "compressed-tensors", )" + more +
         R"("config_groups": {"group_0": {"targets": ["Linear"], "weights": )" + weights +
         R"(, "input_activations": )" + inputs + "}}}";
}

/// The one matrix that a linear without bias amounts to.
inline Tensor applied_weight(Linear layer) {
  const cpu::Device device;
  const Index width = layer.in_features();
  layer.input.rounding = InputRounding::none;
  const Tensor identity = tabulate({width, width}, [&](Index i) { return i % (width + 1) == 0; });
  return linear(device, identity, upload(device, layer, DType::f32)).transpose(0, 1);
}

}  // namespace tests::published
