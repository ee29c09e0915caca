// A user's program against release 0.2, which touches what that release added for models. Every
// later release must compile and pass it as it is. Never edit it: add a file for what a release
// adds.

#include "tpkit/model/adapters.hpp"
#include "tpkit/model/any_model.hpp"
#include "tpkit/model/decoder.hpp"
#include "tpkit/model/decoder_cache.hpp"
#include "tpkit/model/decoder_inputs.hpp"
#include "tpkit/model/decoder_spec.hpp"
#include "tpkit/model/denoising.hpp"
#include "tpkit/model/experts_spec.hpp"
#include "tpkit/model/family.hpp"
#include "tpkit/model/generation.hpp"
#include "tpkit/model/input_checks.hpp"
#include "tpkit/model/layer_specs.hpp"
#include "tpkit/model/named_inputs.hpp"
#include "tpkit/model/offload.hpp"
#include "tpkit/model/outline.hpp"
#include "tpkit/model/patches.hpp"
#include "tpkit/model/pieces.hpp"
#include "tpkit/model/rope.hpp"
#include "tpkit/model/sampling.hpp"
#include "tpkit/model/schema.hpp"
#include "tpkit/model/sinusoids.hpp"
#include "tpkit/model/stages.hpp"
#include "tpkit/model/statement.hpp"
#include "tpkit/model/timesteps.hpp"
#include "tpkit/model/weight_source.hpp"
#include "tpkit/models/families.hpp"
#include "tpkit/models/gemma3.hpp"
#include "tpkit/models/h3/clip.hpp"
#include "tpkit/models/h3/config.hpp"
#include "tpkit/models/h3/final_layer.hpp"
#include "tpkit/models/h3/inputs.hpp"
#include "tpkit/models/h3/request.hpp"
#include "tpkit/models/h3/time_embedding.hpp"
#include "tpkit/models/llama_like.hpp"
#include "tpkit/models/mistral.hpp"
#include "tpkit/models/mixtures.hpp"
#include "tpkit/models/qwen.hpp"
#include "tpkit/models/wan.hpp"
#include "tpkit/models/wan_config.hpp"
#include "tpkit/planning/cost_model.hpp"
#include "tpkit/planning/costs.hpp"

#include "api_0_2.hpp"

namespace released_0_2 {

/// GPT-2, written out as data.
inline DecoderSpec own_gpt2(const Config& config) {
  const Index hidden = config.size("n_embd").value_or(0);
  const Index heads = config.size("n_head").value_or(1);
  DecoderSpec spec{.vocabulary = config.size("vocab_size").value_or(0),
                   .hidden = hidden,
                   .layers = config.size("n_layer").value_or(0)};
  spec.names = DecoderSpec::Names{.prefix = "transformer.",
                                  .embedding = "wte",
                                  .positions = "wpe",
                                  .blocks = "h.",
                                  .final_norm = "ln_f",
                                  .head = "lm_head",
                                  .before_attention = "ln_1",
                                  .after_attention = "",
                                  .before_mlp = "ln_2",
                                  .after_mlp = ""};
  spec.norm = NormSpec{.kind = NormKind::layer, .epsilon = 1e-5F, .bias = true, .gain_offset = 0};
  spec.attention = AttentionSpec{.heads = heads,
                                 .kv_heads = heads,
                                 .head_dim = hidden / heads,
                                 .qkv = std::vector<std::string>{"attn.c_attn"},
                                 .out = "attn.c_proj",
                                 .qkv_bias = true,
                                 .out_bias = true,
                                 .order = QkvOrder::stacked,
                                 .transposed = true};
  spec.mlp = MlpSpec{.features = config.size("n_inner").value_or(4 * hidden),
                     .up = "mlp.c_fc",
                     .down = "mlp.c_proj",
                     .bias = true,
                     .activation = read_activation(config, "activation_function", "gelu_new"),
                     .transposed = true};
  spec.span = AttentionSpan{.window = 0, .rope = Rope{}};
  spec.positions = config.size("n_positions").value_or(0);
  spec.tied = true;
  return spec;
}

/// A model that is no decoder: three linears in a row.
struct Chain {
  struct Inputs {
    Tensor x{};

    static InputNames<Inputs> names() { return {InputName<Inputs>{"x", &Inputs::x, false}}; }
    static Inputs random(const Chain& /*config*/, Index tokens, std::uint64_t seed) {
      return {Random(seed).normal({tokens, 2})};
    }
    Index checked_tokens(const Chain& /*config*/) const {
      const Index tokens = checked_floats(x, {-1, 2}, "x", "[tokens, 2]")[0];
      if (tokens == 0) refuse_input("x has ", tokens, " tokens");
      return tokens;
    }
  };

  std::vector<Linear> weights(const WeightSource& source) const {
    std::vector<Linear> all;
    for (Index index = 0; index < 3; ++index)
      all.push_back(source.block("links.", index).linear("mix", {2, 2}, LinearUse{.bias = false}));
    return all;
  }
  ModelOutline sizes() const { return {.hidden = 2, .costs = piece_costs(0, 3, 1, 0)}; }
};

TEST_SUITE("released") {
  TEST_CASE("0.2: generation, caches and sampling") {
    cpu::run_threads(2, [](const Comm& world) {
      const Checkpoint checkpoint(fixture("families/mistral"));
      const Decoder<Comm> model = decoder_of(Mesh(world, MeshShape{{"tp", 2}}), checkpoint);
      const TensorMap want = stored("families/mistral/expected");
      const auto prompt = inputs_from<DecoderInputs>(stored("families/mistral/case"));
      CHECK((prompt.checked_shape(model.spec()) == Shape{3, 11} && model.dtype() == DType::f32));
      CHECK(near(model.forward(prompt.slice({0, 1})), want.at("logits").slice(0, {0, 1})));

      int steps = 0;
      const GenerateOptions options{
          .count = 3,
          .sampling = Sampling{.temperature = 0, .top_k = 0, .top_p = 1, .seed = 0},
          .end = EndIds::read(checkpoint),
          .on_step = [&](const Tensor& /*ids*/) { ++steps; },
          .on_prompt_logits = [&](const Tensor& logits) { CHECK(near(logits, want.at("logits"))); },
          .progress = {}};
      CHECK(compare(generate(model, prompt, options), want.at("greedy").slice(1, {0, 3})));
      CHECK((steps == 3 && EndIds{.ids = Indices{5}, .padding = 0}.contains(5)));

      DecoderCache cache = model.cache(CacheOptions{.rewind = 11, .chunk = 4});
      CHECK(near(model.forward(prompt, cache), want.at("logits")));
      CHECK((cache.length() == 11 && cache.next_positions() == Indices{11, 11, 11}));
      cache.truncate(cache.earliest_cut());
      const Tensor logits = model.step(prompt, cache);
      CHECK(near(logits, want.at("logits").select(1, 10)));
      const Sampling sampling{.temperature = 0.8, .top_k = 5, .top_p = 0.9, .seed = 7};
      const Tensor drawn = choose_words(world.device(), logits, sampling, cache.next_positions());
      cache.truncate(10);
      CHECK(compare(model.next({prompt.input_ids.slice(1, {10, 11})}, cache, sampling), drawn));
    });
  }

  TEST_CASE("0.2: families, and one of a user's own") {
    const Config none;
    CHECK((llama_spec(none).layers == 32 && mistral_spec(none).span_of(0).window == 4096));
    CHECK((qwen2_spec(none).attention.qkv_bias && !qwen3_spec(none).attention.head_norms.empty()));
    CHECK((gemma3_spec(none).norm.gain_offset == 1 && gemma3_spec(none).is_local(0)));
    CHECK((mixtral_spec(none).has_experts(0) && qwen3_moe_spec(none).experts.chosen == 8));
    const Config config = none.with_defaults(R"({"rope_theta": 100, "ids": [1, 2], "a": "b"})");
    CHECK(config.numbers("ids") == std::vector{1.0, 2.0});
    CHECK((config.sizes("ids") == Indices{1, 2} && config.texts("a").at(0) == "b" &&
           config.keys_besides({"ids", "rope_theta"}) == std::vector<std::string>{"a"}));
    DecoderSpec relative = llama_like(config);
    relative.span.rope = read_rope(config, 4);
    use_windows(relative, config, 7, [](Index block) { return block == 1; });
    CHECK((relative.span_of(1).window == 7 && relative.span_of(0).window == 0));
    CHECK((relative.span.rope == Rope::read(none, none, 4, 100) &&
           relative.span.rope.scaling == RopeScaling{.magnitude = 1, .growth = 0, .length = 0}));
    CHECK(relative.span.rope.frequencies.at(1) == doctest::Approx(0.1));

    cpu::run_threads(2, [](const Comm& world) {
      const Checkpoint checkpoint(fixture("gpt2"));
      const DecoderFamily gpt2{.name = "gpt2", .title = "GPT-2", .spec = own_gpt2};
      std::vector<Family<Comm>> known = families<Comm>();
      CHECK(find_family(checkpoint, known) == nullptr);
      known.push_back(family_of<Comm>(gpt2));
      const Blueprint<Comm> blueprint = read_model(WeightSource(checkpoint), known);
      const DecoderWeights weights = gpt2.read(checkpoint).weights(WeightSource(checkpoint));
      CHECK((blueprint.title == "GPT-2" && blueprint.decoder && !blueprint.clips && !weights.head));

      const AnyModel<Comm> model = blueprint.build(Mesh(world, MeshShape{{"sp", 2}}), {});
      const TensorMap inputs = stored("gpt2/case");
      CHECK(near(model.forward(inputs).at("logits"), inputs.at("logits")));
      const RankShare share = model.share(8);
      CHECK((share.tokens == 4 && share.blocks == std::ssize(weights.blocks)));
      CHECK(model.parameters().size() == model.decoder().parameters().size());
      const CheckedInputs checked = blueprint.check_inputs(blueprint.seeded_inputs(5, 1));
      CHECK((checked.tokens == 5 && checked.warnings.empty()));
    });
  }

  TEST_CASE("0.2: weight sources, statements and plans") {
    const WeightSource source = WeightSource::shapes();
    source.set_aliases(LayerAliases{{"a", LayerAlias{"b", 1, Ranges{{0, 1}}, Ranges{{0, 1}}}}});
    source.embedding("words", {5, 2});
    source.under("last.").for_piece(StatedWeight::every_piece).tensor("gain", {2}, WeightCut::none);
    source.block("blocks.", 0).of_experts().stack("all", {3, 2, 2});
    source.require_nothing_left();
    const Statement& statement = source.statement();
    CHECK((statement.schema().at("last.gain") == Shape{2} && source.full_name("a") == "a"));
    CHECK((statement.roles().at("words.weight") == WeightRole::sensitive &&
           statement.weights.at(2).cut == WeightCut::experts));
    CHECK(source.afresh().statement().weights.empty());
    CHECK_THROWS_AS(require_blocks(source.checkpoint(), 1001), FileError);

    const ModelSummary model = read_model(
        WeightSource::shapes(Checkpoint(fixture("experts/qwen3_moe"))), families<Comm>());
    const auto cost_of = [&](const Statement& weights, bool offload) {
      const ModelOutline outline =
          outline_of(model.sizes, weights, DType::f32, cpu::Device::weight_dtype);
      const Workload work{.tokens = 8,
                          .context = 1,
                          .steps = 0,
                          .keyframes = false,
                          .offload = offload,
                          .fetch = 1e9,
                          .exact = false,
                          .ranks_per_host = 1,
                          .network = 1e9,
                          .experts = ExpertOptions{}};
      return estimate(outline, Plan(MeshShape{{"tp", 2}}), work).ranks.at(0);
    };
    const RankCost cost = cost_of(model.statement, false);
    CHECK((model.sizes.experts.count == 7 && cost.experts == 4 && cost.modulation_bytes == 0));
    CHECK((cost.sent_to_other_hosts == cost.sent_per_block && cost.messages_per_block > 0));
    CHECK(cost_of(model.statement, true).weight_bytes < cost.weight_bytes);
    CHECK(cost_of(with_bulk_weights(model.statement, DType::i8), false).weight_bytes <
          cost.weight_bytes);
  }

  TEST_CASE("0.2: a model of a user's own, in stages") {
    const ModelSummary summary = describe<Chain::Inputs>("Chain", Chain{}, WeightSource::shapes());
    CHECK(summary.check_inputs(summary.seeded_inputs(4, 1)).tokens == 4);
    CHECK(summary.statement.bulk_layers()("links.2.mix"));
    CHECK(checked_indices(from_values<Index>({1, 2}), {2}, {0, 3}, "ids") == Indices{1, 2});
    TensorMap tensors;
    for (const auto& [name, shape] : summary.statement.schema()) tensors[name] = ones(shape);

    cpu::run_threads(2, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"pp", 2}});
      const Checkpoint checkpoint(tensors);
      const std::vector<Linear> links = Chain{}.weights(WeightSource(checkpoint));
      const Stages stages(mesh, Chain{}.sizes().costs, 1, Offload::none);
      const BlockStore<ReplicatedLinear<Comm>> blocks =
          stages.own_blocks(checkpoint, {}, [mesh, links](Index index) {
            return ReplicatedLinear(mesh, links.at(static_cast<std::size_t>(index)));
          });
      CHECK(blocks.numbers().size() == blocks.resident().size());
      const auto input = stages.holds_input() ? std::optional(ones({1, 2})) : std::nullopt;
      const Stages<Comm>::Forward run = [&](const StageWork& work, Tensors x) {
        if (work.input) x = {work.tape.constant(held(input))};
        x = stages.through_blocks(work, std::move(x), [blocks](Index index, const Tensors& in) {
          return blocks.use(index)->forward(in[0]);
        });
        return work.output ? Tensors{stages.term_of(sum(mesh.device(), x[0]))} : x;
      };
      CHECK(first(stages.from_output(stages.forward(run), 0, {}, DType::f32)) == 16);
      CHECK(stages.loss(1, BackwardOptions{}, run) == 16);
      CHECK(first(blocks.parameters().at(0).gradient()) == 4);
      CHECK(stages.holds_output() == (world.rank() == 1));
    });
  }

  TEST_CASE("0.2: offloading, and exact meshes") {
    cpu::run_threads(3, [](const Comm& world) {
      const Checkpoint checkpoint(fixture("families/gemma3"));
      const auto inputs = inputs_from<DecoderInputs>(stored("families/gemma3/case"));
      const Mesh mesh(world, MeshShape{{"tp", 3}}, MeshOptions{.exact = true});
      const Decoder<Comm> model = decoder_of(mesh, checkpoint,
                                             ModelOptions{.dtype = DType::f32,
                                                          .progress = {},
                                                          .stages_per_rank = 1,
                                                          .offload = Offload::blocks});
      CHECK((model.blocks().empty() && model.block_store().numbers() == Indices{0, 1, 2}));
      const Tensor logits = model.forward(inputs);
      CHECK(near(logits, stored("families/gemma3/expected").at("logits")));
      const Mesh one(mesh.alone(), MeshShape(), mesh.options());
      CHECK(compare(logits, decoder_of(one, checkpoint).forward(inputs), Tolerance{}));
    });
  }

  TEST_CASE("0.2: a model with experts") {
    cpu::run_threads(2, [](const Comm& world) {
      Index layers_seen = 0;
      ModelOptions options;
      options.experts.over = {"sp"};
      options.experts.placement = ExpertPlacement{std::vector{1, 0, 0, 1, 0, 0, 0}};
      options.experts.on_loads = [&](const Indices& loads) {
        CHECK(loads.at(0) + loads.at(1) == 3 * 11 * 3);
        ++layers_seen;
      };
      const Decoder<Comm> model = decoder_of(Mesh(world, MeshShape{{"sp", 2}}),
                                             Checkpoint(fixture("experts/qwen3_moe")), options);
      const TensorMap batch = stored("experts/qwen3_moe/case");
      const DecoderInputs inputs{.input_ids = batch.at("input_ids")};
      const float loss = model.loss(inputs, batch.at("labels"));
      CHECK(loss == doctest::Approx(first(stored("experts/qwen3_moe/expected").at("loss"))));
      CHECK(layers_seen == std::ssize(model.experts_block_store().numbers()));
      CHECK(model.backward(inputs, batch.at("labels"), BackwardOptions{.balance_loss = 1}) > loss);
    });
  }

  TEST_CASE("0.2: clips") {
    const ClipOptions options{.size = ClipSize{.width = 64, .height = 96, .frames = 5},
                              .steps = 3,
                              .video_shift = 12,
                              .audio_shift = {},
                              .seed = 0};
    CHECK(flow_sigmas(2, 3) == Floats{1, 0.75F, 0});
    const H3Clip clip(options.size, 7, H3Clip::Keyframes{.first = false, .last = false});
    CHECK((clip.grid() == Shape{2, 6, 4} && clip.audio_length() == 8 && clip.keyframes().empty()));
    CHECK((clip.text() == Range{0, 7} && clip.audio() == Range{7, 23} &&
           clip.video() == Range{23, 35} && clip.positions().shape() == Shape{clip.tokens(), 3}));

    cpu::run_threads(2, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"sp", 2}});
      const Checkpoint checkpoint(fixture("h3_diffusers"));
      const TensorMap named = stored("h3_clips/text");
      const TensorMap want = stored("h3_clips/expected");
      const H3Request request = H3Request::from(named);
      CHECK(compare(H3Clip::from_rows(H3Clip::to_rows(request.latents), request.latents.shape()),
                    request.latents));
      const H3 h3(mesh, checkpoint, H3Options{.offload = Offload::used_once});
      const Denoiser own = h3.denoiser(request, options.size, H3Schedule::of(options), 0);
      Tensors latents = own.noise;
      CHECK(own.velocities(latents, 0).size() == own.streams.size());
      for (Index step = 0; step < own.steps(); ++step)
        latents = euler_step(mesh.device(), own, latents, step);
      CHECK(near(own.gather(latents).at("latents"), want.at("text.latents")));

      const Blueprint<Comm> blueprint = read_model(WeightSource(checkpoint), families<Comm>());
      const ClipSummary clips = blueprint.clips.value_or(ClipSummary{});
      CHECK((clips.check_request(named, options).tokens == 35 &&
             clips.check_size(options.size, 7, 0).tokens == 35));
      const Denoiser denoiser = blueprint.build(mesh, {}).denoiser(named, options);
      CHECK(near(denoise(world, denoiser).value_or(TensorMap{}).at("audio_latents"),
                 want.at("text.audio_latents")));
      const StepCallback cancel = [](Index done, Index /*total*/) { return done < 1; };
      CHECK(!denoise(world, denoiser, cancel));
    });
  }

  TEST_CASE("0.2: Wan, and what video models are made of") {
    cpu::run_threads(2, [](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      const Checkpoint checkpoint(fixture("families/wan"));
      const Wan wan(mesh, checkpoint, ModelOptions{});
      const auto inputs = inputs_from<WanInputs>(stored("families/wan/case"));
      const Tensor want = stored("families/wan/expected").at("sample");
      CHECK(near(wan.forward(inputs), want));
      CHECK(wan.config().hidden() == WanConfig::read(checkpoint).hidden());
      const WanLoss loss = [&](const Tensor& sample, Range /*rows*/) {
        return sum(mesh.device(), sample);
      };
      CHECK(wan.backward(inputs.slice({0, 1}), loss) ==
            doctest::Approx(first(loss(want.slice(0, {0, 1}), {}))).epsilon(1e-3));

      const Tensor video = Random(1).normal({1, 1, 1, 2, 4});
      const Tensor patches = to_patches(video, {1, 2, 2}, Ranges{{0, 2}});
      CHECK(compare(from_patches(mesh.device(), patches, {1, 1, 2}, {1, 2, 2}), video));
      const Rotation rotation = grid_rotation(mesh.device(), {1, 1, 2}, Ranges{{1, 2}}, {0, 0, 1},
                                              10, Pairing::neighbours);
      CHECK(first(rotation.cos) == doctest::Approx(std::cos(1.0)));
      CHECK(to_values<float>(sinusoids(Floats{0}, 2)) == Floats{1, 0});
      const Timesteps times = distinct_timesteps(from_values(Floats{7, 3}), 2, mesh.tokens(2));
      CHECK((times.values == Floats{3, 7} && to_values<Index>(times.tags) == Indices{1, 0}));
    });
  }
}

}  // namespace released_0_2
