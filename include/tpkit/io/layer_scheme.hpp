#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "tpkit/io/config.hpp"
#include "tpkit/quant/dialect.hpp"

namespace tpkit::detail {

/// How a quantised layer's files say to quantise its inputs.
enum class InputScheme : std::uint8_t {
  none,
  by_stored_scale,  ///< A static scale. No quantising if the layer has no such scale.
  by_tensor,
  by_token,
};

/// What a marker or a config says of one quantised layer, beyond what its tensors show.
struct LayerScheme {
  bool stated = false;           ///< Whether a marker or a config describes the layer.
  std::optional<DType> codes{};  ///< e4m3, i8, or u8 for NVFP4.
  /// The rows and columns that share a scale, unless those are whole rows or the whole weight.
  std::optional<Shape> block{};
  InputScheme inputs = InputScheme::by_stored_scale;
  Index input_group = 0;  ///< Unless 0, the number of a token's inputs that share a scale.
  Index rotation = 0;     ///< See `InputTransform::rotation`.
  /// Names a setting, if any, for an activation quantisation that tpkit does not implement.
  std::string unfollowed{};
};

/// Refuses a key that is not `known`, since it could change what the weights mean.
inline void require_known_keys(const Config& config,
                               std::initializer_list<std::string_view> known) {
  for (const std::string& key : config.keys_besides(known))
    config.refuse(key, "tpkit does not know that quantisation setting, and will not guess");
}

/// The text under `key`, which must be among `known`. Empty if there is none.
inline std::string one_of(const Config& config, std::string_view key,
                          std::initializer_list<std::string_view> known) {
  const std::string word = config.text(key).value_or("");
  if (config.has(key) && std::ranges::count(known, word) == 0)
    config.refuse(key, "tpkit reads " + join(known));
  return word;
}

inline Shape block_under(const Config& config, std::string_view key) {
  const std::vector<Index> sizes = config.sizes(key);
  if (sizes.size() != 2) config.refuse(key, "expected a block's rows and columns");
  return {sizes[0], sizes[1]};
}

inline void require_nvfp4_block(const Config& config) {
  if (config.size("group_size").value_or(nvfp4_block) != nvfp4_block)
    config.refuse("group_size", "NVFP4 has blocks of 16");
}

}  // namespace tpkit::detail
