#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/io/folder.hpp"
#include "tpkit/io/peft_config.hpp"
#include "tpkit/io/tensor_names.hpp"

namespace tpkit {

/// A stored adapter, and how strongly to apply it.
struct AdapterFile {
  Path path;        ///< A PEFT folder, or a safetensors file.
  float scale = 1;  ///< Multiplies all that the adapter changes, on top of its own scales.
};

namespace detail {

/// In the metadata, if `Adapter::interleaved_qkv` does not show in the names.
inline constexpr const char* interleaved_key = "tpkit.interleaved_qkv";

}  // namespace detail

/// Maps an adapter that PEFT, diffusers, ComfyUI, kohya or DiffSynth wrote. Throws a FileError
/// that names any tensor or setting which tpkit would not apply.
Adapter read_adapter(const AdapterFile& file);

#if TPKIT_DEFINITIONS

namespace detail {

class AdapterReader {
 public:
  explicit AdapterReader(const Path& path)
      : path_(is_folder(path) ? weights_in(path) : path),
        file_(read_whole_safetensors(path_)),
        adapter_{.title = path_.native(),
                 .interleaved_qkv = file_.metadata.contains(interleaved_key),
                 .files = {path_}} {}

  Adapter read(float strength) && {
    unwrap_names(file_.tensors);
    config_ = read_config();
    if (config_) {
      require_plain_lora(*config_);
      adapter_.modules_to_save = config_->texts("modules_to_save");
      alphas_.emplace(*config_, "lora_alpha", "alpha_pattern");
      adapter_.dropout = static_cast<float>(config_->positive("lora_dropout", true).value_or(0));
    }
    for (const auto& [name, tensor] : file_.opaque) fail(tensor.refusal(name));
    for (const auto& [name, tensor] : file_.tensors) place(name, tensor);
    if (adapter_.layers.empty()) fail("it holds no tensors");
    for (const auto& [key, layer] : adapter_.layers) require_pair(layer);
    take_experts_apart();
    for (auto& [key, layer] : adapter_.layers) {
      if (layer.down) set_scale(layer, strength);
    }
    adapter_.strength = strength;
    return std::move(adapter_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    fail_in(path_.native(), parts...);
  }

  Path weights_in(const Path& folder) {
    for (const char* name : {peft_weights_file, diffusers_adapter_file}) {
      if (is_present(folder / name)) return folder / name;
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

  /// `name` without the prefix that PEFT, or a pipeline of diffusers, adds.
  static std::string module_name(std::string_view name) {
    for (const std::string_view prefix : {peft_prefix, std::string_view("transformer.")}) {
      if (name.starts_with(prefix)) return std::string(name.substr(prefix.size()));
    }
    return std::string(name);
  }

  AdapterLayer& layer_for(const std::string& stem, Tensor AdapterLayer::* member,
                          const std::string& name) {
    AdapterLayer& layer =
        adapter_.layers.try_emplace(layer_key(stem), AdapterLayer{stem}).first->second;
    if (layer.name != stem || (member && layer.*member))
      fail("tensor ", name, " is for a layer that it already has, as ", layer.name);
    return layer;
  }

  void place(std::string name, const Tensor& tensor) {
    // After tokens were added, PEFT also saves both halves of a copied layer's wrapper.
    if (name.find(".original_module.") != std::string::npos) return;
    if (const std::size_t at = name.find(".modules_to_save."); at != std::string::npos) {
      name.erase(at, name.rfind('.') - at);
      if (file_.tensors.contains(name)) return;
    }
    // Some writers of Wan adapters use this suffix for the difference of a block's modulation
    // table.
    if (name.ends_with(".diff_m")) name.replace(name.rfind('.'), name.size(), ".modulation.diff");
    for (const auto& [ending, member] : adapter_endings) {
      if (!name.ends_with(ending)) continue;
      AdapterLayer& layer = layer_for(name.substr(0, name.size() - ending.size()), member, name);
      if (member) layer.*member = tensor;
      if (ending.starts_with(".lora_embedding")) layer.of_embedding = true;
      // Only DiffSynth writes this ending, and only it keeps the original release's qkv order.
      if (ending.ends_with(".default.weight")) adapter_.interleaved_qkv = true;
      return;
    }
    if (name.find("dora_scale") != std::string::npos ||
        name.find("lora_magnitude_vector") != std::string::npos)
      fail("tensor ", name, " belongs to DoRA, which tpkit does not apply");
    if (!config_ || name.find("lora_") != std::string::npos)
      fail("tensor ", name, " is no part of a LoRA that tpkit knows");

    // PEFT loads any other tensor into the model.
    const auto [stem, is_bias] = layer_of(name);
    const auto member = is_bias ? &AdapterLayer::bias : &AdapterLayer::weight;
    AdapterLayer& layer = layer_for(std::string(stem), member, name);
    layer.*member = tensor;
    layer.is_copy = is_within(layer.name, adapter_.modules_to_save);
  }

  void require_pair(const AdapterLayer& layer) const {
    const auto is_there = [&](auto member) { return static_cast<bool>(layer.*member); };
    const Tensor& down = layer.down;
    const Tensor& up = layer.up;
    if (!down && !up && std::ranges::any_of(adapter_members, is_there)) return;
    if (!down || !up)
      fail("layer ", layer.name, " lacks its ", down ? "B (up)" : "A (down)", " matrix");
    if (down.dims() != 2 || up.dims() != 2 || down.size(0) != up.size(1) || down.size(0) == 0 ||
        is_integer(down.dtype()) || is_integer(up.dtype())) {
      fail("layer ", layer.name, " has ", down.dtype(), ' ', down.shape(), " and ", up.dtype(), ' ',
           up.shape(), ", expected floats of [rank, inputs] and [outputs, rank]");
    }
  }

  /// PEFT adapts a tensor of fused experts by one pair of matrices: A has the rows of each expert
  /// in turn, and B has their columns interleaved. Each expert becomes a layer that views them.
  void take_experts_apart() {
    if (!config_) return;
    const LayerSetting ranks(*config_, "r", "rank_pattern");
    for (const auto& [key, whole] : std::map(adapter_.layers)) {
      // PEFT nests the wrapper of gate_up_proj inside that of down_proj.
      const bool inner = whole.name.ends_with(".experts.base_layer");
      if (!whole.down || (!inner && !whole.name.ends_with(".experts"))) continue;
      const std::string experts = inner ? whole.name.substr(0, whole.name.rfind('.')) : whole.name;
      const bool has_down = is_within(experts + ".down_proj", config_->texts("target_parameters"));
      const std::string projection = inner || !has_down ? ".gate_up_proj" : ".down_proj";
      // Earlier releases swapped the roles of A and B, which square shapes would not show.
      const std::string version = config_->text("peft_version").value_or("");
      if (version.starts_with("0.17.") || version.starts_with("0.18."))
        config_->refuse("peft_version", "adapters on fused experts are read from PEFT 0.19 on");
      const double rank = ranks.of(module_name(experts) + projection);
      if (!(rank >= 1) || std::fmod(whole.down.size(0), std::floor(rank)) != 0)
        fail("layer ", whole.name, " has ", whole.down.size(0), " rows for a rank of ", rank);

      const Shape by_expert{whole.down.size(0) / static_cast<Index>(rank),
                            static_cast<Index>(rank)};
      adapter_.layers.erase(key);
      for (Index expert = 0; expert < by_expert[0]; ++expert) {
        const std::string name = concat(experts, '.', expert, projection);
        AdapterLayer& layer = layer_for(name, &AdapterLayer::down, whole.name);
        layer.down = whole.down.unflatten(0, by_expert).select(0, expert);
        layer.up = whole.up.unflatten(1, {by_expert[1], by_expert[0]}).select(2, expert);
        layer.fused_as = whole.name;
      }
    }
  }

  void set_scale(AdapterLayer& layer, float strength) const {
    const double own = own_scale(layer);
    layer.scale = static_cast<float>(strength * own);
    if (!std::isfinite(layer.scale)) fail("layer ", layer.name, ": its scale is ", layer.scale);
    // The bias of B is scaled as B is.
    if (layer.bias_difference && !file_.tensors.contains(layer.name + ".diff_b")) {
      std::vector<float> values = to_values<float>(layer.bias_difference);
      for (float& value : values) value *= static_cast<float>(own);
      layer.bias_difference = from_values(values, layer.bias_difference.shape());
    }
  }

  double own_scale(const AdapterLayer& layer) const {
    const auto rank = static_cast<double>(layer.down.size(0));
    if (const auto alpha = file_.tensors.find(layer.name + ".alpha");
        alpha != file_.tensors.end()) {
      if (alpha->second.count() != 1)
        fail("tensor ", alpha->first, " has shape ", alpha->second.shape(),
             ", expected one number");
      return to_values<double>(alpha->second)[0] / rank;
    }
    if (config_ && alphas_) {
      // PEFT treats a router as a parameter, so its patterns see the name with ".weight".
      std::string name = module_name(peft_target(layer));
      const auto names_it = [&](const std::string& target) {
        return concat('.', name, ".weight").ends_with('.' + target);
      };
      if (std::ranges::any_of(config_->texts("target_parameters"), names_it) ||
          (is_router(name) && alphas_->lists(name + ".weight")))
        name += ".weight";
      return alphas_->of(name) / (config_->flag("use_rslora") == true ? std::sqrt(rank) : rank);
    }
    const auto alpha = file_.metadata.find("alpha");
    if (alpha == file_.metadata.end()) return 1;
    const Json number = try_parse_json(alpha->second);
    if (!number.is_number()) fail("its metadata's alpha is ", alpha->second, ", expected a number");
    return number.get<double>() / rank;
  }

  std::error_code ignored_;
  Path path_;
  WholeSafetensors file_;
  Adapter adapter_;
  std::optional<Config> config_;
  std::optional<LayerSetting> alphas_;
};

}  // namespace detail

TPKIT_INLINE Adapter read_adapter(const AdapterFile& file) {
  return detail::AdapterReader(file.path).read(file.scale);
}

#endif

}  // namespace tpkit
