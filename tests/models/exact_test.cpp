#include <numeric>

#include "tpkit/cpu/run.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

using detail::concat;

constexpr MeshOptions exactly{.exact = true};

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

  /// Random weights for the config, stored in a drawn format, and perhaps with an adapter.
  Blueprint<World> model_of(const std::string& settings) {
    story_ = settings;
    const Config config = Config::parse('{' + settings + '}', "the drawn config");
    const Statement statement =
        read_model(WeightSource::shapes(Checkpoint(TensorMap{}, config)), families<World>())
            .statement;
    const auto format = static_cast<WeightFormat>(seed_ % 5);
    convert(
        cpu::Device(), Checkpoint(random_weights(statement.schema(), seed_), config),
        folder_ / "model.safetensors",
        {.to = format, .dialect = Dialect::comfy, .roles = statement.roles(), .overwrite = true});
    const auto activations =
        one_of<ActivationPrecision>({ActivationPrecision::full, ActivationPrecision::quantized,
                                     ActivationPrecision::quantized, ActivationPrecision::int8});
    Checkpoint checkpoint(folder_ / "model.safetensors", {.activations = activations});
    if (between(0, 2) == 0) {
      Adapter adapter = new_adapter(statement, {.rank = between(1, 5)});
      for (auto& [name, layer] : adapter.layers) layer.up = random.normal(layer.up.shape(), 0.1);
      checkpoint = checkpoint.with(adapter);
    }
    return read_model(WeightSource(checkpoint), families<World>());
  }

  /// Holds `on_mesh`, run on a drawn mesh, to the bytes of `on_one`, run on one rank with one
  /// thread.
  void compare_runs(const Blueprint<World>& model, const Run& on_mesh, const Run& on_one) {
    const Plan plan = drawn_plan(std::ssize(model.sizes.costs));
    const auto dtype = one_of<DType>({DType::f32, DType::bf16, DType::f16});
    const auto offload = one_of<Offload>({Offload::none, Offload::none, Offload::blocks});
    const MeshOptions options{.overlap_rows = one_of<Index>({0, 2, 256}), .exact = true};
    const cpu::Isa isa = between(0, 3) == 0 ? cpu::Isa::portable : cpu::best_isa();
    const auto threads = static_cast<int>(between(1, 3));
    const ExpertOptions experts = drawn_placement(plan.mesh(), model.sizes.experts.count);
    on_ranks(plan.mesh().ranks(), [&](const World& world) {
      INFO("seed ", seed_, ", mesh ", plan.mesh(), ", ", dtype, ": ", story_);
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

  Random random;

 private:
  Plan drawn_plan(Index most_stages) {
    const auto ranks = static_cast<int>(seed_ % 9 + 1);
    std::vector<Axis> axes{{"tp", 1}, {"sp", 1}, {"ring", 1}, {"pp", 1}};
    for (int left = ranks, factor = 2; left > 1;) {
      if (left % factor != 0) {
        ++factor;
        continue;
      }
      detail::at(axes, between(0, axes[3].size * Index{factor} <= most_stages ? 3 : 2)).size *=
          factor;
      left /= factor;
    }
    if (between(0, 1) == 0) return MeshShape(axes);
    return {MeshShape(axes), to_values<double>(random.integers({ranks}, {1, 6}))};
  }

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
  std::string story_;
  TemporaryFolder folder_;
};

std::string drawn_dense_family(ExactTrial& trial) {
  return trial.one_of<std::string>(
      {R"("llama", "attention_bias": true, "mlp_bias": true)", R"("qwen2")", R"("qwen3")",
       concat(R"("mistral", "sliding_window": )", trial.between(1, 120)),
       concat(R"("gemma3_text", "sliding_window_pattern": 2, "sliding_window": )",
              trial.between(1, 40))});
}

std::string drawn_mixture(ExactTrial& trial) {
  const Index experts = trial.between(1, 11);
  const Index chosen = trial.between(1, std::min<Index>(experts, 5));
  const auto family = trial.one_of<std::string>(
      {R"("mixtral")", R"("qwen3_moe", "moe_intermediate_size": 48, "norm_topk_prob": true)",
       R"("qwen3_moe", "moe_intermediate_size": 21, "mlp_only_layers": [1])"});
  return concat(family, R"(, "num_local_experts": )", experts, R"(, "num_experts_per_tok": )",
                chosen);
}

std::string drawn_decoder(ExactTrial& trial, const std::string& family) {
  const Index kv_heads = trial.between(1, 4);
  const Index hidden = trial.between(17, 90);
  const Index head_dim = 2 * trial.between(1, 12);
  const Index heads = kv_heads * trial.between(1, 3);
  const Index features = trial.between(1, 200);
  return concat(R"("model_type": )", family, R"(, "num_hidden_layers": 2, "hidden_size": )", hidden,
                R"(, "head_dim": )", head_dim, R"(, "num_attention_heads": )", heads,
                R"(, "num_key_value_heads": )", kv_heads, R"(, "intermediate_size": )", features,
                R"(, "vocab_size": )", trial.between(5, 150));
}

/// The ids of one row, after `padding` masked tokens, and below a row of that whole length.
DecoderInputs padded_among_others(const Tensor& row, Index padding) {
  const Index length = row.size(1) + padding;
  const std::vector<Index> ids = to_values<Index>(row);
  const auto place = [&](Index i) { return i - length - padding; };
  return {
      tabulate(
          {2, length}, [&](Index i) { return place(i) < 0 ? i % 5 : detail::at(ids, place(i)); },
          DType::i64),
      tabulate({2, length}, [&](Index i) { return i < length || place(i) >= 0; }, DType::i64)};
}

void try_decoder(std::uint64_t seed, std::string (*drawn_family)(ExactTrial&)) {
  ExactTrial trial(seed);
  const Blueprint<World> blueprint = trial.model_of(drawn_decoder(trial, drawn_family(trial)));
  const Index batch = trial.between(1, 3);
  const Index length = trial.between(4, seed % 2 == 0 ? 20 : 210);
  const Tensor ids = trial.random.integers({batch, length}, {0, blueprint.sizes.vocabulary});
  const Tensor last_row = ids.slice(0, {batch - 1, batch});
  const Index prefix = trial.between(1, length - 3);
  const Index padding = trial.between(1, 100);
  const CacheOptions chunks{.chunk = trial.between(5, 60)};
  const auto whole = [&](const Decoder<World>& model) {
    const GenerateOptions sampled{.count = 3, .sampling = {.temperature = 1, .top_p = 0.8}};
    return TensorMap{{"logits", model.forward({ids})},
                     {"loss", floats({model.loss({ids}, ids)}, {1})},
                     {"sampled", generate(model, {ids.slice(1, {0, 4})}, sampled)}};
  };

  const auto on_mesh = [&](const Mesh<World>&, const AnyModel<World>& any) {
    const Decoder<World>& model = any.decoder();
    TensorMap got = whole(model);
    got["a prefix of a row alone"] = model.forward({last_row.slice(1, {0, prefix})});
    DecoderCache cache = model.cache(chunks);
    model.step({ids.slice(1, {0, prefix})}, cache);
    got["a cached chunk"] = model.forward({ids.slice(1, {prefix, length - 1})}, cache);
    got["a cached step"] = model.step({ids.slice(1, {length - 1, length})}, cache);
    cache.truncate(0);
    got["a padded row"] = model.step(padded_among_others(last_row, padding), cache).select(0, 1);
    return got;
  };
  trial.compare_runs(blueprint, on_mesh, [&](const Mesh<World>&, const AnyModel<World>& any) {
    TensorMap want = whole(any.decoder());
    const Tensor logits = want.at("logits");
    want["a prefix of a row alone"] = logits.slice(0, {batch - 1, batch}).slice(1, {0, prefix});
    want["a cached chunk"] = logits.slice(1, {prefix, length - 1});
    want["a cached step"] = logits.select(1, length - 1);
    want["a padded row"] = want["a cached step"].select(0, batch - 1);
    return want;
  });
}

void try_h3(std::uint64_t seed) {
  ExactTrial trial(seed);
  const Index hidden = trial.between(17, 70);
  const Index heads = trial.between(1, 7);
  const Blueprint<World> blueprint = trial.model_of(concat(
      R"("_class_name": "MiniMaxH3Transformer3DModel", "attention_head_dim": 16, "num_layers": 2,
      "num_refiner_layers": 1, "text_dim": 12, "freq_dim": 8, "time_embed_hidden_dim": 20,
      "time_embed_dim": 16, "rope_freq_dim": 2, "hidden_size": )",
      hidden, R"(, "num_attention_heads": )", heads, R"(, "ffn_dim": )", trial.between(1, 120)));
  const TensorMap inputs = blueprint.seeded_inputs(trial.between(8, 150), seed);
  const TensorMap request{{"prompt_embeds", trial.random.normal({1, trial.between(1, 9), 12})}};
  const auto run = [&](const Mesh<World>& mesh, const AnyModel<World>& model) {
    TensorMap all = model.forward(inputs);
    const ClipOptions clip{.size = {64, 32, 22}, .steps = 2, .seed = seed};
    all.merge(denoise(mesh.world(), model.denoiser(request, clip)).value_or(TensorMap{}));
    return all;
  };
  trial.compare_runs(blueprint, run, run);
}

void try_wan(std::uint64_t seed) {
  ExactTrial trial(seed);
  const Index heads = trial.between(1, 7);
  const Blueprint<World> blueprint = trial.model_of(
      concat(R"("_class_name": "WanTransformer3DModel", "attention_head_dim": 12, "num_layers": 2,
             "text_dim": 10, "freq_dim": 8, "num_attention_heads": )",
             heads, R"(, "ffn_dim": )", trial.between(1, 120)));
  const TensorMap inputs = blueprint.seeded_inputs(trial.between(1, 150), seed);
  const auto run = [&](const Mesh<World>&, const AnyModel<World>& model) {
    return model.forward(inputs);
  };
  trial.compare_runs(blueprint, run, run);
}

/// Calls `check` on exact meshes, written like "tp=2,sp=2".
void on_exact_meshes(const std::vector<std::string>& meshes,
                     const std::function<void(const Mesh<World>&)>& check) {
  on_meshes(meshes, [&](const Mesh<World>& mesh) { check({mesh.world(), mesh.plan(), exactly}); });
}

void check_exact_answers(const std::vector<Path>& folders) {
  on_exact_meshes({"tp=1", "tp=3,ring=2", "sp=2,pp=2,tp=2"}, [&](const Mesh<World>& mesh) {
    for (const Path& folder : folders) {
      INFO(folder.native());
      const TensorMap want = read_safetensors(folder / "expected.safetensors").tensors;
      const AnyModel model =
          read_model(WeightSource(Checkpoint(folder)), families<World>()).build(mesh, {});
      for (const auto& [name, got] :
           model.forward(read_safetensors(folder / "case.safetensors").tensors))
        CHECK(compare(got, want.at(name), {.of_largest = 1e-4}));
    }
  });
}

/// It has no `exact()` of its own, so it does not inherit the claim to be exact.
struct InexactDevice : cpu::Device {};

/// It claims to be exact, but gives products of many rows to a library.
struct FalselyExact : cpu::Device {
  FalselyExact exact() const { return *this; }
};

/// Adds from the first term to the last, which is not the order of tpkit's kernels.
void product_in_plain_order(const Tensor& out, const Tensor& x, const Tensor& weight) {
  const auto element = [&](Index i) {
    const std::vector<float> a = to_values<float>(x.select(0, i / out.size(1)));
    const std::vector<float> b = to_values<float>(weight.select(0, i % out.size(1)));
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.F);
  };
  host_copy(out, tabulate(out.shape(), element));
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("an exact decoder has the same bits on any mesh, in any batch, and from a cache") {
    for (std::uint64_t seed = 0; seed < 45; ++seed) try_decoder(seed, drawn_dense_family);
  }

  TEST_CASE("an exact mixture of experts has the same bits with any placement too") {
    for (std::uint64_t seed = 0; seed < 27; ++seed) try_decoder(seed, drawn_mixture);
  }

  TEST_CASE("exact video models and clips have the same bits on any mesh") {
    for (std::uint64_t seed = 0; seed < 18; ++seed) {
      try_h3(seed);
      try_wan(seed);
    }
  }

  TEST_CASE("exact results match transformers and diffusers") {
    check_exact_answers({fixture("llama_biased"), fixture("llama_tied"), fixture("h3_diffusers"),
                         fixture("families/gemma3"), fixture("families/mistral"),
                         fixture("families/qwen3"), fixture("families/wan"),
                         fixture("experts/qwen3_moe"), fixture("experts/mixtral_fused")});
  }

  TEST_CASE("the reference results hold on exact meshes" *
            doctest::skip(without_reference_data())) {
    std::vector<Path> folders;
    for (const char* name :
         {"h3_tiny", "h3_nvfp4", "llama_tiny", "qwen2_tiny", "qwen3_tiny", "mistral_tiny",
          "gemma3_tiny", "wan_tiny", "qwen3_moe_tiny", "mixtral_tiny"})
      folders.push_back(reference_data(name));
    check_exact_answers(folders);
  }

  TEST_CASE("on an exact mesh a backward pass has the forward loss, and one rank's gradients") {
    const Checkpoint llama(fixture("llama_biased"));
    const Checkpoint wan(fixture("families/wan"));
    const Tensor ids = Random(1).integers({2, 11}, {0, 20});
    const auto clip =
        inputs_from<WanInputs>(read_safetensors(fixture("families/wan/case.safetensors")).tensors);
    // The loss, and the gradient of a weight that every rank holds and that all else follows.
    const auto passes = [&](const Mesh<World>& mesh) {
      const auto summed = [&](const Parameters& all, const std::string& name) {
        return all_reduce(mesh.world(), std::ranges::find(all, name, &Parameter::name)->gradient());
      };
      const Decoder decoder(mesh, llama);
      const Wan video(mesh, wan);
      const float loss = decoder.backward({ids}, ids);
      CHECK(loss == decoder.loss({ids}, ids));
      const float error = video.backward(clip, [&](const Tensor& got, Range) {
        return squared_error(mesh.device(), got, host_zeros(got.shape()));
      });
      return Tensors{floats({loss, error}, {2}),
                     summed(decoder.parameters(), "model.layers.0.input_layernorm.weight"),
                     summed(video.parameters(), "patch_embedding.bias")};
    };
    on_exact_meshes({"tp=5", "tp=2,ring=3"}, [&](const Mesh<World>& mesh) {
      const Tensors got = passes(mesh);
      CHECK(same_bytes(got[0], passes({mesh.alone(), Plan(), exactly})[0]));
      const Tensors want = passes({mesh.alone(), Plan()});
      for (std::size_t i = 0; i < got.size(); ++i) CHECK(compare(got[i], want[i], near_float64));
    });
  }

  TEST_CASE("an exact mesh refuses by name what cannot be exact") {
    on_exact_meshes({"tp=2"}, [](const Mesh<World>& mesh) {
      CHECK_FAILS(InvalidArgument, "fp8_wire",
                  Mesh(mesh.world(), mesh.plan(), {.fp8_wire = true, .exact = true}));
      CHECK_FAILS(InvalidArgument, "inputs of every tp member",
                  RowParallelLinear(mesh, Linear{filled({4, 6}, 1)}, Range{0, 3}));
      const Checkpoint checkpoint(fixture("families/qwen2"));
      const Decoder model(mesh, checkpoint, read_decoder(checkpoint, decoder_families()));
      CHECK_FAILS(InvalidArgument, "cannot train on an exact mesh",
                  Trainer(mesh, model.parameters(), checkpoint));
      CHECK(model.forward({filled({1, 8}, 1, DType::i64)}).size(1) == 8);
      CHECK_FAILS(InvalidArgument, "dynamic rope cannot be exact beyond 8 positions",
                  model.forward({filled({1, 9}, 1, DType::i64)}));
    });
  }
}

TEST_CASE("an exact mesh refuses a device that does not claim to be exact") {
  const auto body = [](const auto& world) { const Mesh mesh(world, Plan(), exactly); };
  CHECK_FAILS(InvalidArgument, "capabilities() include exact",
              run_threads(std::vector<InexactDevice>(1), body));
}

TEST_CASE("conformance catches a device that claims to be exact and is not") {
  const cpu::Device device({.products = cpu::Products::library, .library = product_in_plain_order});
  CHECK_NOTHROW(detail::check_exact(device));
  CHECK_FAILS(ConformanceError, "a row of a product depends on the others",
              detail::check_exact(FalselyExact{device}));
}

TEST_CASE("a token with a scale of its own is rounded as a matrix of one row would be") {
  const cpu::Device device;
  Random random(1);
  const Tensor weight = random.normal({9, 40});
  const Tensor largest = amax(device, weight);
  const Tensor x = random.normal({4, 40});
  host_copy(x.select(0, 1), random.normal({40}, 1e-6));
  host_copy(x.select(0, 2), filled({40}, 0));
  for (const Matrix& packed : std::vector<Matrix>{
           quantize_fp8(device, weight, fp8_scale(device, largest)),
           quantize_nvfp4(device, weight, nvfp4_global_scale(device, largest, Dialect::comfy),
                          Dialect::comfy)}) {
    Linear layer{.weight = packed, .input = {.rounding = InputRounding::per_tensor}};
    Tensors alone;
    for (Index row = 0; row < 4; ++row) alone.push_back(linear(device, x.select(0, row), layer));
    layer.input.rounding = InputRounding::per_token;
    const Tensor got = linear(device, x, layer);
    for (Index row = 0; row < 4; ++row)
      CHECK(compare(got.select(0, row), detail::at(alone, row), near_float64));
  }
}

}  // namespace tests
