#include <numeric>

#include "tpkit/cpu/run.hpp"
#include "tpkit/testing/conformance.hpp"

#include "support/exact_trial.hpp"

namespace tests {
namespace {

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
  const Blueprint<World> blueprint = trial.model_of(drawn_h3(trial));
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
  const Blueprint<World> blueprint = trial.model_of(drawn_wan(trial));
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

  TEST_CASE("exact hybrid families have the same bits too") {
    for (std::uint64_t seed = 0; seed < 36; ++seed) try_decoder(seed, drawn_hybrid);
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
