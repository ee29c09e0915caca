// The mixers besides attention, at the widths of published models, with a cache.

#include "cases.hpp"

namespace bench {
namespace {

constexpr Index prompt_tokens = 512;
constexpr Index cached_tokens = 2048;

/// The first block of a model with seeded weights, held in `dtype`.
DecoderBlock<World> first_block(const Mesh<World>& mesh, const DecoderSpec& spec, DType dtype) {
  const WeightSource shapes = WeightSource::shapes();
  spec.block(0).weights(shapes, spec.hidden);
  TensorMap tensors = random_weights(shapes.statement().schema(), 1);
  for (auto& [name, tensor] : tensors) tensor = host_clone(tensor, dtype);
  const WeightSource source(Checkpoint(tensors, Config()));
  return {ExpertGroup(mesh), spec.block(0).weights(source, spec.hidden), dtype};
}

/// A prompt into an empty cache, or a `step` of one token after `cached_tokens`.
void time_mixer(benchmark::State& state, const World& world, const DecoderSpec& spec, DType dtype,
                bool step) {
  const Mesh mesh(world, MeshShape{{"tp", world.size()}});
  const auto through = [&](const Mesh<World>& on, Index count) {
    Random random(2);
    SublayerInputs inputs{.tokens = on.tokens(count)};
    inputs.attention.rotation = spec.span.rope.rotation(
        on.device(), random.integers({1, count}, {0, cached_tokens}), cached_tokens);
    const Tensor x =
        upload(on.device(), own_tokens(on, uniform(random, {1, count, spec.hidden}), inputs.tokens),
               dtype);
    return [=](const DecoderBlock<World>& block, LayerState* cache) {
      return block.mixer().forward(x, inputs, cache);
    };
  };
  const DecoderBlock<World> block = first_block(mesh, spec, dtype);
  LayerState cache;
  expect(compare(through(mesh, 9)(block, &cache), through(mesh, 9)(block, nullptr),
                 Tolerance::for_type(dtype)));
  cache = {};
  through(mesh, step ? cached_tokens : prompt_tokens)(block, &cache);
  const auto pass = through(mesh, step ? 1 : prompt_tokens);
  measure(state, world, [&] {
    if (!step) cache = {};
    pass(block, &cache);
  });
}

}  // namespace

void add_mixer_cases(const World& world) {
  const auto config = [](const char* text) {
    return Config::parse(text, "the config")
        .with_defaults(R"({"intermediate_size": 16, "vocab_size": 16})");
  };
  const std::map<std::string, DecoderSpec> specs{
      // Qwen3.5-4B
      {"delta_net", qwen3_5_spec(config(R"({"hidden_size": 2560, "linear_num_key_heads": 16,
          "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128})"))},
      // Moonlight-16B-A3B, a DeepSeek-V3
      {"latent_attention",
       deepseek_v3_spec(config(R"({"hidden_size": 2048, "num_attention_heads": 16,
          "num_key_value_heads": 16, "q_lora_rank": null, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
          "qk_rope_head_dim": 64, "v_head_dim": 128})"))}};
  for (const auto& [name, spec] : specs) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const bool step : {false, true}) {
        add_case(detail::concat("mixer/", name, '/', dtype, step ? "/step" : "/prompt"),
                 [=, own = spec](benchmark::State& state) {
                   time_mixer(state, world, own, dtype, step);
                 })
            ->Iterations(step ? 128 : 5);
      }
    }
  }
}

}  // namespace bench
