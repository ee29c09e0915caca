#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "tpkit/decoder/sampling.hpp"
#include "tpkit/io/checkpoint.hpp"

// What a model's own files say about generating.

namespace tpkit {
namespace detail {

/// Older models keep their generation settings in config.json, or in its `text_config`.
inline Config config_of_generation(const Checkpoint& checkpoint) {
  const Config& config = checkpoint.config();
  Json settings = config.section("text_config").json();
  for (const std::string& key : config.keys_besides({})) settings[key] = config.json()[key];
  return Config::parse(to_text(settings), config.file());
}

/// Refuses each of `keys` whose value changes which ids transformers generates. A value changes
/// nothing if it is false, empty, or the key's `neutral` number.
inline void refuse_unfollowed(const Config& config, std::initializer_list<const char*> keys,
                              std::optional<double> neutral) {
  for (const char* key : keys) {
    const Json value = config.json().value(key, Json());
    if (value.empty() || value == false || (neutral && value == *neutral)) continue;
    config.refuse(key,
                  "that changes the ids, and tpkit does not follow it; remove it, or pass "
                  "--no-generation-config (a Sampling of your own)");
  }
}

}  // namespace detail

/// The end-of-sequence token ids, and the id to pad with after them.
struct EndIds {
  std::vector<Index> ids{};  ///< Any one of these ids ends a sequence. Usually `eos_token_id`.
  Index padding = 0;         ///< The token id that pads a finished sequence while others go on.

  /// Reads `eos_token_id` and `pad_token_id` from the model's generation_config.json, or else from
  /// its config. With no padding id, the first end id pads.
  static EndIds read(const Checkpoint& checkpoint) {
    const Config own = checkpoint.generation_config();
    const Config older = detail::config_of_generation(checkpoint);
    const auto giving = [&](const char* key) { return own.has(key) ? own : older; };
    EndIds end{giving("eos_token_id").sizes("eos_token_id", 0)};
    end.padding = giving("pad_token_id").size("pad_token_id", -1).value_or(-1);
    if (end.padding < 0) end.padding = end.ids.empty() ? 0 : end.ids[0];
    return end;
  }

  /// Whether `id` is an end-of-sequence id.
  bool contains(Index id) const { return std::ranges::count(ids, id) > 0; }
};

/// The model's own way to choose tokens, from its generation_config.json or else its config: the
/// repetition penalty and, if it samples, the temperature, top-k, top-p and min-p. `do_sample`
/// overrides the file's key of that name, as in transformers. Throws a FileError that names any
/// other key which would change the ids, such as `num_beams`.
inline Sampling read_sampling(const Checkpoint& checkpoint, std::optional<bool> do_sample = {}) {
  Config config = checkpoint.generation_config();
  if (config.empty()) config = detail::config_of_generation(checkpoint);
  detail::refuse_unfollowed(config,
                            {"num_beams", "num_beam_groups", "num_return_sequences",
                             "guidance_scale", "encoder_repetition_penalty"},
                            1);
  detail::refuse_unfollowed(
      config,
      {"no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens",
       "penalty_alpha", "presence_penalty", "frequency_penalty"},
      0);
  detail::refuse_unfollowed(config,
                            {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
                             "sequence_bias", "forced_bos_token_id", "forced_eos_token_id",
                             "force_words_ids", "constraints", "exponential_decay_length_penalty",
                             "stop_strings", "token_healing", "dola_layers", "watermarking_config"},
                            {});
  if (config.text("cache_implementation") == "quantized")
    detail::refuse_unfollowed(config, {"cache_implementation"}, {});
  Sampling sampling{.repetition_penalty = config.positive("repetition_penalty").value_or(1)};
  if (!do_sample.value_or(config.flag("do_sample").value_or(false))) return sampling;

  detail::refuse_unfollowed(config, {"typical_p"}, 1);
  detail::refuse_unfollowed(config, {"epsilon_cutoff", "eta_cutoff", "top_h"}, 0);
  const auto share = [&](const char* key, double usual) {
    const double value = config.positive(key, true).value_or(usual);
    if (value > 1) config.refuse(key, "expected at most 1");
    return value;
  };
  sampling.temperature = config.positive("temperature", true).value_or(1);
  sampling.top_k = std::max<Index>(config.size("top_k", -1).value_or(0), 0);
  sampling.top_p = share("top_p", 1);
  sampling.min_p = share("min_p", 0);
  return sampling;
}

}  // namespace tpkit
