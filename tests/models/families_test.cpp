#include "tpkit/models/convert.hpp"

#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

constexpr Tolerance family_tolerance{.of_largest = 1e-4};

std::vector<Path> own_decoders() {
  std::vector<Path> folders;
  for (const char* name : {"mistral", "qwen2", "qwen3", "gemma3", "llama_yarn"})
    folders.push_back(fixture("families") / name);
  return folders;
}

std::vector<Path> own_hybrids() {
  std::vector<Path> folders;
  for (const char* name : {"qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss",
                           "deepseek_v3", "deepseek_v3_lite"})
    folders.push_back(fixture("hybrids") / name);
  return folders;
}

std::vector<Path> reference_decoders() {
  std::vector<Path> folders;
  for (const char* name :
       {"mistral_tiny", "qwen2_tiny", "qwen3_tiny", "gemma3_tiny", "qwen3_5_tiny",
        "qwen3_5_moe_tiny", "gemma4_tiny", "gpt_oss_tiny", "deepseek_v3_tiny"})
    folders.push_back(reference_data(name));
  return folders;
}

TensorMap tensors(const Path& folder, const std::string& name) {
  return read_safetensors(folder / (name + ".safetensors")).tensors;
}

Decoder<World> load(const Mesh<World>& mesh, const Checkpoint& checkpoint,
                    const ModelOptions& options = {}) {
  return {mesh, checkpoint, read_decoder(checkpoint, decoder_families()), options};
}

void check_answers(const Mesh<World>& mesh, const Path& folder) {
  INFO(folder.native());
  const Decoder<World> model = load(mesh, Checkpoint(folder));
  const auto inputs = inputs_from<DecoderInputs>(tensors(folder, "case"));
  const TensorMap want = tensors(folder, "expected");
  CHECK(compare(model.forward(inputs), want.at("logits"), family_tolerance));
  CHECK(compare(generate(model, inputs, {.count = want.at("greedy").size(1)}), want.at("greedy")));
}

void check_training(const Mesh<World>& mesh, const Path& folder, const BackwardOptions& options) {
  INFO(folder.native());
  const Checkpoint checkpoint(folder);
  const Decoder<World> model = load(mesh, checkpoint);
  Trainer trainer(mesh, model.parameters(), checkpoint);
  const TensorMap batch = tensors(folder, "case");
  const TensorMap want = tensors(folder, "expected");
  const Tensor& wanted_losses = want.at(want.contains("losses") ? "losses" : "adamw_losses");
  std::vector<float> losses;
  while (std::ssize(losses) < wanted_losses.size(0)) {
    losses.push_back(
        model.backward(inputs_from<DecoderInputs>(batch), batch.at("labels"), options));
    const auto is_gradient = [](const auto& named) { return named.first.starts_with("grad."); };
    if (losses.size() == 1 && std::ranges::any_of(want, is_gradient))
      check_named(mesh.world(), trainer.gradients(), want, "grad.");
    trainer.step();
  }
  CHECK(compare(from_values(losses), wanted_losses, family_tolerance));
}

void on_training_meshes(
    const std::function<void(const Mesh<World>&, const BackwardOptions&)>& check) {
  on_meshes({"tp=1", "tp=3", "sp=5", "tp=7", "tp=2,sp=2,ring=2", "dp=2,ring=3"},
            [&](const Mesh<World>& mesh) { check(mesh, {}); });
  on_meshes({"fsdp=2,tp=2", "pp=3,dp=2"},
            [&](const Mesh<World>& mesh) { check(mesh, {.microbatches = 2, .recompute = true}); });
  on_meshes({"tp=3,sp=2", "dp=2,pp=2,ring=2"}, [&](const Mesh<World>& mesh) {
    check({mesh.world(), mesh.plan(), {.exact = true}}, {});
  });
}

void check_wan(const Mesh<World>& mesh, const Path& folder, DType dtype = DType::f32,
               Tolerance allowed = family_tolerance) {
  INFO(folder.native());
  const Wan model(mesh, Checkpoint(folder), {dtype});
  CHECK(compare(model.forward(inputs_from<WanInputs>(tensors(folder, "case"))),
                tensors(folder, "expected").at("sample"), allowed));
}

/// The fixture `name` with some settings in place of its own.
Blueprint<World> altered(const std::string& name, const std::string& settings) {
  const Checkpoint stored(fixture(exists(fixture("families") / name) ? "families" : "hybrids") /
                          name);
  const Config config = Config::parse('{' + settings + '}', "config.json");
  return read_model(
      WeightSource(
          Checkpoint(stored.tensors(), config.with_defaults(detail::text_config(stored.config())))),
      families<World>());
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("each family of decoders matches transformers on every mesh") {
    const auto check = [](const Mesh<World>& mesh) {
      for (const Path& folder : own_decoders()) check_answers(mesh, folder);
    };
    on_every_mesh(check);
    on_meshes({"pp=2", "pp=4", "pp=2,tp=2,ring=2"}, check);
  }

  TEST_CASE("each family of decoders has transformers' gradients, and trains like PyTorch") {
    on_training_meshes([](const Mesh<World>& mesh, const BackwardOptions& options) {
      for (const Path& folder : own_decoders()) {
        // An exact mesh refuses the dynamic rope of this one.
        if (!mesh.options().exact || folder.filename() != "qwen2")
          check_training(mesh, folder, options);
      }
    });
  }

  TEST_CASE("each hybrid family matches transformers on every mesh") {
    const auto check = [](const Mesh<World>& mesh) {
      for (const Path& folder : own_hybrids()) check_answers(mesh, folder);
    };
    on_every_mesh(check);
    on_meshes({"pp=2", "pp=7", "pp=2,tp=2,ring=2"}, check);
  }

  TEST_CASE("each hybrid family has transformers' gradients, and trains like PyTorch") {
    on_training_meshes([](const Mesh<World>& mesh, const BackwardOptions& options) {
      for (const Path& folder : own_hybrids()) check_training(mesh, folder, options);
    });
  }

  TEST_CASE("each family of decoders takes padded and packed rows") {
    on_meshes({"tp=1", "tp=2,ring=3", "sp=2,pp=2", "dp=2,ring=2"}, [](const Mesh<World>& mesh) {
      for (const Path& folder : own_decoders()) {
        INFO(folder.native());
        const Decoder<World> model = load(mesh, Checkpoint(folder));
        const TensorMap want = tensors(folder, "expected");
        const auto padded = inputs_from<DecoderInputs>(tensors(folder, "padded_case"));
        CHECK(compare(generate(model, padded, {.count = 12}), want.at("padded_greedy")));
        const auto packed = inputs_from<DecoderInputs>(tensors(folder, "packed_case"));
        CHECK(compare(model.forward(packed), want.at("packed_logits"), family_tolerance));
        CHECK(compare(filled({}, model.loss(packed, packed.input_ids)), want.at("packed_loss"),
                      family_tolerance));
      }
    });
  }

  TEST_CASE("Wan matches diffusers on every mesh") {
    const auto check = [](const Mesh<World>& mesh) {
      for (const char* name : {"wan", "wan_times_by_token"})
        check_wan(mesh, fixture("families") / name);
    };
    on_every_mesh(check);
    on_meshes({"pp=3", "pp=2,tp=2,sp=2"}, check);
    on_meshes({"tp=2,sp=2"}, [](const Mesh<World>& mesh) {
      check_wan(mesh, fixture("families/wan"), DType::bf16, {.of_largest = 2e-2});
    });
  }

  TEST_CASE("Wan has diffusers' gradients") {
    on_training_meshes([](const Mesh<World>& mesh, const BackwardOptions& options) {
      for (const char* name : {"wan", "wan_times_by_token"}) {
        const Path folder = fixture("families") / name;
        INFO(folder.native());
        const Checkpoint checkpoint(folder);
        const Wan model(mesh, checkpoint);
        Trainer trainer(mesh, model.parameters(), checkpoint);
        const auto inputs = inputs_from<WanInputs>(tensors(folder, "case"));
        const WanLoss loss = [&](const Tensor& sample, Range rows) {
          return squared_error(mesh.device(), sample,
                               inputs.hidden_states.slice(0, rows).slice(1, {0, 2}));
        };
        const TensorMap want = tensors(folder, "expected");
        const float before = model.backward(inputs, loss, options);
        CHECK(compare(filled({}, before), want.at("loss"), family_tolerance));
        check_named(mesh.world(), trainer.gradients(), want, "grad.");
        trainer.step();
        CHECK(model.backward(inputs, loss, options) < before);
      }
    });
  }

  TEST_CASE("the reference families match on every mesh" *
            doctest::skip(without_reference_data())) {
    on_every_mesh([](const Mesh<World>& mesh) {
      for (const Path& folder : reference_decoders()) check_answers(mesh, folder);
      check_answers(mesh, reference_data("field/llama_rope_linear"));
      check_answers(mesh, reference_data("field/llama_rope_yarn"));
      check_wan(mesh, reference_data("wan_tiny"));
    });
  }

  TEST_CASE("the reference families train alike on every kind of mesh" *
            doctest::skip(without_reference_data())) {
    on_training_meshes([](const Mesh<World>& mesh, const BackwardOptions& options) {
      for (const Path& folder : reference_decoders()) check_training(mesh, folder, options);
      check_training(mesh, reference_data("field/llama_packed_rows"), options);
      check_training(mesh, reference_data("field/llama_pad_token_gradient"), options);
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a family refuses by name what it does not follow") {
    CHECK_FAILS(FileError,
                R"(model_type is "olmo"; tpkit runs llama, mistral, qwen2, qwen3, gemma3_text)",
                altered("qwen3", R"("model_type": "olmo")"));
    CHECK_FAILS(FileError, R"(_class_name is "Flux"; tpkit runs)",
                altered("wan", R"("_class_name": "Flux")"));
    for (const char* setting :
         {R"("final_logit_softcapping": 30)", R"("attn_logit_softcapping": 50)",
          R"("use_bidirectional_attention": true)", R"("hidden_activation": "mish")",
          R"("partial_rotary_factor": 0.5)", R"("layer_types": ["full_attention"])",
          R"("layer_types": ["full_attention", "chunked_attention", "full_attention"])",
          R"("rope_parameters": {"rope_theta": 5})"}) {
      const std::string key(setting + 1, std::strchr(setting + 1, '"'));
      CHECK_FAILS(FileError, (key + " is ").c_str(), altered("gemma3", setting));
    }
    CHECK_FAILS(FileError, "mrope_section is [1,1]",
                altered("qwen2", R"("rope_scaling": {"mrope_section": [1, 1]})"));
    CHECK_FAILS(FileError, "needs a sliding_window",
                altered("qwen3", R"("layer_types": ["full_attention", "sliding_attention"])"));
    CHECK_FAILS(FileError, "image_dim is 1280", altered("wan", R"("image_dim": 1280)"));
    CHECK_FAILS(FileError, R"(qk_norm is "rms_norm")", altered("wan", R"("qk_norm": "rms_norm")"));
  }

  TEST_CASE("a hybrid family refuses by name what it does not follow") {
    for (const auto& [family, setting] : std::vector<std::pair<const char*, const char*>>{
             {"qwen3_5", R"("attn_output_gate": false)"},
             {"qwen3_5", R"("linear_num_key_heads": 4)"},
             {"qwen3_5", R"("layer_types": ["sliding_attention", "full_attention"])"},
             {"qwen3_5_moe", R"("mlp_only_layers": [0])"},
             {"gemma4", R"("use_bidirectional_attention": "all")"},
             {"gemma4", R"("num_kv_shared_layers": 4)"},
             {"gemma4", R"("attn_logit_softcapping": 50)"},
             {"gemma4", R"("per_layer_config": {"0": {"head_dim": 8}})"},
             {"gemma4", R"("per_layer_config": {"4": {"intermediate_size": 8}})"},
             {"gemma4_moe", R"("top_k_experts": null)"},
             {"gpt_oss", R"("num_local_experts": 0)"},
             {"deepseek_v3", R"("scoring_func": "softmax")"},
             {"deepseek_v3", R"("n_group": 2)"},
             {"deepseek_v3", R"("topk_group": 1)"},
             {"deepseek_v3", R"("moe_layer_freq": 2)"},
             {"deepseek_v3", R"("num_key_value_heads": 1)"}}) {
      const std::string key(setting + 1, std::strchr(setting + 1, '"'));
      const auto read = [&, name = family, one = setting] { altered(name, one); };
      CHECK_FAILS(FileError, (key + " is ").c_str(), read());
    }
    for (const Path& folder : own_hybrids()) CHECK(altered(folder.filename(), "").warnings.empty());
  }

  TEST_CASE("a window that is null is none, and one that is missing is the family's") {
    CHECK(altered("mistral", R"("sliding_window": null)").sizes.windows ==
          std::vector<Index>{0, 0});
    CHECK(mistral_spec({}).span_of(0).window == 4096);
    CHECK(altered("mistral", R"("layer_types": ["full_attention", "sliding_attention"])")
              .sizes.windows == std::vector<Index>{0, 3});
  }

  TEST_CASE("unknown keys, and those that only training would miss, are told") {
    CHECK(altered("qwen3", R"("attention_dropout": 0.0, "_note": 1)").warnings.empty());
    const auto refusal = [](const char* setting) {
      return altered("qwen3", setting).decoder.value_or(DecoderSpec{}).training_refusal;
    };
    CHECK(refusal(R"("attention_dropout": 0.0)").empty());
    CHECK(Text{altered("qwen3", R"("clip_qkv": 8)").warnings.at(0)} ==
          "unknown config key clip_qkv");
    CHECK(Text{refusal(R"("attention_dropout": 0.1)")} == "attention_dropout is 0.1");
  }

  TEST_CASE("a family's statement is its file's tensors, and chooses what is quantised") {
    for (const char* name : {"mistral", "qwen2", "qwen3", "gemma3", "wan"}) {
      const Checkpoint stored(fixture("families") / name);
      const Statement statement = altered(name, "").statement;
      Schema want;
      for (const auto& [key, tensor] : stored.tensors()) want[key] = tensor.shape();
      CHECK(statement.schema() == want);

      const TemporaryFolder folder;
      const auto on_layer = [&](const ConvertedLayer& layer) {
        const bool in_block =
            layer.name.find("blocks.") == 0 || layer.name.find("model.layers.") == 0;
        CHECK(layer.error.has_value() == in_block);
        CHECK(statement.bulk_layers()(layer.name) == in_block);
      };
      convert(cpu::Device(), stored, folder / "out",
              {.to = WeightFormat::fp8, .on_layer = on_layer, .roles = statement.roles()});
    }
  }

  TEST_CASE("inputs that do not fit Wan are refused, with the numbers") {
    const Blueprint<World> wan = altered("wan", "");
    const auto with = [&](const char* name, const Tensor& value) {
      TensorMap inputs = tensors(fixture("families/wan"), "case");
      inputs[name] = value;
      return wan.check_inputs(inputs);
    };
    CHECK_FAILS(InvalidArgument, "[3, 3, 4, 3, 8], which patches of [2, 1, 3] do not tile",
                with("hidden_states", filled({3, 3, 4, 3, 8}, 0)));
    CHECK_FAILS(InvalidArgument, "timestep has shape [2], expected [3] or [3, 18]",
                with("timestep", filled({2}, 0)));
    CHECK_FAILS(InvalidArgument, "a timestep is nan", with("timestep", filled({3}, NAN)));
    CHECK_FAILS(InvalidArgument, "encoder_hidden_states has shape [3, 5, 6], expected [3, 5, 7]",
                with("encoder_hidden_states", filled({3, 5, 6}, 0)));
  }
}

}  // namespace tests
