#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

// PyTorch names a tensor by the path of modules that leads to it, joined by dots.

namespace tpkit::detail {

inline std::vector<std::string_view> components_of(std::string_view name) {
  std::vector<std::string_view> components;
  for (std::size_t dot = 0; (dot = name.find('.')) != std::string_view::npos;) {
    components.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  components.push_back(name);
  return components;
}

/// Whether a component of a name numbers an item of a list, such as a block.
inline bool is_number(std::string_view component) {
  return !component.empty() && component.find_first_not_of("0123456789") == std::string_view::npos;
}

/// Whether `name` lies in a part of a checkpoint that plays no role in the transformer's result:
/// the towers for images and sound, a drafting head, a value head, or a pipeline's other models.
inline bool is_other_model(std::string_view name) {
  constexpr std::array starts{"vision_",
                              "visual",
                              "audio_tower",
                              "audio_model",
                              "embed_vision",
                              "embed_audio",
                              "multi_modal_projector",
                              "mm_projector",
                              "connector",
                              "image_newline",
                              "mtp",
                              "medusa_head",
                              "draft",
                              "eagle",
                              "v_head",
                              "value_head",
                              "vae",
                              "audio_vae",
                              "text_encoder",
                              "first_stage_model",
                              "cond_stage_model"};
  for (const std::string_view component : components_of(name)) {
    if (is_number(component)) break;
    if (std::ranges::any_of(starts, [&](const char* one) { return component.starts_with(one); }))
      return true;
  }
  return false;
}

/// Removes from the keys of `named` what PyTorch's wrappers put there: the modules of
/// torch.compile, FSDP and checkpointing at any depth, and those of DDP and of trainers where they
/// start all names. Keys that would clash stay as they are.
template <class Map>
void unwrap_names(Map& named) {
  const auto rename = [&](const auto& shorten) {
    Map renamed;
    for (const auto& [name, value] : named) renamed.emplace(shorten(name), value);
    if (renamed.size() == named.size()) named = std::move(renamed);
  };
  for (const std::string_view wrapper :
       {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
    const auto has_it = [&](const auto& one) {
      return one.first.find(wrapper) != std::string::npos;
    };
    if (std::ranges::none_of(named, has_it)) continue;
    rename([&](std::string name) {
      for (std::size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;)
        name.erase(at, wrapper.size());
      return name;
    });
  }
  const auto start_with = [](std::string_view start) {
    return [start](const auto& one) { return one.first.starts_with(start); };
  };
  for (const std::string_view outer :
       {"module.", "_forward_module.", "pretrained_model.", "model."}) {
    // A single "model." may be the model's own prefix; only a doubled one is a wrapper's.
    const std::string_view sign = outer == "model." ? "model.model." : outer;
    if (std::ranges::none_of(named, start_with(sign)) ||
        !std::ranges::all_of(named, start_with(outer)))
      continue;
    rename([&](const std::string& name) { return name.substr(outer.size()); });
    return unwrap_names(named);
  }
}

}  // namespace tpkit::detail
