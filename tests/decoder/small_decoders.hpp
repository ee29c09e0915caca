#pragma once

#include "support/training.hpp"

namespace tests {

inline constexpr Index small_vocabulary = 41;

/// A decoder with seeded weights. `family` is its `model_type` in quotes, and any further keys.
inline Checkpoint small_decoder(const std::string& family) {
  const Config config =
      Config::parse(detail::concat(R"({"hidden_size": 24, "head_dim": 8, "num_attention_heads": 6,
          "num_key_value_heads": 2, "intermediate_size": 19, "num_hidden_layers": 2, "vocab_size": )",
                                   small_vocabulary, R"(, "model_type": )", family, '}'),
                    "the config");
  const Statement statement =
      read_model(WeightSource::shapes(Checkpoint(TensorMap{}, config)), families<World>())
          .statement;
  return Checkpoint(random_weights(statement.schema(), 1), config);
}

inline constexpr const char* with_full_attention = R"("qwen3")";
inline constexpr const char* with_a_window = R"("mistral", "sliding_window": 37)";
inline constexpr const char* with_some_windows =
    R"("gemma3_text", "sliding_window_pattern": 2, "sliding_window": 70)";
inline constexpr const char* with_experts =
    R"("mixtral", "num_local_experts": 5, "num_experts_per_tok": 2)";
inline constexpr const char* with_a_delta_net =
    R"("qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 8)";
inline constexpr const char* with_latents =
    R"("deepseek_v3", "num_key_value_heads": 6, "q_lora_rank": 10, "kv_lora_rank": 12,
    "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5)";
inline constexpr const char* with_shared_keys =
    R"("gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 37,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    "global_head_dim": 16, "hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": 41)";

inline std::vector<Index> drawn_ids(Random& random, Index count) {
  return to_values<Index>(random.integers({count}, {0, small_vocabulary}));
}

inline Tensor one_row(const std::vector<Index>& ids) { return from_values(ids).with_batch(); }

/// `mesh` with exact results, and an exact mesh of this rank by itself.
inline std::pair<Mesh<World>, Mesh<World>> exact_and_alone(const Mesh<World>& mesh) {
  return {{mesh.world(), mesh.plan(), {.exact = true}}, {mesh.alone(), Plan(), {.exact = true}}};
}

}  // namespace tests
