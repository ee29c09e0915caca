// As api_0_2.cpp, for operations, layers, weight formats, devices and transports. Never edit it.

#include "tpkit/core/backward.hpp"
#include "tpkit/cpu/options.hpp"
#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/cross_attention.hpp"
#include "tpkit/layers/expert_group.hpp"
#include "tpkit/layers/expert_share.hpp"
#include "tpkit/layers/experts.hpp"
#include "tpkit/ops/dispatch.hpp"
#include "tpkit/ops/input_norm.hpp"
#include "tpkit/ops/softmax.hpp"
#include "tpkit/ops/top_k.hpp"
#include "tpkit/partition/experts.hpp"
#include "tpkit/quant/hadamard.hpp"
#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/low_rank.hpp"
#include "tpkit/quant/quantize_scaled.hpp"
#include "tpkit/quant/scaled.hpp"
#include "tpkit/quant/weight_role.hpp"

#include "api_0_2.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace released_0_2 {

/// A device of a user's, which inherits no claim.
struct ModestDevice : cpu::Device {};
static_assert(Device<ModestDevice> && !WindowedDevice<ModestDevice> &&
              !WideningDevice<ModestDevice> && !FusingDevice<ModestDevice> &&
              !PrefetchingDevice<ModestDevice> && !ExactDevice<ModestDevice>);

/// One that makes every claim.
struct AbleDevice : cpu::Device {
  using Windowed = AbleDevice;
  using Widening = AbleDevice;
  using Fusing = AbleDevice;
  using Prefetching = AbleDevice;
  using Exact = AbleDevice;

  void matmul_each(const AnyMatrix& x, std::span<const WeightedOutput> outputs, bool int8) const {
    cpu::Device::matmul_each(x, outputs, int8);
  }
  std::optional<AnyMatrix> quantize_normed(const Tensor& /*x*/, const NormWeights& /*norm*/,
                                           const Modulation& /*modulation*/,
                                           const Linear& /*layer*/) const {
    return {};
  }
  std::function<void()> prefetch(const std::function<void()>& uploads) const {
    return cpu::Device::prefetch(uploads);
  }
  AbleDevice exact() const { return {cpu::Device::exact()}; }
};
static_assert(WindowedDevice<AbleDevice> && WideningDevice<AbleDevice> &&
              NormFusingDevice<AbleDevice> && PrefetchingDevice<AbleDevice> &&
              ExactDevice<AbleDevice>);

/// A window in which the ranks never meet, so that all goes by messages.
struct LonelyWindow : SharedWindow {
  Index box_bytes() const override { return std::ssize(box); }
  std::byte* outbox(int /*peer*/) override { return box.data(); }
  std::byte* inbox(int /*peer*/) override { return box.data(); }
  bool try_meet() override {
    ++tries;
    return false;
  }
  void meet() override { throw CommError("no meeting took place"); }

  int tries = 0;
  alignas(64) std::array<std::byte, 1024> box{};
};

/// A transport of a user's, with both optional capabilities.
struct AbleTransport {
  using Device = cpu::Device;
  using Messages = std::span<const Message>;

  int rank() const { return main.rank(); }
  int size() const { return main.size(); }
  const Device& device() const { return main.device(); }
  auto exchange(Messages sends, Messages receives) const { return main.exchange(sends, receives); }
  auto exchange_aside(Messages sends, Messages receives) const {
    return side.exchange(sends, receives);
  }
  SharedWindow* window() const { return shared; }
  AbleTransport split(int color, int key) const {
    return {main.split(color, key), side.split(color, key), nullptr};
  }
  void abort(const std::string& reason) const { main.abort(reason); }

  Comm main;
  Comm side;
  SharedWindow* shared;
};
static_assert(BypassingCommunicator<AbleTransport> && SharingCommunicator<AbleTransport>);

/// A layer of a user's, for either place in a block.
struct Echo {
  Tensor forward(const Tensor& x, const TokenShare& /*tokens*/, const AttentionInputs& /*in*/ = {},
                 KvCache* /*cache*/ = nullptr) const {
    return x;
  }
  Parameters parameters() const { return {}; }
};
static_assert(Mixer<Echo> && FeedForward<Echo>);

#ifdef TPKIT_HAS_MPI
static_assert(std::same_as<decltype(mpi::Options::shared_bytes), Index>);
#endif

TEST_SUITE("released") {
  TEST_CASE("0.2: the optional capabilities of devices and transports") {
    const AbleDevice device{cpu::Device(cpu::Options{.threads = 1, .dot_instructions = false})};
    Tensor weight;
    device.prefetch([&] { weight = upload(device, ones({2, 4})); })();
    const WeightedOutput product{.out = device.empty({1, 2}), .weight = weight, .bias = ones({2})};
    device.exact().matmul_each(ones({1, 4}), {&product, 1}, false);
    CHECK(first(product.out) == 5);

    cpu::run_threads(2, [](const Comm& world) {
      LonelyWindow window;
      const AbleTransport comm{world, world.split(0, world.rank()), &window};
      const int other = 1 - comm.rank();
      auto sending = start_send(comm, from_values(Indices{comm.rank()}), other);
      CHECK(to_values<int>(receive(comm, other)).at(0) == other);
      sending.wait();
      CHECK(send_and_receive(comm, ones({comm.rank() + 1}), other, other).count() == other + 1);
      require_same(comm, Facts{{"the seed", "1"}});
      CHECK(window.tries > 0);
    });
  }

  TEST_CASE("0.2: instruction sets, and portions of heads") {
    CHECK(cpu::usable_isas().back() == cpu::best_isa());
    CHECK(cpu::usable_isas().front() != cpu::Isa::neon);
    CHECK(all_heads(9, 3).portion(1, 3).query == Range{3, 6});
  }

  TEST_CASE("0.2: operations") {
    const cpu::Device device;
    const TopK best = top_k(device, softmax(device, from_values(Floats{0, 0, std::log(2.F)})), 2);
    CHECK(to_values<Index>(best.indices) == Indices{2, 0});
    CHECK(first(best.values) == doctest::Approx(0.5));
    const Tensor values = from_values(Floats{1, 3, 5}, {3, 1, 1});
    const AttentionMask mask{.causal = true, .window = 2};
    CHECK(near(attention(device, ones({3, 1, 1}), ones({3, 1, 1}), values, {.mask = mask}),
               from_values(Floats{1, 2, 4}, {3, 1, 1})));
    const NormWeights norm{.weight = ones({2}), .epsilon = 0, .gain_offset = 1};
    CHECK(first(normalize(device, ones({1, 2}), norm)) == 2);
    CHECK(first(rotation_by(device, host_zeros({1, 1}), 3, Pairing::halves).cos) == 3);

    KvCache cache(/*rewind*/ 1);
    for (int step = 0; step < 5; ++step)
      cache.append(device, ones({1, 1, 1, 2}), ones({1, 1, 1, 2}), Ranges{{0, 1}}, 1, /*window*/ 2);
    cache.truncate(cache.earliest_cut());
    CHECK(cache.length() == 3);
  }

  TEST_CASE("0.2: weights in 8 bits, rotated inputs and low-rank updates") {
    const cpu::Device device;
    const ScaledView rows =
        quantize_rows(device, from_values(Floats{127, 2, 254, 4}, {2, 2}), DType::i8);
    CHECK((to_values<float>(rows.scales.values) == Floats{1, 2} && rows.source == DType::f32));
    CHECK(to_values<float>(dequantize(device, rows)) == Floats{127, 2, 254, 4});
    CHECK(to_values<float>(hadamard(device, from_values(Floats{2, 0, 0, 0}), 4)) ==
          Floats{1, 1, 1, -1});
    CHECK(to_values<float>(round_to_int8(device, from_values(Floats{127, 2.25F}))) ==
          Floats{127, 2});

    Linear layer{.weight = host_clone(ones({2, 4}), DType::e4m3),
                 .int8_inputs = false,
                 .weight_scales = BlockScales{.values = from_values(Floats{1, 3}, {1, 2}),
                                              .rows = 2,
                                              .columns = 2,
                                              .first_column = {}},
                 .input_rotation = 4,
                 .scale_each_token = false};
    layer.adapters.push_back(LowRank{.down = ones({1, 4}),
                                     .up = ones({1, 1}),
                                     .scale = 0.5F,
                                     .outputs = Ranges{{1, 2}},
                                     .rows = Ranges{{0, 1}},
                                     .name = "update"});
    const AnyMatrix weight = weight_of(layer);
    CHECK(to_values<float>(dequantize(device, weight)) == Floats{1, 1, 3, 3, 1, 1, 3, 3});
    const Tensor x = from_values(Floats{2, 0, 0, 0});
    CHECK(to_values<float>(linear(device, x, upload(device, layer, DType::f32))) == Floats{2, 3});
    CHECK(layer.input_alignment() == 4);
  }

  TEST_CASE("0.2: experts, with dispatch and combine") {
    CHECK(ExpertPlacement::weighted(3, std::vector{2.0, 1.0}).ranks == std::vector{0, 0, 1});
    cpu::run_threads(2, [](const Comm& world) {
      const ExpertPlacement placement = ExpertPlacement::balanced(3, world.size());
      const TopK chosen{.values = from_values(Floats{1, 2}, {1, 2}),
                        .indices = from_values(Indices{world.rank(), 2}, {1, 2})};
      const Dispatched<Comm> work =
          dispatch(world, placement, ones({1, 4}), chosen, DispatchOptions{.exact = true});
      CHECK((work.loads == Indices{2, 2} &&
             work.rows_of_experts.at(2).size() == Index{2} * world.rank()));
      CHECK(first(combine(work, work.rows)) == 3);

      const Mesh mesh(world, MeshShape{{"tp", 2}});
      const ExpertGroup group(mesh, ExpertOptions{.placement = placement});
      CHECK(place_experts(mesh.plan(), placement.experts(), group.options()).ranks ==
            placement.ranks);
      const FusedExperts fused{.gate_up = ones({3, 2, 4}),
                               .down = ones({3, 4, 1}),
                               .activation = Activation::relu,
                               .name = "experts"};
      const Experts experts(
          group,
          ExpertsWeights{
              .router = Linear{ones({3, 4})}, .fused = fused, .chosen = 2, .renormalize = true});
      CHECK(experts.own_experts() == experts.placement().experts_of(group.comm().rank()));
      Indices choices;
      const RouterObserver observer = [&](const Tensor& /*logits*/, const Tensor& made) {
        choices = to_values<Index>(made);
      };
      CHECK(first(experts.forward(ones({1, 1, 4}), mesh.tokens(2), observer)) == 16);
      CHECK(choices == Indices{0, 1});
    });
  }

  TEST_CASE("0.2: layers") {
    cpu::run_threads(2, [](const Comm& world) {
      const Mesh mesh(world, MeshShape{{"tp", 2}});
      const TokenShare tokens = mesh.tokens(2);
      const VocabParallelEmbedding embedding(mesh, ones({5, 4}), DType::f32, "words",
                                             EmbeddingOptions{.scale = 3, .padding_id = 0});
      const Tensor x = embedding.forward(host_zeros({1, 2}, DType::i64), tokens);
      CHECK(first(x) == 3);

      const NormWeights norm{.epsilon = 0};
      const TransformerBlock<Comm, Echo, Echo> block(
          mesh, BlockNorms{.after_attention = norm, .before_mlp = norm}, Echo{}, Echo{});
      CHECK(first(block.feed_forward(block.mix(x, tokens), tokens)) == doctest::Approx(5));

      const Linear square{ones({4, 4})};
      const InputNorm before{.weights = norm, .modulation = Modulation{}};
      CHECK(first(ColumnParallelLinear(mesh, square).forward(x, tokens, before).at(0)) ==
            doctest::Approx(4));
      const CrossAttention cross(
          mesh,
          AttentionWeights{
              .q = square, .k = square, .v = square, .out = square, .head_dim = 2, .window = 0});
      CHECK(first(cross.forward(x, tokens, ones({1, 3, 4}))) == doctest::Approx(16));
    });
  }
}

}  // namespace released_0_2
