#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/indexing.hpp"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/partition/segments.hpp"

#include "ops/kernel_cases.hpp"
#include "support/float64.hpp"

namespace tests {

TEST_SUITE("ops") {
  TEST_CASE("attention matches float64 on random shapes, strides and masks") {
    Random random(1);
    for (int trial = 0; trial < 80; ++trial) {
      const Index batch = random.integer({1, 3});
      const Index kv_heads = random.integer({1, 3});
      const Index heads = kv_heads * random.integer({1, 4});
      const Index head_dim = trial % 10 == 0 ? 128 : random.integer({1, 40});
      const Index queries = trial == 7 ? 600 : random.integer({1, trial % 2 == 0 ? 4 : 120});
      const Index keys = random.integer({0, 250});
      const DType dtype = detail::at(compute_types, trial % 3);
      const auto draw = [&](Index tokens, Index count) {
        return scattered(host_clone(random.normal({batch, tokens, count, head_dim}), dtype),
                         random);
      };
      const Tensor q = draw(queries, heads);
      const Tensor k = draw(keys, kv_heads);
      const Tensor v = draw(keys, kv_heads);

      const Index length = 900;
      const std::vector<int> shown = to_values<int>(random.integers({batch, length}, {0, 4}));
      const Index run = random.integer({1, 200});
      AttentionMask mask{.causal = random.uniform() < 0.5,
                         .query_offset = random.integer({0, 200}),
                         .key_offset = random.integer({0, 100})};
      if (random.uniform() < 0.4)
        mask.key_mask = host_clone(from_values(shown, {batch, length}), DType::u8);
      if (random.uniform() < 0.4)
        mask.sequence_ids =
            tabulate({batch, length}, [&](Index i) -> Index { return i / run; }, DType::i32);
      const Tensor want = float64::attention(q, k, v, [&](Index b, Index query, Index key) {
        const Index from = b * length + mask.query_offset + query;
        const Index to = b * length + mask.key_offset + key;
        return (!mask.causal || to <= from) && (!mask.key_mask || detail::at(shown, to) != 0) &&
               (!mask.sequence_ids || from / run == to / run);
      });
      for (const cpu::Device& device : every_isa()) {
        INFO("trial ", trial, ", ", device.options().isa);
        CHECK(compare(attention(device, q, k, v, {mask}), want, rounded_once(dtype)));
      }
    }
  }

  TEST_CASE("attention of one query a row matches float64 with more KV heads than threads") {
    Random random(2);
    const Tensor q = random.normal({7, 1, 15, 24});
    const Tensor k = random.normal({7, 130, 5, 24});
    const Tensor v = random.normal({7, 130, 5, 24});
    const Tensor want = float64::attention(q, k, v, [](Index, Index, Index) { return true; });
    for (const int threads : {1, 2, 3, 16}) {
      CHECK(compare(attention(cpu::Device({.threads = threads}), q, k, v), want,
                    rounded_once(DType::f32)));
    }
  }

  TEST_CASE("attention survives huge scores, ignores what masked keys hold, and keeps a NaN") {
    for (const cpu::Device& device : every_isa()) {
      const Tensor v = floats({1, 2, NAN}, {3, 1, 1});
      const AttentionOptions options{
          {.key_mask = host_clone(floats({1, 1, 0}, {1, 3}), DType::u8)}};
      CHECK(compare(attention(device, filled({1, 1, 1}, 1e4F),
                              floats({-1e4F, 1e4F, NAN}, {3, 1, 1}), v, options),
                    filled({1, 1, 1}, 2)));
      CHECK(std::isnan(
          to_values<float>(attention(device, filled({1, 1, 1}, 1), v, filled({3, 1, 1}, 1)))[0]));
    }
  }

  TEST_CASE("a query's attention has the same bits alone as among others") {
    Random random(7);
    DType dtype = DType::f32;
    SUBCASE("in f32") {}
    SUBCASE("in bf16") { dtype = DType::bf16; }
    const Tensor q = host_clone(random.normal({1, 330, 6, 40}), dtype);
    const Tensor k = host_clone(random.normal({1, 330, 2, 40}), dtype);
    const Tensor v = host_clone(random.normal({1, 330, 2, 40}), dtype);
    for (const cpu::Device& device : every_isa()) {
      for (const Index window : {0, 130}) {
        const Tensor whole =
            attention(device, q, k, v, {.mask = {.causal = true, .window = window}});
        for (const Range queries : {Range{0, 1}, {95, 97}, {200, 201}, {240, 275}, {329, 330}}) {
          // Only the keys that a cache would hold.
          const Range keys{window == 0 ? 0 : std::max<Index>(queries.start - window + 1, 0),
                           queries.stop};
          const AttentionMask mask{.causal = true,
                                   .query_offset = queries.start,
                                   .key_offset = keys.start,
                                   .window = window};
          INFO(queries, ", window ", window, ", ", device.options().isa);
          CHECK(same_bytes(attention(device, q.slice(1, queries), k.slice(1, keys),
                                     v.slice(1, keys), {.mask = mask}),
                           whole.slice(1, queries)));
        }
      }
    }
  }

  TEST_CASE("a step over many keys matches float64, with the bits of a prompt on any threads") {
    Random random(8);
    for (int trial = 0; trial < 12; ++trial) {
      const DType dtype = detail::at(compute_types, trial % 3);
      const bool rounds = trial >= 6;
      const Index keys = random.integer({20, 2600});
      const Index head_dim = 32 * random.integer({1, 5});
      const auto draw = [&](Index tokens, Index heads) {
        return host_clone(random.normal({1, tokens, heads, head_dim}), dtype);
      };
      const Tensor q = draw(20, 2 * random.integer({1, 9}));
      const Tensor k = draw(keys, 2);
      const Tensor v = draw(keys, 2);
      const Tensor last = q.slice(1, {19, 20});
      const Tensor want = float64::attention(last, k, v, [](Index, Index, Index) { return true; });
      const auto attend = [&](const cpu::Device& device, const Tensor& queries) {
        return attention(device, queries, k, v,
                         {.mask = {.causal = true, .query_offset = keys - queries.size(1)},
                          .may_round_weights = rounds});
      };
      for (const cpu::Isa isa : cpu::usable_isas()) {
        INFO("trial ", trial, ", ", isa);
        const Tensor step = attend(cpu::Device({.threads = 3, .isa = isa}), last);
        // The weights' rounding and the result's may each cost 2^-8.
        CHECK(compare(step, want,
                      rounds && dtype == DType::bf16 ? Tolerance{.of_largest = 0x1p-7}
                                                     : rounded_once(dtype)));
        CHECK(same_bytes(step,
                         attend(cpu::Device({.threads = 1, .isa = isa}), q).slice(1, {19, 20})));
      }
    }
  }

  TEST_CASE("attention's memory is linear in the tokens") {
    const auto peak = [](Index tokens) {
      const cpu::Device device({.threads = 1});
      const Tensor x = host_zeros({tokens, 1, 16});
      attention(device, x, x, x);
      return device.memory_stats().peak_in_use;
    };
    CHECK(peak(5120) <= 10 * peak(512));
  }

  TEST_CASE("attention refuses shapes that do not fit") {
    const cpu::Device device;
    const Tensor q = filled({4, 3, 8}, 0);
    CHECK_FAILS(InvalidArgument, "3 query heads cannot be grouped over 2",
                attention(device, q, q.slice(1, {0, 2}), q.slice(1, {0, 2})));
    CHECK_FAILS(InvalidArgument, "cannot attend with q [4, 3, 8], k [4, 3, 8] and v [2, 3, 8]",
                attention(device, q, q, q.slice(0, {0, 2})));
    CHECK_FAILS(InvalidArgument, "the key mask is u8 [1, 3], expected u8 [1, 4]",
                attention(device, q, q, q, {{.key_mask = host_zeros({1, 3}, DType::u8)}}));
  }

  TEST_CASE("norms, modulation by segment and gated sums match float64") {
    Random random(2);
    const Index width = 37;
    const Tensor weight = random.normal({width});
    const Tensor bias = random.normal({width});
    const Tensor table = random.normal({3, 2, width});
    const std::vector<Index> tags =
        segment_tags(std::vector<Segment>{{0, 2, 2}, {2, 3, 0}, {3, 7, 1}}, 7);
    const auto by_token = [&](Index part) {
      const std::vector<double> values = to_values<double>(table.select(1, part));
      return tabulate({7, width}, [&](Index i) {
        return detail::at(values, detail::at(tags, i / width) * width + i % width);
      });
    };
    const TaggedRows shift{table.select(1, 0), from_values(tags)};
    const TaggedRows scale{table.select(1, 1), from_values(tags)};
    for (const cpu::Device& device : every_isa()) {
      for (const DType dtype : compute_types) {
        const Tensor x = scattered(host_clone(random.normal({2, 7, width}, 1, 3), dtype), random);
        const Tensor rms = float64::times(float64::normalize(x, width, 0.1), weight);
        CHECK(compare(normalize(device, x, {weight, {}, 0.1F}), rms, rounded_once(dtype)));
        CHECK(compare(
            normalize(device, x, {weight, bias, 0.1F, NormKind::layer}),
            float64::plus(float64::times(float64::normalize(x, width, 0.1, true), weight), bias),
            rounded_once(dtype)));
        CHECK(compare(
            normalize(device, x, {weight, {}, 0.1F}, {shift, scale}),
            float64::plus(float64::plus(rms, float64::times(rms, by_token(1))), by_token(0)),
            rounded_once(dtype)));
        CHECK(compare(add(device, x, x, scale), float64::plus(x, float64::times(x, by_token(1))),
                      rounded_once(dtype)));
      }
    }
  }

  TEST_CASE("activations match float64") {
    for (const cpu::Device& device : every_isa()) {
      for (const Tensor& x :
           {Random(3).normal({5, 41}, 3), floats({-1e30F, -200, 200, 1e30F}, {4})}) {
        for (const auto& [activation, function] : float64::activations()) {
          const Tensor want = float64::zip(x, x, [&](double z, double) { return function(z); });
          CHECK(compare(activate(device, x, activation), want, {1e-6, 1e-6}));
          CHECK(compare(activate(device, x, activation, filled(x.shape(), -2)),
                        float64::times(want, filled({1}, -2)), {1e-6, 2e-6}));
        }
      }
    }
  }

  TEST_CASE("rows are taken by index, with zeros for those held elsewhere") {
    const cpu::Device device;
    const Tensor x = tabulate({2, 3, 2}, [](Index i) { return i + 1; });
    CHECK(compare(take_rows(device, x, from_values<Index>({12, 3, 10}), 10),
                  floats({5, 6, 0, 0, 1, 2, 11, 12, 0, 0, 7, 8}, {2, 3, 2})));
    CHECK(compare(take_ranges(device, x, 1, Ranges{{2, 3}, {0, 1}}),
                  floats({5, 6, 1, 2, 11, 12, 7, 8}, {2, 2, 2})));
  }
}

}  // namespace tests
