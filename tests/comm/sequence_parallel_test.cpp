#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/ops/ring_attention.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

/// Exchanges, attends and exchanges back; whole tensors in, this rank's rows out.
Tensor ulysses(const SequenceParallelContext<World>& context, const World& world, const Tensor& q,
               const Tensor& k, const Tensor& v) {
  const Range mine = context.local_token_range();
  const auto [a, b, c] =
      context.seq_to_heads(q.slice(-3, mine), k.slice(-3, mine), v.slice(-3, mine));
  return context.heads_to_seq(attention(world.device(), a, b, c, {.heads = context.local_heads()}));
}

std::vector<Ranges> one_each(const Ranges& shares) {
  std::vector<Ranges> lists;
  for (const Range share : shares) lists.push_back({share});
  return lists;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("tokens become heads and come back exactly") {
    for (const int ranks : {2, 4, 6, 8}) {
      on_ranks(ranks, [](const World& world) {
        const SequenceParallelContext context(world, {.tokens = 17, .heads = 56, .head_dim = 3});
        const Range tokens = context.local_token_range();
        CHECK(tokens == detail::at(balanced_ranges(17, world.size()), world.rank()));
        CHECK(context.local_head_range() ==
              detail::at(balanced_ranges(56, world.size()), world.rank()));
        CHECK(context.local_head_count() == context.local_head_range().size());
        const Tensor whole = Random(1).normal({17, 3, 56, 3});
        const Tensor mine = whole.slice(0, tokens);
        const auto moved =
            context.seq_to_heads(mine.select(1, 0), mine.select(1, 1), mine.select(1, 2));
        for (Index part = 0; part < 3; ++part) {
          CHECK(same_bytes(detail::at(moved, part),
                           whole.select(1, part).slice(1, context.local_head_range())));
          CHECK(same_bytes(context.heads_to_seq(detail::at(moved, part)), mine.select(1, part)));
        }
        CHECK_FAILS(InvalidArgument, "whose share of [17, 56, 3]",
                    context.heads_to_seq(whole.select(1, 0)));
      });
    }
  }

  TEST_CASE("Ulysses attention gives the one-rank answer") {
    on_ranks(2, [](const World& world) {
      const SequenceParallelContext context(world, {.tokens = 19, .heads = 56, .head_dim = 8});
      const Tensor all = Random(2).normal({3, 19, 56, 8});
      const std::array qkv{all.select(0, 0), all.select(0, 1), all.select(0, 2)};
      const Tensor got = ulysses(context, world, qkv[0], qkv[1], qkv[2]);
      const Range mine = context.local_token_range();
      CHECK(compare(got, attention(world.device(), qkv[0], qkv[1], qkv[2]).slice(0, mine),
                    {1e-5, 1e-6}));
      CHECK(
          compare(got,
                  float64::attention(qkv[0].with_batch(), qkv[1].with_batch(), qkv[2].with_batch())
                      .select(0, 0)
                      .slice(0, mine),
                  near_float64));
    });
  }

  TEST_CASE("tokens and heads that 8 ranks do not divide come back whole and in order") {
    on_ranks(8, [](const World& world) {
      for (const auto& [tokens, heads, kv_heads] :
           {std::array<Index, 3>{34, 8, 8}, {34, 30, 30}, {3, 8, 8}, {34, 9, 3}, {5, 6, 1}}) {
        const SequenceParallelContext context(world, {tokens, heads, 8, kv_heads});
        if (tokens == 34) CHECK(context.local_token_range().size() == (world.rank() < 2 ? 5 : 4));
        Random random(3);
        const Tensor q = random.normal({2, tokens, heads, 8});
        const Tensor k = random.normal({2, tokens, kv_heads, 8});
        const Tensor v = random.normal({2, tokens, kv_heads, 8});
        const Tensor rows =
            context.all_gather_rows(ulysses(context, world, q, k, v).flatten(-2, -1));
        CHECK(compare(rows, float64::attention(q, k, v).flatten(-2, -1), {.absolute = 1e-5}));
      }
    });
  }

  TEST_CASE("no padding joins the softmax") {
    on_ranks(4, [](const World& world) {
      const SequenceParallelContext context(world, {.tokens = 5, .heads = 4, .head_dim = 2});
      const Tensor got =
          ulysses(context, world, filled({5, 4, 2}, 0), filled({5, 4, 2}, 0), filled({5, 4, 2}, 1));
      CHECK(compare(got, filled({context.local_token_range().size(), 4, 2}, 1)));
    });
  }

  TEST_CASE("rows gather and reduce-scatter exactly") {
    on_ranks(6, [](const World& world) {
      const SequenceParallelContext context(world, {.tokens = 17, .heads = 56, .head_dim = 3});
      const auto times = [](Index factor) {
        return tabulate({17, 5}, [=](Index i) { return i * factor; });
      };
      CHECK(compare(context.all_gather_rows(times(1).slice(0, context.local_token_range())),
                    times(1)));
      CHECK(compare(context.reduce_scatter_rows(times(world.rank() + 1)),
                    times(21).slice(0, context.local_token_range())));
    });
  }

  TEST_CASE("a query that sees no key gives zeros") {
    for (const int ranks : {1, 2, 3}) {
      on_ranks(ranks, [](const World& world) {
        const Tensor x = Random(4).normal({3, 1, 8, 1, 8});
        // Only the top-left 4 x 4: the later queries are another sequence, whose keys are masked.
        const Tensor early = tabulate({1, 8}, [](Index i) { return i < 4; });
        const AttentionMask mask{.key_mask = host_clone(early, DType::u8),
                                 .sequence_ids = host_clone(early, DType::i32)};
        const Ranges shares = balanced_ranges(8, world.size());
        const Range mine = detail::at(shares, world.rank());
        const Tensor own = x.slice(2, mine);
        const Tensor got =
            ring_attention(world, own.select(0, 0), own.select(0, 1), own.select(0, 2),
                           one_each(shares), one_each(shares), {mask})
                .out;
        const Tensor want =
            float64::attention(x.select(0, 0), x.select(0, 1), x.select(0, 2),
                               [](Index, Index query, Index key) { return query < 4 && key < 4; });
        CHECK(compare(got, want.slice(1, mine), {.of_largest = 1e-5}));
        const Range hidden = intersect(mine, {4, 8}).shifted(-mine.start);
        if (!hidden.empty())
          CHECK(compare(got.slice(1, hidden), filled({1, hidden.size(), 1, 8}, 0)));
      });
    }
  }

  TEST_CASE("ring members without keys contribute nothing") {
    on_ranks(4, [](const World& world) {
      const auto run = [&](const Ranges& keys) {
        const Tensor v = floats({1, 2, 6}, {3, 1, 1}).slice(0, detail::at(keys, world.rank()));
        return ring_attention(world, filled({1, 1, 1}, 0), v, v, one_each(balanced_ranges(4, 4)),
                              one_each(keys));
      };
      const PartialAttention some = run({{0, 0}, {0, 0}, {0, 2}, {2, 3}});
      CHECK(compare(some.out, filled({1, 1, 1}, 3), {1e-6}));
      CHECK(compare(some.log_sum_exp, filled({1, 1}, 1.098612F), {1e-6}));
      const PartialAttention none = run(Ranges(4));
      for (const PartialAttention& empty : {none, merge_attention(world.device(), none, none)}) {
        CHECK(to_values<float>(empty.out)[0] == 0);
        CHECK(to_values<float>(empty.log_sum_exp)[0] == -INFINITY);
      }
    });
  }
}

}  // namespace tests
