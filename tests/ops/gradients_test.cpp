#include "tpkit/layers/block.hpp"
#include "tpkit/ops/cross_entropy.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/ops/tape.hpp"

#include "support/differences.hpp"

// Each gradient against central differences of the operation's plain float64 version.

namespace tests {
namespace {

/// [tokens, width] in float64: the row of `table` that each tag names.
Tensor tagged(const Tensor& table, const std::vector<Index>& tags) {
  const std::vector<double> values = to_values<double>(table);
  const Index width = table.size(1);
  return tabulate(
      {std::ssize(tags), width},
      [&](Index i) { return detail::at(values, detail::at(tags, i / width) * width + i % width); },
      DType::f64);
}

}  // namespace

TEST_SUITE("ops") {
  TEST_CASE("the gradients of a linear, in f32 and bf16") {
    Random random(1);
    const cpu::Device device;
    for (const auto& [rows, outputs, depth] :
         {std::array<Index, 3>{1, 1, 1}, {3, 5, 7}, {0, 4, 3}, {131, 70, 33}}) {
      for (const DType dtype : {DType::f32, DType::bf16}) {
        check_gradients(
            device,
            {host_clone(random.normal({2, rows, depth}), dtype),
             host_clone(random.normal({outputs, depth}), dtype), random.normal({outputs})},
            [&](const Tensors& x) { return linear(device, x[0], Linear{x[1], x[2]}); },
            [](const Tensors& x) { return float64::linear(x[0], x[1], x[2]); },
            dtype == DType::f32 ? 2e-5 : 1e-2);
      }
    }
  }

  TEST_CASE("the gradients of attention, on random shapes and masks") {
    Random random(2);
    for (int trial = 0; trial < 30; ++trial) {
      const Index batch = random.integer({1, 3});
      const Index kv_heads = random.integer({1, 3});
      const Index heads = kv_heads * random.integer({1, 4});
      const Index head_dim = trial == 3 ? 128 : random.integer({1, 40});
      const Index queries = trial == 7 ? 300 : random.integer({1, 40});
      const Index keys = trial == 7 ? 250 : random.integer({0, trial % 3 == 0 ? 220 : 30});
      const Tensor shown = random.integers({batch, 400}, {trial % 2, 4});
      const Index run = random.integer({1, 400});
      const AttentionMask mask{
          random.uniform() < 0.6, host_clone(shown, DType::u8),
          tabulate(
              {batch, 400}, [&](Index i) -> Index { return i % 400 / run; }, DType::i32),
          random.integer({0, 100}), random.integer({0, 20})};
      const auto visible = [&](Index b, Index query, Index key) {
        query += mask.query_offset;
        key += mask.key_offset;
        return (!mask.causal || key <= query) && shown.data<Index>()[b * 400 + key] != 0 &&
               query / run == key / run;
      };
      const DType dtype = trial % 5 == 4 ? DType::bf16 : DType::f32;
      const auto draw = [&](Index tokens, Index count) {
        return host_clone(random.normal({batch, tokens, count, head_dim}), dtype);
      };
      const std::vector<cpu::Isa> isas = cpu::usable_isas();
      const cpu::Isa isa = detail::at(isas, trial / 2 % std::ssize(isas));
      const cpu::Device device({.threads = 2, .isa = isa});
      INFO("trial ", trial);
      check_gradients(
          device, {draw(queries, heads), draw(keys, kv_heads), draw(keys, kv_heads)},
          [&](const Tensors& x) { return attention(device, x[0], x[1], x[2], {mask}); },
          [&](const Tensors& x) { return float64::attention(x[0], x[1], x[2], visible); },
          dtype == DType::f32 ? 2e-5 : 2e-2);
    }
  }

  TEST_CASE("the gradients of merged parts of attention") {
    Random random(3);
    const cpu::Device device;
    const auto in_parts = [&](const Tensors& x) {
      const auto part = [&](Range keys) {
        return partial_attention(device, x[0], x[1].slice(1, keys), x[2].slice(1, keys));
      };
      return merge_attention(device, merge_attention(device, part({0, 0}), part({0, 2})),
                             part({2, 7}))
          .out;
    };
    check_gradients(
        device,
        {random.normal({2, 5, 2, 6}), random.normal({2, 7, 1, 6}), random.normal({2, 7, 1, 6})},
        in_parts, [](const Tensors& x) { return float64::attention(x[0], x[1], x[2]); });
  }

  TEST_CASE("the backward of attention takes memory linear in the tokens") {
    const auto peak = [](Index tokens) {
      const cpu::Device device({.threads = 1});
      const Tape tape(device);
      const Tensor x = tape.watch(host_zeros({tokens, 1, 16}));
      tape.backward(sum(device, attention(device, x, x, x)));
      return device.memory_stats().peak_in_use;
    };
    CHECK(peak(5120) <= 10 * peak(512));
  }

  TEST_CASE("the gradients of norms, modulation and gated sums") {
    Random random(4);
    const cpu::Device device;
    const Index width = 21;
    const std::vector<Index> tags = to_values<Index>(random.integers({150}, {0, 2}));
    const Tensor tag_tensor = from_values(tags);
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      check_gradients(
          device,
          {random.normal({2, 150, width}, 1, 1), random.normal({width}), random.normal({width}),
           random.normal({3, 3, width})},
          [&](const Tensors& x) {
            const auto part = [&](Index i) { return TaggedRows{x[3].select(1, i), tag_tensor}; };
            return add(device, x[0],
                       normalize(device, x[0], {x[1], x[2], 0.1F, kind}, {part(0), part(1)}),
                       part(2));
          },
          [&](const Tensors& x) {
            using namespace float64;
            const auto part = [&](Index i) { return tagged(x[3].select(1, i), tags); };
            const Tensor normed = plus(
                times(float64::normalize(x[0], width, 0.1F, kind == NormKind::layer), x[1]), x[2]);
            return plus(x[0], times(plus(plus(normed, times(normed, part(1))), part(0)), part(2)));
          });
    }
  }

  TEST_CASE("the gradients of activations") {
    Random random(5);
    const cpu::Device device;
    for (const auto& [activation, function] : float64::activations()) {
      const auto apply = [&](const Tensor& x) {
        return float64::zip(x, x, [&](double z, double) { return function(z); });
      };
      check_gradients(
          device, {random.normal({5, 41}, 3), random.normal({5, 41})},
          [&](const Tensors& x) {
            return activate(device, activate(device, x[0], activation), activation, x[1]);
          },
          [&](const Tensors& x) { return float64::times(apply(apply(x[0])), x[1]); });
    }
  }

  TEST_CASE("the gradients of the q/k norm and the rotation") {
    Random random(6);
    const cpu::Device device;
    const std::vector<float> frequencies = rotary_frequencies(2, 50);
    const Rotation rotation = make_rotation(device, floats({0, 1, 2, 3, 4}, {5, 1}), frequencies);
    for (const Shape& gain : {Shape{7}, Shape{3, 7}}) {
      const bool across = gain.dims() == 2;
      check_gradients(
          device, {random.normal({2, 5, 3, 7}), random.normal(gain)},
          [&](const Tensors& x) {
            const Tensor square =
                across ? detail::sum_squares(device, x[0].flatten(-2, -1), 21) : Tensor{};
            return normalize_and_rotate(device, x[0], {x[1], 0.1F, square}, rotation);
          },
          [&](const Tensors& x) {
            return float64::rotate(
                float64::times(float64::normalize(x[0], gain.count(), 0.1F), x[1]), frequencies);
          });
    }
  }

  TEST_CASE("the gradients of taken rows, views, joins and squared error") {
    Random random(7);
    const cpu::Device device;
    const std::vector<Index> rows = to_values<Index>(random.integers({90}, {0, 50}));
    const Tensor indices = from_values(rows);
    check_gradients(
        device, {random.normal({3, 50}), random.normal({90, 3})},
        [&](const Tensors& x) {
          const Tensor taken = take_rows(device, x[0].transpose(0, 1), indices);
          const Tensor rejoined =
              concatenate(device, {taken.slice(1, {0, 1}), taken.slice(1, {1, 3})}, -1);
          return squared_error(device, rejoined, x[1], 0.5F);
        },
        [&](const Tensors& x) {
          const Tensor error = float64::zip(tagged(x[0].transpose(0, 1), rows), x[1], std::minus{});
          return from_values(std::vector{dot(error, error) / 2}, {});
        });
  }

  TEST_CASE("a user's operation brings its own gradient, and can be recomputed") {
    const cpu::Device device;
    int runs = 0;
    const auto cube = [&](const Tensors& inputs) {
      ++runs;
      const Tensor& x = inputs[0];
      const auto map = [x](const Tensor& other,
                           const std::function<double(double, double)>& function) {
        return host_clone(float64::zip(x, other, function), DType::f32);
      };
      return record(
          map(x, [](double z, double) { return z * z * z; }), {x}, [map](const Tensor& d) {
            return Tensors{map(d, [](double z, double slope) { return 3 * z * z * slope; })};
          });
    };
    const Tape tape(device);
    const Tensor x = tape.watch(floats({1, 2, -3}, {3}));
    const Tensor unused = tape.watch(floats({1}, {1}));
    tape.backward(sum(device, recompute(device, {x}, cube), 2));
    CHECK(compare(tape.gradient(x), floats({6, 24, 54}, {3})));
    CHECK(compare(tape.gradient(unused), floats({0}, {1})));
    CHECK(runs == 2);
  }

  TEST_CASE("a packed weight passes a gradient on to its input") {
    const cpu::Device device;
    const Tape tape(device);
    const Tensor weight = tabulate({1, 16}, [](Index i) { return i - 5; });
    const Tensor x = tape.watch(filled({1, 16}, 1));
    const Linear packed{quantize_fp8(device, weight, GlobalScale::of(2))};
    tape.backward(sum(device, linear(device, x, packed)));
    CHECK(compare(tape.gradient(x), weight));
  }

  TEST_CASE("a tape refuses what would silently lose a gradient") {
    const cpu::Device device;
    const Tape tape(device);
    const Tensor x = tape.watch(filled({1, 16}, 1));
    const Tape other(device);
    CHECK_FAILS(InvalidArgument, "on different tapes", add(device, x, other.watch(x)));
    CHECK_FAILS(InvalidArgument, "the loss is not on this tape", other.backward(sum(device, x)));
    CHECK_FAILS(InvalidArgument, "a loss needs one element, got shape [1, 16]", tape.backward(x));
    CHECK_FAILS(InvalidArgument, "before backward has run", tape.gradient(x));
    CHECK_FAILS(InvalidArgument, "is not among its inputs",
                recompute(device, {x}, [&](const Tensors& in) { return add(device, in[0], x); }));
    const Tensor keys = x.reshape({1, 1, 1, 16});
    CHECK_FAILS(InvalidArgument, "a KV cache passes no gradients",
                KvCache().attend(device, {}, keys, keys, keys, {}, DType::f32));
    tape.backward(sum(device, x));
    CHECK_FAILS(InvalidArgument, "runs backward once", tape.watch(x));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("the gradient of a collective is the reverse one") {
    on_ranks(3, [](const World& world) {
      const auto rank = static_cast<float>(world.rank());
      const Ranges shares{{0, 3}, {3, 3}, {3, 4}};
      const Range mine = detail::at(shares, world.rank());
      const auto gradient_of = [&](const Tensor& x,
                                   const std::function<Tensor(const Tensor&)>& collective) {
        const Tape tape(world.device());
        const Tensor watched = tape.watch(x);
        const Tensor y = collective(watched);
        tape.backward(
            {y}, {tabulate(y.shape(), [&](Index i) { return static_cast<float>(i) + 10 * rank; })});
        return tape.gradient(watched);
      };
      const Tensor summed = floats({30, 33, 36, 39}, {4});
      CHECK(compare(gradient_of(filled({mine.size()}, 1, DType::bf16),
                                [&](const Tensor& x) { return all_gather_along_dim(world, x, 0); }),
                    summed.slice(0, mine)));
      CHECK(compare(gradient_of(filled({4}, 1),
                                [&](const Tensor& x) {
                                  return reduce_scatter_along_dim(world, x, 0, shares);
                                }),
                    floats({0, 1, 2, 20}, {4})));
      CHECK(compare(
          gradient_of(filled({4}, 1), [&](const Tensor& x) { return all_reduce(world, x); }),
          summed));
      CHECK(compare(
          gradient_of(filled({4}, 1), [&](const Tensor& x) { return broadcast(world, x, 1); }),
          world.rank() == 1 ? summed : filled({4}, 0)));
      CHECK(compare(gradient_of(filled({mine.size(), 3}, 1),
                                [&](const Tensor& x) { return all_to_all(world, x, 0, 1); }),
                    floats({0, 10, 20, 1, 11, 21, 2, 12, 22, 3, 13, 23}, {4, 3}).slice(0, mine)));
    });
  }

  TEST_CASE("a vocabulary that does not divide has the right gradient") {
    on_ranks(2, [](const World& world) {
      for (const Index count : {7, 50257}) {
        const Range words = detail::at(balanced_ranges(count, 2), world.rank());
        const Tape tape(world.device());
        const Tensor logits = tape.watch(host_zeros({1, words.size()}));
        const Tensor losses = cross_entropy(world, logits, from_values<Index>({6}), words);
        tape.backward(sum(world.device(), losses, 0.5F));  // Both ranks have the whole loss.
        const Tensor want = tabulate(logits.shape(), [&](Index i) {
          return 1 / static_cast<double>(count) - (words.start + i == 6 ? 1 : 0);
        });
        CHECK(compare(tape.gradient(logits), want, {.relative = 1e-5}));
      }
    });
  }

  TEST_CASE("queries that see no key have zero gradients, round a ring too") {
    for (const int ranks : {1, 2, 3}) {
      on_ranks(ranks, [](const World& world) {
        Random random(1);
        const Shape shape{1, 8, 1, 8};
        const Tensors whole{random.normal(shape), random.normal(shape), random.normal(shape)};
        const Tensor seed = random.normal(shape);
        const Tensor early = tabulate({1, 8}, [](Index i) { return i < 4 ? 1 : 0; });
        const AttentionMask mask{.key_mask = host_clone(early, DType::u8),
                                 .sequence_ids = host_clone(early, DType::i32)};
        const Ranges shares = balanced_ranges(8, world.size());
        std::vector<Ranges> positions;
        for (const Range share : shares) positions.push_back({share});
        const Range mine = detail::at(shares, world.rank());

        const Tape tape(world.device());
        Tensors own;
        for (const Tensor& x : whole) own.push_back(tape.watch(x.slice(1, mine)));
        const Tensor out =
            ring_attention(world, own[0], own[1], own[2], positions, positions, {mask}).out;
        tape.backward({out}, {seed.slice(1, mine)});
        Tensors gradients;
        for (const Tensor& x : own) {
          gradients.push_back(all_gather_along_dim(world, tape.gradient(x), 1, shares));
          CHECK(compare(gradients.back().slice(1, {4, 8}), filled({1, 4, 1, 8}, 0)));
        }
        check_differences(whole, seed, gradients, [](const Tensors& x) {
          return float64::attention(
              x[0], x[1], x[2], [](Index, Index query, Index key) { return query < 4 && key < 4; });
        });
      });
    }
  }
}

}  // namespace tests
