// A user's program against release 0.1, which touches the whole public API on the CPU. Every later
// release must compile and pass it as it is. Never edit it: add a file for what a release adds.

#include <filesystem>
#include <numeric>

#include <doctest/doctest.h>
#include <unistd.h>

#include "tpkit/all.hpp"
#include "tpkit/cpu/eigen.hpp"

namespace released_0_1 {

using namespace tpkit;
using Comm = AnyCommunicator<cpu::Device>;

inline Path fixture(const char* name) { return Path(TPKIT_FIXTURES) / name; }
inline Tensor ones(const Shape& shape) { return Random(1).normal(shape, 0, 1); }
inline float first(const Tensor& x) { return to_values<float>(x).at(0); }

struct Scratch {
  Scratch() { create_folder(path); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path, ignored); }

  Path path = std::filesystem::temp_directory_path() / ("tpkit-0.1-" + std::to_string(getpid()));
  std::error_code ignored;
};

struct OneLinear {
  static Linear weights() { return {Random(1).normal({3, 5})}; }
  static Tensor inputs() { return Random(2).normal({4, 5}); }
  static ReplicatedLinear<Comm> build(const Mesh<Comm>& mesh, const Linear& whole) {
    return {mesh, whole};
  }
  static TensorMap run(const ReplicatedLinear<Comm>& layer, const Tensor& x) {
    return {{"y", layer.forward(x)}};
  }
};

TEST_SUITE("released") {
  TEST_CASE("0.1: tensors and views") {
    std::vector<float> values(6);
    std::iota(values.begin(), values.end(), 0.F);
    const Tensor x = Tensor::borrow(values.data(), {2, 3});
    CHECK(
        (x.dtype() == DType::f32 && x.memory() == Memory::host && x.dims() == 2 && x.count() == 6));
    CHECK(
        (x.strides() == row_major_strides(x.shape()) && x.bytes() == 6 * size_of(dtype_of<float>)));
    CHECK(first(x.transpose(0, 1).slice(0, {1, 3}).select(1, 1)) == 4);
    CHECK(x.flatten(0, 1).unflatten(0, {3, 2}).with_batch().reshape({6}).is_contiguous());
    CHECK(as_span<float>(borrow(std::span(values), {3, 2})).data() == x.data<float>());
    CHECK(cpu::borrow(cpu::as_eigen<float>(x)).shape() == Shape{2, 3});
    CHECK(Rows<const float>(x)[1][2] == 5);
    const Tensor copied = host_tensor({2, 3}, DType::bf16);
    host_copy(copied, host_clone(x, DType::f16));
    CHECK(compare(copied, from_values(values, {2, 3}),
                  Tolerance{.relative = 0, .absolute = 0, .of_largest = 0}));
    CHECK((is_integer(host_zeros({1}, DType::i32).dtype()) && is_compute_type(DType::f16)));
    dispatch(DType::bf16, []<class T>(T) { CHECK(std::same_as<T, BFloat16>); });
    CHECK(Float16(1.5F) + E4M3(1.5F) + E5M2(1.5F) + E2M1(1.5F) == 6);
    CHECK_THROWS_AS(x.slice(0, {0, 3}), InvalidArgument);
  }

  TEST_CASE("0.1: partitions and plans") {
    CHECK(range_lengths(balanced_ranges(5, 2)) == std::vector<Index>{3, 2});
    CHECK(aligned_balanced_ranges(32, 2, 32, EmptyShares::allow)[1].empty());
    CHECK(total_length(weighted_ranges(9, std::vector{2.0, 1.0})) == 9);
    CHECK(indices_of(cost_balanced_ranges(std::vector{1.0, 1.0}, 2)).size() == 2);
    CHECK(intersect({0, 5}, {3, 9}) == Range{3, 5});
    CHECK(segment_tags(localize_segments(std::vector<Segment>{{0, 4, 7}}, 1, 3), 2)[1] == 7);
    CHECK(split_heads(all_heads(9, 3), std::vector{1.0, 1.0})[1].kv() == Range{1, 3});
    const Plan plan(MeshShape{Axis{"tp", 2}, Axis{"dp", 2}}, {1, 1, 1, 1});
    CHECK((plan.mesh() == MeshShape::parse("dp=2,tp=2") &&
           MeshShape::automatic(6, 56).size("tp") == 6));
    CHECK((plan.features(64)[1] == Range{32, 64} && plan.rows(3, 5) == Range{3, 5}));
    CHECK(plan.tokens(1, 5, TokenOrder::zigzag).own == Ranges{{3, 5}});
    const ModelOutline outline =
        outline_of(H3Config(), nullptr, DType::bf16, cpu::Device::weight_dtype);
    const Config json = Config::parse(R"({"num_layers": 3, "num_hidden_layers": 4})", "a name");
    CHECK((H3Config::read(json).layers == 3 && LlamaConfig::read(json).layers == 4));
    CHECK(estimate(outline, Plan(rank_meshes(outline, 2, Workload{}).at(0).mesh)).ranks.size() ==
          2);
  }

  TEST_CASE("0.1: communicators and collectives") {
    const auto body = [](const Comm& world) {
      const cpu::Device& device = world.device();
      const Tensor x = upload(device, ones({2, 4}), DType::f32);
      check_conformance(world);
      require_same(world, Facts{{"the seed", "1"}});
      CHECK(all_gather_along_dim(world, x, 0).size(0) == 4);
      CHECK(first(reduce_scatter_along_dim(world, x, -1, balanced_ranges(4, 2), Reduction::sum)) ==
            2);
      CHECK(all_to_all(world, x, 0, 1).shape() == Shape{4, 2});
      CHECK(first(broadcast(world, all_reduce(world, x, Reduction::max), 1)) == 1);
      auto sending = start_send(world, x, 1 - world.rank());
      CHECK(receive(world, 1 - world.rank()).shape() == x.shape());
      sending.wait();
      world.rank() == 0 ? send(world, x, 1)
                        : copy(device, zeros(device, x.shape()), receive(world, 0));
      const Move move{x, Layout(x.shape()), Layout(x.shape()).split(1, balanced_ranges(4, 2))};
      Pending pending(world, std::span(&move, 1), Reduction::sum, "a name", Agreement::checked);
      CHECK(compare(pending.wait()[0], redistribute(world, move)));
      barrier(world.split(0, world.rank()));

      const SequenceParallelContext context(world,
                                            SequenceShape{.tokens = 4, .heads = 2, .head_dim = 2});
      const Tensor heads = x.unflatten(1, {2, 2});
      CHECK(compare(context.heads_to_seq(context.seq_to_heads(heads, heads, heads)[0]), heads));
      CHECK(first(context.reduce_scatter_rows(context.all_gather_rows(x))) == 2);
      CHECK(context.local_token_range().size() + context.local_head_range().size() +
                context.local_head_count() ==
            4);
      const std::vector<Ranges> positions{Ranges{{0, 2}}, Ranges{{2, 4}}};
      CHECK(compare(ring_attention(world, heads, heads, heads, positions, positions).out, heads));
      CHECK(first(cross_entropy(world, x, from_values<Index>({0, 7}),
                                Range{0, 4}.shifted(4 * Index{world.rank()}))) ==
            doctest::Approx(std::log(8)));
      CHECK(check_parity(world, MeshShape{{"sp", 2}}, OneLinear{}, ParityOptions{.log = nullptr})
                .at("y"));
    };
    cpu::run_threads(2, body, CommOptions{.timeout = Seconds(100), .check_agreement = true});
    CHECK(cpu::run(1, [](const cpu::Communicator& world) { barrier(world); }) == 0);
  }

  TEST_CASE("0.1: operations and the tape") {
    const cpu::Device device(
        cpu::Options{.threads = 1, .isa = cpu::best_isa(), .products = cpu::Products::automatic});
    const Tape tape(device);
    const Tensor x = tape.watch(ones({2, 1, 4}));
    const TaggedRows zero{host_zeros({1, 4}), host_zeros({1}, DType::i64)};
    Tensor y = normalize(device, x, NormWeights{.epsilon = 0, .kind = NormKind::rms},
                         Modulation{zero, zero});
    y = activate(device, add(device, y, x, zero), Activation::relu, tape.constant(ones({2, 1, 4})));
    const Rotation rotation =
        make_rotation(device, host_zeros({2, 1}), rotary_frequencies(2, 10000));
    y = normalize_and_rotate(device, y, HeadNorm{}, rotation);
    const PartialAttention part =
        partial_attention(device, y, y, x, AttentionOptions{AttentionMask{.causal = true}});
    y = attention(device, y, y, merge_attention(device, part, part).out).reshape({2, 4});
    y = concatenate(
        device,
        {take_rows(device, y, from_values<Index>({1})), take_ranges(device, y, 0, Ranges{{0, 1}})},
        0);
    y = recompute(device, {y},
                  [&](const Tensors& in) { return linear(device, in[0], Linear{ones({1, 4})}); });
    y = record(
        contiguous(device, y.detached()), {y}, [](const Tensor& d) { return Tensors{d}; },
        IfUnused::skip);
    CHECK(
        (needs_gradient(y) && Tape::of(y) && first(squared_error(device, y, ones({2, 1}))) == 18));
    tape.backward(sum(device, cast(device, y, DType::bf16)), Pass::last);
    CHECK(first(sum(device, tape.gradient(x))) == doctest::Approx(8));
    CHECK(device.memory_stats().peak_in_use > 0);
  }

  TEST_CASE("0.1: quantised weights and files") {
    const cpu::Device device;
    const Tensor weight = ones({32, 32});
    const Nvfp4View view = quantize_nvfp4(
        device, weight, nvfp4_global_scale(device, amax(device, weight), Dialect::modelopt),
        Dialect::modelopt);
    CHECK((view.nibble_order == NibbleOrder::low_first &&
           view.scale_layout == ScaleLayout::row_major));
    CHECK(tile_scales(view.scales).shape() == nvfp4_scale_shape(32, 2, ScaleLayout::tiled));
    const Nvfp4Linear layer{view};
    CHECK(select_nvfp4_outputs(layer, {{0, 16}}).out_features() +
              slice_nvfp4_inputs(layer, 16, 32).linear.in_features() ==
          32);
    CHECK(slice_inputs(select_outputs(unfuse(layer, {16, 16})[1].select({0, 8}), {{0, 4}}), {0, 16})
              .linear.out_features() == 4);
    CHECK(first(dequantize(device, view)) == doctest::Approx(1));
    const Fp8View fp8 = quantize_fp8(
        device, weight, fp8_scale(device, GlobalScale::of(1, ScaleRule::multiplies).value));
    CHECK(first(linear(device, ones({32}), upload(device, Linear{fp8}, DType::f32))) ==
          doctest::Approx(32));

    const Scratch scratch;
    const Path file = scratch.path / "in.safetensors";
    require_writable(file);
    write_safetensors(file, {{"layers.0.weight", weight}}, Metadata{{"a", "b"}});
    CHECK(read_safetensors(file).metadata.at("a") == "b");
    const Checkpoint checkpoint(file,
                                CheckpointOptions{Dialect::comfy, ActivationPrecision::as_stored});
    CHECK_THROWS_AS(refuse_to_overwrite(file, checkpoint.files()), FileError);
    convert(device, checkpoint, scratch.path / "out.safetensors",
            ConvertOptions{.to = WeightFormat::nvfp4});
    CHECK(std::holds_alternative<Nvfp4View>(
        read_linear(Checkpoint(scratch.path / "out.safetensors"), "layers.0").weight));
    SafetensorsWriter writer(scratch.path / "more",
                             TensorSpecs{{"w", TensorSpec{DType::f32, weight.shape()}}});
    writer.write("w", checkpoint.floats("layers.0.weight", {32, 32}));
    writer.commit();
    CHECK((Config::parse(R"({"n": 2})", "a name").size("n") == 2 && is_sensitive("lm_head") &&
           !facts_of(checkpoint).empty()));
  }

  TEST_CASE("0.1: layers and models") {
    cpu::run_threads(2, [](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}},
                      MeshOptions{.overlap_rows = 1, .fp8_wire = false});
      const TokenShare tokens = mesh.tokens(3);
      const Linear square{.weight = ones({4, 4}), .bias = ones({4}), .name = "square"};
      const VocabParallelEmbedding embedding(mesh, ones({5, 4}), DType::f32, "words");
      Tensor x = embedding.forward(host_zeros({1, 3}, DType::i64), tokens);
      x = RowParallelLinear(mesh, square)
              .forward(ColumnParallelLinear(mesh, square).forward(x, tokens)[0], tokens);
      CHECK(first(own_tokens(mesh, all_tokens(mesh, x, tokens), tokens)) == 21);
      const BlockWeights weights{
          .attention_norm = NormWeights{},
          .attention = AttentionWeights{.q = square,
                                        .k = square,
                                        .v = square,
                                        .out = square,
                                        .head_dim = 2,
                                        .causal = true},
          .mlp_norm = NormWeights{.weight = ones({4})},
          .mlp = MlpWeights{
              .gate = square, .up = square, .down = square, .activation = Activation::silu}};
      KvCache cache;
      x = TransformerBlock(mesh, weights)
              .forward(x, tokens, AttentionInputs{}, BlockModulation{}, &cache);
      x = Mlp(mesh, weights.mlp)
              .forward(Attention(mesh, weights.attention)
                           .forward(Norm(mesh, weights.mlp_norm).forward(x), tokens),
                       tokens);
      const VocabParallelHead head(mesh, embedding);
      CHECK((cache.length() == 3 &&
             head.all_logits(head.forward(x, tokens), tokens).shape() == Shape{1, 3, 5}));
      CHECK(parameters_of(embedding, head).at(0).name() == "words.weight");
      const H3FinalLayer last(mesh,
                              H3FinalWeights{H3TimeWeights{.table = ones({2, 4})}, NormWeights{},
                                             Linear{ones({8, 4})}, square, square});
      CHECK(last.forward_sequence_parallel(x, tokens, std::vector{0.5F}, Segment{0, 2, 0},
                                           H3Rows({2}, {0}))
                .video.size(1) == 2);

      const Checkpoint h3_weights(fixture("h3_diffusers"));
      const H3 h3(mesh, h3_weights, H3Options{.dtype = DType::f32, .qkv_order = QkvOrder::stacked});
      CHECK((H3Config::describes(h3_weights) && h3.config().naming == H3Naming::diffusers));
      const H3Inputs inputs = H3Inputs::random(h3.config(), 9, 1);
      const H3Loss loss = [&](const H3Outputs& outputs, Range /*rows*/) {
        return sum(mesh.device(), outputs.video);
      };
      CHECK(h3.backward(inputs, loss) ==
            doctest::Approx(first(loss(h3.forward(inputs), {}))).epsilon(1e-3));

      const LlamaConfig config = LlamaConfig::read(Checkpoint(fixture("llama_tied")));
      const Checkpoint seeded(random_weights(config.schema(), 1));
      const Llama llama(mesh, seeded, config,
                        LlamaOptions{.progress = [](Index, Index) {}, .stages_per_rank = 1});
      const LlamaInputs prompt{.input_ids = Random(1).integers({1, 3}, {0, 9})};
      CHECK((llama.forward(prompt).size(2) == config.vocabulary &&
             llama.generate(prompt, 2).size(1) == 2));
      CHECK((llama.loss(prompt, prompt.input_ids) > 0 &&
             unused_tensors(seeded, config.schema()).empty()));
    });
  }

  TEST_CASE("0.1: training, from snapshots of format version 1") {
    const Scratch scratch;
    cpu::run_threads(2, [&](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"fsdp", 2}});
      const Checkpoint weights(fixture("snapshot_v1"));
      const Llama model(mesh, weights, {.dtype = DType::bf16});
      const Snapshot snapshot(fixture("snapshot_v1/fp8"));
      const SnapshotHeader& header = snapshot.header();
      CHECK(header.fp8 == Fp8Recipe{.history = 1024, .rule = AmaxRule::max, .margin = 0});
      Trainer trainer(mesh, model.parameters(), weights,
                      TrainerOptions{.adamw = AdamW{.learning_rate = header.adamw.learning_rate},
                                     .max_gradient_norm = header.max_gradient_norm,
                                     .fp8 = Fp8Options{}});
      trainer.resume(snapshot);
      trainer.save(scratch.path);
      CHECK(Snapshot(scratch.path).tensors().size() == snapshot.tensors().size());
      const Snapshot again(scratch.path);
      for (const auto& [name, tensor] : snapshot.tensors())
        CHECK(compare(again.tensors().at(name), tensor));

      const Tensor ids =
          read_safetensors(fixture("snapshot_v1/case.safetensors")).tensors.at("input_ids");
      start_profile(world);
      CHECK(model.backward({ids}, ids, BackwardOptions{.microbatches = 2, .recompute = true}) < 3);
      CHECK(
          (trainer.gradient_norm() > 0 && trainer.gradients().size() == trainer.weights().size()));
      trainer.step(0.01);
      trainer.clear_gradients();
      write_profile(world, scratch.path / "trace.json");
      trainer.export_weights(scratch.path, weights, DType::bf16);
      CHECK((trainer.steps() == 3 && !trainer.fp8_state().empty() &&
             Checkpoint(scratch.path).contains(trainer.names().at(0))));
    });
    const DelayedScales scales(cpu::Device(), 1, DType::e4m3, {.history = 2});
    scales.update(cpu::Device());
    CHECK(first(scales.scales()) + first(scales.history()) == 1);
  }

  TEST_CASE("0.1: pipelines") {
    cpu::run_threads(2, [](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"pp", 2}});
      const Parameter gain(mesh, ones({1, 2}), ParameterShare{"gain", {1, 2}, 0, {{0, 1}}},
                           DType::f32);
      const auto scaled = [=](const Tensor& x) {
        return linear(mesh.device(), x, Linear{gain.value(x)});
      };
      const Unit a = Unit::leaf(
          "a", [=] { return Module(scaled, {gain}); }, UnitOptions{.cost = 2, .outputs = 1});
      const Unit b = Unit::function("b", [](const Tensor& x) { return x; });
      const Unit model = Unit::composite("model", {a, b}, [=](const Value& x) { return b(a(x)); });
      const Tensors example{ones({4, 2})};
      const Trace traced = trace(model, example, {"a"});
      const PipelinePlan plan = split(traced, {Cut::after("a")});
      CHECK(plan.stages.size() + split_by_cost(traced, 2).stages.size() +
                split_by_hand({a, b}, example).stages.size() ==
            6);
      const PipelineOptions options{
          .schedule = ScheduleKind::gpipe,
          .loss = [&](const Tensors& out, const Tensors&) { return sum(mesh.device(), out[0]); },
          .scale_gradients = false,
          .keep_outputs = true};
      const PipelineResult result = Pipeline(mesh, plan).step(split_batch(example, {}, 2), options);
      CHECK(first(world.rank() == 0 ? gain.gradient() : result.losses.at(1)) == 4);

      const auto forward = [](int stage) {
        return std::vector{Action{Action::Kind::compute, Direction::forward, stage, 0}};
      };
      const Schedule schedule = with_transfers(Schedule{2, 1, {forward(0), forward(1)}});
      CHECK(schedule.actions == make_schedule(ScheduleKind::forward_only, 2, 2, 1).actions);
      CHECK(Timeline(schedule).idle_fraction() == 0.5);
      run_schedule(mesh.pp(), schedule,
                   [](int, Index, const Tensors& inputs, const Tape&) { return inputs; });
    });
  }
}

}  // namespace released_0_1
