#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/io/adapter_updates.hpp"
#include "tpkit/quant/format.hpp"
#include "tpkit/quant/weight_role.hpp"
#include "tpkit/runtime/schema.hpp"

namespace tpkit {

/// How a weight is split among ranks, so that the planner can count each rank's bytes.
enum class WeightCut : std::uint8_t {
  none,         ///< Each rank holds all of it.
  heads,        ///< tp divides it by query heads.
  kv_heads,     ///< tp divides it by KV heads.
  features,     ///< tp divides it by the MLP's features.
  vocabulary,   ///< tp divides it by the vocabulary.
  modulations,  ///< tp divides it by the features of a block's modulation.
  experts       ///< Each expert goes whole to its own rank.
};

namespace detail {

/// The format that a file's weight of that type has, as far as its size and alignment go.
constexpr Format format_stored_as(DType stored) {
  if (stored == DType::u8) return formats::nvfp4;
  return size_of(stored) > 1 ? formats::dense : stored == DType::i8 ? formats::int8 : formats::fp8;
}

}  // namespace detail

/// One tensor that a model has asked for.
struct StatedWeight {
  /// The value of `piece` for a weight that the ranks of every pipeline stage hold.
  static constexpr Index every_piece = -1;

  std::string name;                         ///< Its whole name in an unquantised checkpoint.
  Shape shape;                              ///< Of the whole tensor, unquantised.
  WeightRole role = WeightRole::sensitive;  ///< How much quantisation it tolerates.
  Index piece = 0;  ///< 0 for the input layers, n + 1 for block n, and last the output layers.
  WeightCut cut = WeightCut::none;  ///< How it is split among ranks.
  /// The type in the file, with u8 for NVFP4. Absent if the weight is always held in f32.
  std::optional<DType> stored{};
  bool in_f32 = false;             ///< Whether its inputs are f32, whatever the model's type.
  Index alignment = 1;             ///< Split boundaries must be multiples of this.
  Format format = formats::dense;  ///< Of a linear's weight. Plans size a quantised one by it.
};

/// A record of every weight that a model asked a `WeightSource` for, in order. A tied weight is
/// listed twice.
struct Statement {
  std::vector<StatedWeight> weights{};  ///< Each tensor, biases and gains included.
  Schema linears{};          ///< By the name of each linear layer, its [outputs, inputs].
  AdapterUpdates updates{};  ///< What the checkpoint's adapters change.
  std::vector<std::string>
      passed_over{};           ///< Name prefixes of the tensors that the model knowingly skips.
  bool rounds_inputs = false;  ///< Whether a linear that was read quantises its input.

  /// The shape of each of the `weights`, by name.
  Schema schema() const { return by_name(&StatedWeight::shape); }

  /// The role of each of the `weights` by name, for `ConvertOptions::roles`.
  std::map<std::string, WeightRole, std::less<>> roles() const {
    return by_name(&StatedWeight::role);
  }

  /// A predicate on layer names that selects the blocks' linears (`WeightRole::bulk`), for
  /// `Fp8Options::layers`.
  std::function<bool(std::string_view layer)> bulk_layers() const {
    return [all = roles()](std::string_view layer) {
      const auto found = all.find(std::string(layer) + ".weight");
      return found != all.end() && found->second == WeightRole::bulk;
    };
  }

 private:
  template <class Value>
  std::map<std::string, Value, std::less<>> by_name(Value StatedWeight::* member) const {
    std::map<std::string, Value, std::less<>> all;
    for (const StatedWeight& weight : weights) all[weight.name] = weight.*member;
    return all;
  }
};

}  // namespace tpkit
