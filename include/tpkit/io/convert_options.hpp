#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/core/progress.hpp"
#include "tpkit/io/adapter_updates.hpp"
#include "tpkit/io/write_scheme.hpp"
#include "tpkit/quant/weight_role.hpp"

namespace tpkit {

/// What `convert` did with one layer.
struct ConvertedLayer {
  std::string name;             ///< The layer's, without ".weight".
  Shape shape;                  ///< Of its weight: [outputs, inputs], without padding.
  std::optional<double> error;  ///< If the layer was quantised: its weight's relative RMS error.
  std::string kept_because;     ///< Why quantising skipped the layer; empty if it did not.
  /// Whether the layer used to quantise its input, in a way that the new format or dialect cannot
  /// express, and no longer does.
  bool became_weight_only = false;
};

/// What `convert` is to write, and its callbacks.
struct ConvertOptions {
  WeightFormat to = WeightFormat::nvfp4;  ///< The format of the new file's linears.
  /// Whose names and layouts quantised layers get. By default, the model's `usual_dialect`.
  std::optional<Dialect> dialect{};
  /// Layers whose name contains one of these strings are skipped when quantising, like sensitive
  /// layers. A string that matches no layer is an error.
  std::vector<std::string> keep{};
  /// The true shapes of weights, by tensor name, for files that pad them without saying so.
  std::map<std::string, Shape, std::less<>> shapes{};
  /// Called after each linear is written.
  std::function<void(const ConvertedLayer&)> on_layer{};
  Progress progress{};  ///< Counts the linears and other tensors that have been written.
  /// The role of each tensor, by name, as `Statement::roles` gives them. The role of a tensor that
  /// is not listed is guessed from its name.
  std::map<std::string, WeightRole, std::less<>> roles{};
  /// The adapters' updates to merge into each layer, as `Statement::updates` gives them. Required
  /// if the checkpoint has adapters.
  AdapterUpdates updates{};
  /// Called with a sentence for each setting of the original that the new file leaves out.
  std::function<void(const std::string&)> on_warning{};
  bool overwrite = false;  ///< Whether to replace a model, adapter, snapshot or log that is there.
};

namespace detail {

/// Changes that a model family needs in a converted file: reordered weight rows, and metadata.
struct Rearrangement {
  std::map<std::string, Ranges, std::less<>> outputs{};  ///< By layer, its rows in their new order.
  Metadata notes{};
};

}  // namespace detail
}  // namespace tpkit
