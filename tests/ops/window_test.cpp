#include "tpkit/ops/ring_attention.hpp"
#include "tpkit/testing/conformance.hpp"

#include "ops/generic_device.hpp"
#include "ops/kernel_cases.hpp"
#include "support/differences.hpp"

namespace tests {
namespace {

/// A faulty device, whose attention ignores the window. It counts its calls.
struct Windowless : cpu::Device {
  void attention(AttentionProblem problem) const {
    problem.mask.window = 0;
    ++*calls;
    cpu::Device::attention(problem);
  }

  void attention_gradient(AttentionGradientProblem problem) const {
    problem.forward.mask.window = 0;
    cpu::Device::attention_gradient(problem);
  }

  std::shared_ptr<Index> calls = std::make_shared<Index>();
};

/// Causal attention with a window, and all else drawn at random.
struct WindowTrial {
  WindowTrial(Random& random, Index queries, Index keys, DType dtype = DType::f32) {
    const Index batch = random.integer({1, 3});
    const Index kv_heads = random.integer({1, 3});
    const Index heads = kv_heads * random.integer({1, 4});
    const Index head_dim = random.integer({1, 20});
    for (const Shape& shape :
         {Shape{batch, queries, heads, head_dim}, Shape{batch, keys, kv_heads, head_dim},
          Shape{batch, keys, kv_heads, head_dim}}) {
      qkv.push_back(host_clone(random.normal(shape), dtype));
    }
    mask = {.causal = true,
            .query_offset = std::max<Index>(keys - queries, 0) + random.integer({0, 20}),
            .key_offset = random.integer({0, 20}),
            .window = random.integer({1, random.uniform() < 0.5 ? 8 : keys + 9})};
    const Shape positions{batch, std::max(queries, keys) + 20};
    const Index run = random.integer({1, 200});
    if (random.uniform() < 0.4)
      mask.key_mask = host_clone(random.integers(positions, {0, 4}), DType::u8);
    if (random.uniform() < 0.4)
      mask.sequence_ids =
          tabulate(positions, [&](Index i) -> Index { return i / run; }, DType::i32);
  }

  Tensor reference(const Tensors& x) const {
    const Rows<const std::uint8_t> shown(mask.key_mask);
    const Rows<const std::int32_t> ids(mask.sequence_ids);
    return float64::attention(x[0], x[1], x[2], [&](Index batch, Index query, Index key) {
      query += mask.query_offset;
      key += mask.key_offset;
      return key <= query && query - key < mask.window && (!shown.data || shown[batch][key] != 0) &&
             (!ids.data || ids[batch][query] == ids[batch][key]);
    });
  }

  template <Device D>
  void check(const D& device) const {
    const auto forward = [&](const Tensors& x) {
      return attention(device, x[0], x[1], x[2], {mask});
    };
    const DType dtype = qkv[0].dtype();
    INFO("q ", qkv[0].shape(), ", k ", qkv[1].shape(), ", a window of ", mask.window);
    CHECK(compare(forward(qkv), reference(qkv), rounded_once(dtype)));
    const double tolerance = dtype == DType::f32 ? 2e-5 : 2e-2;
    if (mask.window > 1) {
      return check_gradients(
          device, qkv, forward, [&](const Tensors& x) { return reference(x); }, tolerance);
    }

    // The gradients of q and k are zero, so their rounding errors are measured against that of v.
    const auto parts = [&](const Tensors& joined) {
      Tensors x;
      Range place;
      for (const Tensor& part : qkv) {
        place = Range{0, part.count()}.shifted(place.stop);
        x.push_back(joined[0].slice(0, place).reshape(part.shape()));
      }
      return x;
    };
    Tensors flat;
    for (const Tensor& part : qkv) flat.push_back(part.reshape({part.count()}));
    check_gradients(
        device, {concatenate(device, flat, 0)}, [&](const Tensors& x) { return forward(parts(x)); },
        [&](const Tensors& x) { return reference(parts(x)); }, tolerance);
  }

  Tensors qkv;
  AttentionMask mask;
};

}  // namespace

TEST_SUITE("ops") {
  TEST_CASE("attention in a window, and its gradients, match float64") {
    Random random(1);
    const std::vector<cpu::Device> devices = every_isa();
    for (Index number = 0; number < 60; ++number) {
      const Index queries = number == 7 ? 600 : random.integer({1, number % 2 == 0 ? 4 : 130});
      const Index keys = number == 7 ? 600 : random.integer({0, 300});
      WindowTrial(random, queries, keys, number % 5 == 4 ? DType::bf16 : DType::f32)
          .check(detail::at(devices, number % std::ssize(devices)));
    }
    WindowTrial widest(random, 9, 9);
    widest.mask.window = std::numeric_limits<Index>::max();
    widest.check(devices[0]);
  }

  TEST_CASE("keys long before the window are not read") {
    const Tensor q = filled({40, 1, 4}, 1);
    const Tensor kv = tabulate({1000, 1, 4}, [](Index i) { return i / 4 <= 950 ? NAN : 2; });
    for (const cpu::Device& device : every_isa()) {
      CHECK(compare(
          attention(device, q, kv, kv, {{.causal = true, .query_offset = 960, .window = 10}}),
          filled(q.shape(), 2), near_float64));
    }
  }

  TEST_CASE("the generic attention and its gradients match float64") {
    Random random(2);
    for (int number = 0; number < 20; ++number) {
      const Index queries = random.integer({1, 20});
      WindowTrial(random, queries, random.integer({0, 30})).check(GenericDevice());
    }
  }

  TEST_CASE("conformance catches a device that ignores windows") {
    CHECK_NOTHROW(detail::check_windows(cpu::Device()));
    CHECK_FAILS(ConformanceError, "attention honours a window",
                detail::check_windows(Windowless()));
  }

  TEST_CASE("a window must be causal and not negative") {
    const Tensor x = filled({4, 1, 2}, 0);
    CHECK_FAILS(InvalidArgument, "a window of 2 keys needs causal attention",
                attention(cpu::Device(), x, x, x, {{.window = 2}}));
    CHECK_FAILS(InvalidArgument, "cannot be negative, got -1",
                attention(cpu::Device(), x, x, x, {{.causal = true, .window = -1}}));
  }

  TEST_CASE("a ring skips the blocks that a window hides") {
    const Windowless device;
    const Tensor x = filled({1, 1, 1, 2}, 1);
    detail::AttentionAccumulator sum(device, x, {{50, 51}}, {{.causal = true, .window = 3}});
    for (Index position = 0; position < 100; ++position) sum.add(x, x, {{position, position + 1}});
    CHECK(*device.calls == 3);
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("a window round a ring matches float64, with uneven and empty shares") {
    for (const int ranks : {2, 3, 5}) {
      on_ranks(ranks, [](const World& world) {
        Random random(detail::to_size(world.size()));
        for (int number = 0; number < 12; ++number) {
          const Index count = random.integer({1, number % 3 == 0 ? 5 : 50});
          const WindowTrial trial(random, count, count);
          std::vector<double> shares = to_values<double>(random.integers({world.size()}, {0, 4}));
          shares.back() += 1;
          const std::vector<Ranges> positions =
              Plan(MeshShape{{"ring", world.size()}}, shares)
                  .tokens(0, count, number % 2 == 0 ? TokenOrder::zigzag : TokenOrder::consecutive)
                  .ring;
          const auto own = [&](const Tensor& x) {
            return host_clone(
                take_ranges(world.device(), x, 1, detail::at(positions, world.rank())), x.dtype());
          };
          const auto whole = [&](const Tensor& x) {
            const Layout all(x.shape().with(1, count));
            return redistribute(world, {x.detached(), Layout(all).split(1, positions), all});
          };

          const Tape tape(world.device());
          Tensors mine;
          for (const Tensor& x : trial.qkv) mine.push_back(tape.watch(own(x)));
          const Tensor out =
              ring_attention(world, mine[0], mine[1], mine[2], positions, positions, {trial.mask})
                  .out;
          CHECK(compare(whole(out), trial.reference(trial.qkv), near_float64));
          const Tensor seed = random.normal(trial.qkv[0].shape());
          tape.backward({out}, {own(seed)});
          Tensors gradients;
          for (const Tensor& x : mine) gradients.push_back(whole(tape.gradient(x)));
          check_differences(trial.qkv, seed, gradients,
                            [&](const Tensors& x) { return trial.reference(x); });
        }
      });
    }
  }
}

}  // namespace tests
