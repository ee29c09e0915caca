#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/core/progress.hpp"
#include "tpkit/io/write_scheme.hpp"
#include "tpkit/quant/weight_role.hpp"

namespace tpkit {

/// What `convert` did with one layer.
struct ConvertedLayer {
  std::string name;
  Shape shape;
  std::optional<double> error;  ///< If it was quantised: the weight's relative RMS error.
  std::string kept_because;     ///< If it was left alone although the target is a quantised format.
  /// It quantised its input in a way that the new format or dialect cannot say.
  bool became_weight_only = false;
};

struct ConvertOptions {
  WeightFormat to = WeightFormat::nvfp4;
  Dialect dialect = Dialect::comfy;
  /// Layers to leave unquantised: those whose name contains one of these, besides sensitive ones.
  std::vector<std::string> keep{};
  /// The true shapes of weights, by tensor name, for files that pad them without saying so.
  std::map<std::string, Shape, std::less<>> shapes{};
  std::function<void(const ConvertedLayer&)> on_layer{};
  Progress progress{};  ///< In tensors and layers.
  /// By tensor name, as `Statement::roles` gives them. Other tensors' roles are guessed by name.
  std::map<std::string, WeightRole, std::less<>> roles{};
  /// What to merge into each layer, as `Statement::updates` gives it. A checkpoint with adapters
  /// needs it.
  std::map<std::string, std::vector<LowRank>, std::less<>> updates{};
  /// Is told what the new file leaves out.
  std::function<void(const std::string&)> on_warning{};
};

namespace detail {

/// What a family wants changed in its files.
struct Rearrangement {
  std::map<std::string, Ranges, std::less<>> outputs{};  ///< By layer, its rows in their new order.
  Metadata notes{};
};

}  // namespace detail
}  // namespace tpkit
