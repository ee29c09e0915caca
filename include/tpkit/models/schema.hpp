#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/core/random.hpp"
#include "tpkit/io/read_linear.hpp"
#include "tpkit/ops/norm.hpp"

namespace tpkit {

/// The name and shape of each tensor of a model, as an unquantised checkpoint holds them.
using Schema = std::map<std::string, Shape, std::less<>>;

/// f32 weights that keep activations near unit size, the same for one seed on every rank.
inline TensorMap random_weights(const Schema& schema, std::uint64_t seed) {
  Random random(seed);
  TensorMap tensors;
  for (const auto& [name, shape] : schema) {
    tensors[name] = shape.dims() == 2
                        ? random.normal(shape, 1 / std::sqrt(shape[1]))
                        : random.normal(shape, 0.1, name.ends_with(".weight") ? 1 : 0);
  }
  return tensors;
}

/// The checkpoint's tensors that a model with this schema leaves unread: a sign of the wrong
/// config, or of a variant that computes something else.
inline std::vector<std::string> unused_tensors(const Checkpoint& checkpoint, const Schema& schema) {
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto weight = schema.find(name.substr(0, name.rfind('.')) + ".weight");
    const bool of_linear = weight != schema.end() && weight->second.dims() == 2;
    const bool redundant =
        name.ends_with("inv_freq") || name == "lm_head.weight";  // If it is tied.
    if (!schema.contains(name) && !of_linear && !redundant) unused.push_back(name);
  }
  return unused;
}

namespace detail {

/// Reads a checkpoint's tensors, holding each to its shape in a schema.
class WeightReader {
 public:
  WeightReader(const Checkpoint& checkpoint, Schema schema)
      : checkpoint_(checkpoint), schema_(std::move(schema)) {}

  Tensor tensor(const std::string& name) const {
    return checkpoint_.floats(name, schema_.at(name));
  }
  Tensor weight(const std::string& layer) const { return tensor(layer + ".weight"); }

  NormWeights norm(const std::string& layer, float epsilon) const {
    return {.weight = weight(layer), .epsilon = epsilon, .name = layer};
  }

  Linear linear(const std::string& layer) const {
    Linear linear = read_linear(checkpoint_, layer, schema_.at(layer + ".weight"));
    if (schema_.contains(layer + ".bias")) {
      linear.bias = tensor(layer + ".bias");
    } else if (linear.bias) {
      checkpoint_.fail("tensor ", layer,
                       ".bias is there, but the model's config gives that layer no bias");
    }
    return linear;
  }

 private:
  const Checkpoint& checkpoint_;
  Schema schema_;
};

/// Whether the checkpoint has that linear, in any format.
inline bool has_linear(const Checkpoint& checkpoint, const std::string& layer) {
  return checkpoint.contains(layer + ".weight") || checkpoint.contains(layer + ".weight_packed");
}

inline bool has_prefix(const Checkpoint& checkpoint, std::string_view prefix) {
  const auto next = checkpoint.tensors().lower_bound(prefix);
  return next != checkpoint.tensors().end() && next->first.starts_with(prefix);
}

/// Refuses a layer count that the file cannot back, before anything of that size is built.
inline void require_layers(const Checkpoint& checkpoint, std::string_view key, Index layers) {
  if (layers > std::ssize(checkpoint.tensors())) {
    checkpoint.config().refuse(
        key, concat("the checkpoint has only ", checkpoint.tensors().size(), " tensors"));
  }
}

/// The values of an input that holds indices, after checking each against `valid`.
inline std::vector<Index> checked_indices(const Tensor& tensor, const Shape& shape, Range valid,
                                          std::string_view name) {
  require_shape(tensor, shape, name);
  require(is_integer(tensor.dtype()), name, " must hold integers, got ", tensor.dtype());
  std::vector<Index> values = to_values<Index>(tensor);
  for (Index i = 0; i < std::ssize(values); ++i) {
    require(valid.contains(at(values, i)), name, " holds ", at(values, i), " at element ", i,
            ", outside ", valid);
  }
  return values;
}

}  // namespace detail
}  // namespace tpkit
