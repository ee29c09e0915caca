#pragma once

#include <cmath>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/io/peft_config.hpp"

namespace tpkit {

/// A stored adapter, and how strongly to apply it.
struct AdapterFile {
  Path path;        ///< A PEFT folder, or a safetensors file.
  float scale = 1;  ///< Multiplies each layer's update, on top of the adapter's own scale.
};

namespace detail {

inline constexpr const char* peft_weights_file = "adapter_model.safetensors";
inline constexpr const char* peft_config_file = "adapter_config.json";
/// In the metadata, if `Adapter::interleaved_qkv` does not show in the names.
inline constexpr const char* interleaved_key = "tpkit.interleaved_qkv";

class AdapterReader {
 public:
  explicit AdapterReader(const Path& path)
      : path_(is_directory(path, ignored_) ? weights_in(path) : path),
        file_(read_whole_safetensors(path_)),
        adapter_{.title = path_.native(),
                 .interleaved_qkv = file_.metadata.contains(interleaved_key),
                 .files = {path_}} {}

  Adapter read(float scale) && {
    const std::optional<Config> config = read_config();
    if (config) require_plain_lora(*config);
    for (const auto& [name, tensor] : file_.opaque) fail(tensor.refusal(name));
    for (const auto& [name, tensor] : file_.tensors) place(name, tensor);
    if (adapter_.layers.empty()) fail("it holds no tensors");
    for (auto& [key, layer] : adapter_.layers) {
      require_pair(layer);
      layer.scale = static_cast<float>(scale * own_scale(layer, config));
      if (!std::isfinite(layer.scale)) fail("layer ", layer.name, ": its scale is ", layer.scale);
    }
    return std::move(adapter_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    fail_in(path_.native(), parts...);
  }

  Path weights_in(const Path& folder) {
    for (const char* name : {peft_weights_file, "pytorch_lora_weights.safetensors"}) {
      if (exists(symlink_status(folder / name, ignored_))) return folder / name;
    }
    if (exists(folder / "adapter_model.bin", ignored_))
      fail_in(folder.native(), "adapter_model.bin is a pickle; save the adapter as safetensors");
    fail_in(folder.native(), "it holds no ", peft_weights_file, "; name the adapter's file");
  }

  std::optional<Config> read_config() {
    const Path beside = path_.parent_path() / peft_config_file;
    const bool named_by_peft = std::ranges::any_of(
        file_.tensors, [](const auto& named) { return named.first.starts_with(peft_prefix); });
    if (path_.filename() == peft_weights_file || (named_by_peft && exists(beside, ignored_)))
      return Config::read(adapter_.files.emplace_back(beside));

    const auto found = file_.metadata.find("lora_adapter_metadata");
    if (found == file_.metadata.end()) return {};
    const std::string title = concat(path_.native(), ", metadata ", found->first);
    const Config stored = Config::parse(found->second, title);
    Json plain = Json::object();
    for (const auto& item : stored.json().items()) plain[module_name(item.key())] = item.value();
    return Config::parse(to_text(plain), title);
  }

  /// Without what PEFT, or a pipeline of diffusers, puts before it.
  static std::string module_name(std::string_view name) {
    for (const std::string_view prefix : {peft_prefix, std::string_view("transformer.")}) {
      if (name.starts_with(prefix)) return std::string(name.substr(prefix.size()));
    }
    return std::string(name);
  }

  void place(const std::string& name, const Tensor& tensor) {
    for (const auto& [ending, member] : adapter_endings) {
      if (!name.ends_with(ending)) continue;
      const std::string stem = name.substr(0, name.size() - ending.size());
      AdapterLayer& layer =
          adapter_.layers.try_emplace(layer_key(stem), AdapterLayer{stem}).first->second;
      if (layer.name != stem || (member && layer.*member))
        fail("tensor ", name, " is for a layer that it already has, as ", layer.name);
      if (member) layer.*member = tensor;
      // Only DiffSynth writes this, and it alone keeps the original release's order.
      if (ending.ends_with(".default.weight")) adapter_.interleaved_qkv = true;
      return;
    }
    if (name.find("dora_scale") != std::string::npos ||
        name.find("lora_magnitude_vector") != std::string::npos)
      fail("tensor ", name, " belongs to DoRA, which tpkit does not apply");
    fail("tensor ", name,
         " is no part of a LoRA of a linear layer, which is all that tpkit applies");
  }

  void require_pair(const AdapterLayer& layer) const {
    const auto& [name, down, up, scale, base] = layer;
    if (!down || !up) fail("layer ", name, " lacks its ", down ? "B (up)" : "A (down)", " matrix");
    if (down.dims() != 2 || up.dims() != 2 || down.size(0) != up.size(1) || down.size(0) == 0 ||
        is_integer(down.dtype()) || is_integer(up.dtype())) {
      fail("layer ", name, " has ", down.dtype(), ' ', down.shape(), " and ", up.dtype(), ' ',
           up.shape(), ", expected floats of [rank, inputs] and [outputs, rank]");
    }
  }

  double own_scale(const AdapterLayer& layer, const std::optional<Config>& config) const {
    const Index rank = layer.down.size(0);
    if (const auto alpha = file_.tensors.find(layer.name + ".alpha");
        alpha != file_.tensors.end()) {
      if (alpha->second.count() != 1)
        fail("tensor ", alpha->first, " has shape ", alpha->second.shape(),
             ", expected one number");
      return to_values<double>(alpha->second)[0] / static_cast<double>(rank);
    }
    if (config) return peft_scale(*config, module_name(layer.name), rank);
    const auto alpha = file_.metadata.find("alpha");
    if (alpha == file_.metadata.end()) return 1;
    const Json number = Json::parse(alpha->second, nullptr, /*allow_exceptions*/ false);
    if (!number.is_number()) fail("its metadata's alpha is ", alpha->second, ", expected a number");
    return number.get<double>() / static_cast<double>(rank);
  }

  std::error_code ignored_;
  Path path_;
  WholeSafetensors file_;
  Adapter adapter_;
};

}  // namespace detail

/// Maps an adapter that PEFT, diffusers, ComfyUI, kohya or DiffSynth wrote. Throws a FileError
/// that names any tensor or setting which is not plain LoRA.
inline Adapter read_adapter(const AdapterFile& file) {
  return detail::AdapterReader(file.path).read(file.scale);
}

}  // namespace tpkit
