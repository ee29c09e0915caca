#pragma once

#include "tpkit/models/convert.hpp"

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {

inline constexpr MeshOptions exactly{.exact = true};

/// One seeded case: a model in some format, and a way to run it.
class ExactTrial {
 public:
  using Run = std::function<TensorMap(const Mesh<World>&, const AnyModel<World>&)>;

  explicit ExactTrial(std::uint64_t seed) : random(seed), seed_(seed) {}

  Index between(Index least, Index most) { return random.integer({least, most + 1}); }

  template <class T>
  T one_of(const std::vector<T>& choices) {
    return detail::at(choices, random.integer({0, std::ssize(choices)}));
  }

  /// Random weights for the config, stored in `format`.
  Checkpoint weights_of(const std::string& settings, WeightFormat format) {
    story = settings;
    const Config config = Config::parse('{' + settings + '}', "the drawn config");
    statement_ =
        read_model(WeightSource::shapes(Checkpoint(TensorMap{}, config)), families<World>())
            .statement;
    convert(
        cpu::Device(), Checkpoint(random_weights(statement_.schema(), seed_), config),
        folder_ / "model.safetensors",
        {.to = format, .dialect = Dialect::comfy, .roles = statement_.roles(), .overwrite = true});
    const auto activations =
        one_of<ActivationPrecision>({ActivationPrecision::full, ActivationPrecision::quantized,
                                     ActivationPrecision::quantized, ActivationPrecision::int8});
    return Checkpoint(folder_ / "model.safetensors", {.activations = activations});
  }

  /// The `weights_of` a config, with a random adapter.
  Checkpoint adapted(const Checkpoint& weights, float dropout = 0) {
    Adapter adapter = new_adapter(statement_, {.rank = between(1, 5), .dropout = dropout});
    for (auto& [name, layer] : adapter.layers) layer.up = random.normal(layer.up.shape(), 0.1);
    return weights.with(adapter);
  }

  /// A model of the config, stored in a drawn format, and perhaps with an adapter.
  Blueprint<World> model_of(const std::string& settings) {
    const Checkpoint weights = weights_of(settings, static_cast<WeightFormat>(seed_ % 5));
    return read_model(WeightSource(between(0, 2) == 0 ? adapted(weights) : weights),
                      families<World>());
  }

  /// Holds `on_mesh`, run on a drawn mesh, to the bytes of `on_one`, run on one rank with one
  /// thread.
  void compare_runs(const Blueprint<World>& model, const Run& on_mesh, const Run& on_one) {
    const Plan plan = drawn_plan(static_cast<int>(seed_ % 9 + 1), {"tp", "sp", "ring", "pp"});
    const auto dtype = one_of<DType>({DType::f32, DType::bf16, DType::f16});
    const auto offload = one_of<Offload>({Offload::none, Offload::none, Offload::blocks});
    const MeshOptions options{.overlap_rows = one_of<Index>({0, 2, 256}), .exact = true};
    const cpu::Isa isa = between(0, 3) == 0 ? cpu::Isa::portable : cpu::best_isa();
    const auto threads = static_cast<int>(between(1, 3));
    const ExpertOptions experts = drawn_placement(plan.mesh(), model.sizes.experts.count);
    on_ranks(plan.mesh().ranks(), [&](const World& world) {
      INFO("seed ", seed_, ", mesh ", plan.mesh(), ", ", dtype, ": ", story);
      const auto with = [&](const World& ranks, int count) {
        return CountingWorld{ranks, cpu::Device({.threads = count, .isa = isa})};
      };
      const Mesh<World> mesh(with(world, world.rank() == 0 ? threads : 1), plan, options);
      const TensorMap got = on_mesh(
          mesh, model.build(mesh, {.dtype = dtype, .offload = offload, .experts = experts}));
      if (world.rank() != 0) return;
      const Mesh<World> one(with(mesh.alone(), 1), Plan(), exactly);
      const TensorMap want = on_one(one, model.build(one, {.dtype = dtype}));
      CHECK(got.size() == want.size());
      for (const auto& output : want) {
        INFO(output.first);
        CHECK(compare(output.second, output.second));  // No NaN hides a difference.
        CHECK(same_bytes(got.at(output.first), output.second));
      }
    });
  }

  /// Deals the prime factors of `ranks` to the axes of those `names`, perhaps with unequal shares.
  Plan drawn_plan(int ranks, const std::vector<std::string>& names) {
    std::vector<Axis> axes;
    for (const std::string& name : names) axes.push_back({name, 1});
    for (int left = ranks, factor = 2; left > 1;) {
      if (left % factor != 0) {
        ++factor;
        continue;
      }
      detail::at(axes, between(0, std::ssize(axes) - 1)).size *= factor;
      left /= factor;
    }
    if (between(0, 1) == 0) return MeshShape(axes);
    return {MeshShape(axes), to_values<double>(random.integers({ranks}, {1, 6}))};
  }

  Random random;
  std::string story;

 private:
  /// Any axes, and then the plan's own placement or any other.
  ExpertOptions drawn_placement(const MeshShape& mesh, Index experts) {
    ExpertOptions options;
    if (experts == 0) return options;
    for (const char* axis : {"tp", "sp", "ring"}) {
      if (between(0, 3) > 0) options.over.emplace_back(axis);
    }
    const int ranks = detail::size_along(mesh, detail::expert_axes(options));
    if (between(0, 1) == 0)
      options.placement = {to_values<int>(random.integers({experts}, {0, ranks}))};
    return options;
  }

  std::uint64_t seed_;
  Statement statement_;
  TemporaryFolder folder_;
};

inline std::string drawn_dense_family(ExactTrial& trial) {
  return trial.one_of<std::string>(
      {R"("llama", "attention_bias": true, "mlp_bias": true)", R"("qwen2")", R"("qwen3")",
       detail::concat(R"("mistral", "sliding_window": )", trial.between(1, 120)),
       detail::concat(R"("gemma3_text", "sliding_window_pattern": 2, "sliding_window": )",
                      trial.between(1, 40))});
}

inline std::string drawn_mixture(ExactTrial& trial) {
  const Index experts = trial.between(1, 11);
  const Index chosen = trial.between(1, std::min<Index>(experts, 5));
  const auto family = trial.one_of<std::string>(
      {R"("mixtral")", R"("qwen3_moe", "moe_intermediate_size": 48, "norm_topk_prob": true)",
       R"("qwen3_moe", "moe_intermediate_size": 21, "mlp_only_layers": [1])"});
  return detail::concat(family, R"(, "num_local_experts": )", experts,
                        R"(, "num_experts_per_tok": )", chosen);
}

/// A family with another mixer than plain attention, or more than two layers in a block.
inline std::string drawn_hybrid(ExactTrial& trial) {
  using detail::concat;
  const Index key_heads = trial.between(1, 3);
  const Index group = trial.between(1, 3);
  const std::string qwen = concat(R"(, "full_attention_interval": 2, "partial_rotary_factor": 1,
      "linear_key_head_dim": 11, "linear_value_head_dim": 19, "linear_num_key_heads": )",
                                  key_heads, R"(, "linear_num_value_heads": )", key_heads * group);
  const std::string gemma =
      concat(R"("gemma4_text", "num_hidden_layers": 5, "num_kv_shared_layers": 3,
      "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention", "full_attention"],
      "global_head_dim": 16, "final_logit_softcapping": 5, "sliding_window": )",
             trial.between(1, 70));
  const std::string deepseek =
      concat(R"("deepseek_v3", "num_key_value_heads": null, "kv_lora_rank": 21,
      "qk_nope_head_dim": 9, "qk_rope_head_dim": 6, "v_head_dim": 16, "first_k_dense_replace": 1,
      "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3,
      "moe_intermediate_size": 20, "q_lora_rank": )");
  return trial.one_of<std::string>(
      {R"("qwen3_5_text")" + qwen,
       R"("qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 17,
       "shared_expert_intermediate_size": 40)" +
           qwen,
       gemma + R"(, "hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 150)",
       gemma +
           R"(, "hidden_size_per_layer_input": 0, "attention_k_eq_v": true, "enable_moe_block": true,
       "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 17)",
       R"("gpt_oss", "num_local_experts": 5, "sliding_window": 9, "swiglu_limit": 1)",
       deepseek + "18", deepseek + "null"});
}

/// A `family` may set keys of its own in place of these, since the last of a repeated key counts.
inline std::string drawn_decoder(ExactTrial& trial, const std::string& family) {
  const Index kv_heads = trial.between(1, 4);
  const Index hidden = trial.between(17, 90);
  const Index head_dim = 2 * trial.between(1, 12);
  const Index heads = kv_heads * trial.between(1, 3);
  const Index features = trial.between(1, 200);
  return detail::concat(R"("num_hidden_layers": 2, "hidden_size": )", hidden, R"(, "head_dim": )",
                        head_dim, R"(, "num_attention_heads": )", heads,
                        R"(, "num_key_value_heads": )", kv_heads, R"(, "intermediate_size": )",
                        features, R"(, "vocab_size": )", trial.between(5, 150),
                        R"(, "model_type": )", family);
}

inline std::string drawn_h3(ExactTrial& trial) {
  const Index hidden = trial.between(17, 70);
  const Index heads = trial.between(1, 7);
  return detail::concat(
      R"("_class_name": "MiniMaxH3Transformer3DModel", "attention_head_dim": 16, "num_layers": 2,
      "num_refiner_layers": 1, "text_dim": 12, "freq_dim": 8, "time_embed_hidden_dim": 20,
      "time_embed_dim": 16, "rope_freq_dim": 2, "hidden_size": )",
      hidden, R"(, "num_attention_heads": )", heads, R"(, "ffn_dim": )", trial.between(1, 120));
}

inline std::string drawn_wan(ExactTrial& trial) {
  const Index heads = trial.between(1, 7);
  return detail::concat(
      R"("_class_name": "WanTransformer3DModel", "attention_head_dim": 12, "num_layers": 2,
             "text_dim": 10, "freq_dim": 8, "num_attention_heads": )",
      heads, R"(, "ffn_dim": )", trial.between(1, 120));
}

}  // namespace tests
