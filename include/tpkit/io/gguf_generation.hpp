#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "tpkit/io/gguf_file.hpp"

namespace tpkit::detail {

/// The generation_config.json of a GGUF file's model: its end ids, and any settings for sampling.
Json gguf_generation_config(const GgufFile& file);

#if TPKIT_DEFINITIONS

/// A file has room for only three end ids, and most name one. So, as in llama.cpp, the control
/// tokens with which the families end a turn count too.
inline std::vector<Index> gguf_end_ids(const GgufFile& file) {
  std::vector<Index> ids;
  const auto add = [&](Index id) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  for (const char* name : {"eos", "eot", "eom"}) {
    const std::string key = concat("tokenizer.ggml.", name, "_token_id");
    if (const std::optional<Index> id = file.settings(key).size(key, 0)) add(*id);
  }
  constexpr std::array<std::string_view, 12> endings{
      "<|endoftext|>",    "<|im_end|>", "<|end_of_text|>", "<|eot_id|>",
      "<|eom_id|>",       "<eos>",      "<end_of_turn>",   "<turn|>",
      "<|tool_response>", "<|return|>", "<|call|>",        "<｜end▁of▁sentence｜>"};
  const std::vector<std::string_view> tokens = file.strings("tokenizer.ggml.tokens");
  for (const std::string_view ending : endings) {
    if (const auto found = std::ranges::find(tokens, ending); found != tokens.end())
      add(found - tokens.begin());
  }
  return ids;
}

TPKIT_INLINE Json gguf_generation_config(const GgufFile& file) {
  Json config{{"eos_token_id", gguf_end_ids(file)}};
  for (const auto& [ours, theirs] : {std::pair{"tokenizer.ggml.bos_token_id", "bos_token_id"},
                                     {"tokenizer.ggml.padding_token_id", "pad_token_id"},
                                     {"general.sampling.temp", "temperature"},
                                     {"general.sampling.top_k", "top_k"},
                                     {"general.sampling.top_p", "top_p"},
                                     {"general.sampling.min_p", "min_p"},
                                     {"general.sampling.penalty_repeat", "repetition_penalty"}}) {
    if (file.settings(ours).number(ours)) config[theirs] = file.json(ours);
  }
  // The file has no such key, but only a model that samples records how.
  config["do_sample"] =
      config.contains("temperature") || config.contains("top_k") || config.contains("top_p");
  return config;
}

#endif

}  // namespace tpkit::detail
