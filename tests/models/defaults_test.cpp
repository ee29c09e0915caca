#include "support/training.hpp"

namespace tests {

TEST_CASE("an empty config gives each family its defaults") {
  const Config none;
  CHECK((llama_spec(none).layers == 32 && mistral_spec(none).span_of(0).window == 4096));
  CHECK((qwen2_spec(none).attention.qkv_bias && !qwen3_spec(none).attention.head_norms.empty()));
  CHECK((gemma3_spec(none).norm.gain_offset == 1 && gemma3_spec(none).is_local(0)));
  CHECK((mixtral_spec(none).has_experts(0) && qwen3_moe_spec(none).experts.chosen == 8));
}

TEST_CASE("a spec takes its windows and rotary frequencies from a config") {
  const Config none;
  const Config config = none.with_defaults(R"({"rope_theta": 100, "ids": [1, 2], "a": "b"})");
  CHECK(config.numbers("ids") == std::vector{1.0, 2.0});
  CHECK((config.sizes("ids") == std::vector<Index>{1, 2} && config.texts("a").at(0) == "b" &&
         config.keys_besides({"ids", "rope_theta"}) == std::vector<std::string>{"a"}));
  DecoderSpec relative = llama_like(config);
  relative.span.rope = read_rope(config, 4);
  use_windows(relative, config, 7, [](Index block) { return block == 1; });
  CHECK((relative.span_of(1).window == 7 && relative.span_of(0).window == 0));
  CHECK((relative.span.rope == Rope::read(none, none, 4, 100) &&
         relative.span.rope.scaling == RopeScaling{.magnitude = 1, .growth = 0, .length = 0}));
  CHECK(relative.span.rope.frequencies.at(1) == doctest::Approx(0.1));
}

TEST_CASE("a clip lays out its text, audio and video tokens in that order") {
  const H3Clip clip(ClipSize{.width = 64, .height = 96, .frames = 5}, 7,
                    H3Clip::Keyframes{.first = false, .last = false});
  CHECK((clip.grid() == Shape{2, 6, 4} && clip.audio_length() == 8 && clip.keyframes().empty()));
  CHECK((clip.text() == Range{0, 7} && clip.audio() == Range{7, 23} &&
         clip.video() == Range{23, 35} && clip.positions().shape() == Shape{clip.tokens(), 3}));
}

}  // namespace tests
