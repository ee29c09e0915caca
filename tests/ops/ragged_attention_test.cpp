#include <numeric>

#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/tape.hpp"

#include "ops/generic_device.hpp"
#include "ops/kernel_cases.hpp"
#include "support/float64.hpp"

namespace tests {
namespace {

/// Sequences of drawn lengths, some empty, end to end in one batch item.
struct RaggedTrial {
  explicit RaggedTrial(Random& random) {
    for (Index count = random.integer({1, 6}); count > 0; --count)
      starts.push_back(starts.back() + random.integer({0, random.uniform() < 0.5 ? 5 : 220}));
    ++starts.back();
    window = random.uniform() < 0.5 ? 0 : random.integer({1, 100});
    const Index head_dim = random.integer({1, 20});
    q = random.normal({1, starts.back(), 6, head_dim});
    k = random.normal({1, starts.back(), 2, head_dim});
    v = random.normal(k.shape());
  }

  Index sequence_of(Index token) const {
    return std::ranges::upper_bound(starts, token) - starts.begin() - 1;
  }

  bool sees(Index query, Index key) const {
    return key <= query && sequence_of(key) == sequence_of(query) &&
           (window == 0 || query - key < window);
  }

  AttentionOptions options() const {
    return {{.causal = true, .window = window, .sequence_starts = from_values(starts)}};
  }

  std::vector<Index> starts{0};
  Index window;
  Tensor q, k, v;
};

/// A trial's keys in shuffled pages among NaNs, and its last queries of each sequence.
struct PagedTrial {
  PagedTrial(const RaggedTrial& trial, Random& random, bool with_holes) {
    std::vector<Index> unused(30);
    std::iota(unused.begin(), unused.end(), 0);
    const Shape pool{std::ssize(unused), page_tokens, 2, trial.k.size(3)};
    k = filled(pool, NAN);
    v = filled(pool, NAN);
    std::vector<Index> query_starts{0};
    std::vector<Index> lengths;
    std::vector<Index> page_starts{0};
    std::vector<Index> numbers;
    for (std::size_t i = 0; i + 1 < trial.starts.size(); ++i) {
      const Range all{trial.starts[i], trial.starts[i + 1]};
      if (all.empty()) continue;
      const Index count = random.uniform() < 0.5 ? 1 : random.integer({1, all.size() + 1});
      queries.push_back({all.stop - count, all.stop});
      const Index first =
          trial.window == 0 ? 0 : std::max<Index>(all.size() - count - trial.window + 1, 0);
      for (Index start = first - first % page_tokens; start < all.size(); start += page_tokens) {
        const Range keys = intersect(Range{start, start + page_tokens}.shifted(all.start), all);
        std::swap(unused.back(), detail::at(unused, random.integer({0, std::ssize(unused)})));
        numbers.push_back(with_holes && random.uniform() < 0.4 ? -1 : unused.back());
        unused.pop_back();
        if (numbers.back() < 0) {
          missing.push_back(keys);
          continue;
        }
        for (const auto& [to, from] : {std::pair{k, trial.k}, {v, trial.v}})
          host_copy(to.select(0, numbers.back()).slice(0, {0, keys.size()}),
                    from.select(0, 0).slice(0, keys));
      }
      query_starts.push_back(query_starts.back() + count);
      lengths.push_back(all.size());
      page_starts.push_back(std::ssize(numbers));
    }
    options = trial.options();
    options.mask.sequence_starts = from_values(query_starts);
    options.pages = {from_values(lengths), from_values(page_starts), from_values(numbers)};
  }

  Tensor k, v;
  Ranges queries;
  Ranges missing;
  AttentionOptions options;
};

void on_every_attention_device(const auto& check) {
  for (const cpu::Device& device : every_isa()) check(device);
  check(GenericDevice());
}

}  // namespace

TEST_SUITE("ops") {
  TEST_CASE("a ragged batch matches float64, and each sequence has the bits that it has alone") {
    Random random(1);
    for (int number = 0; number < 12; ++number) {
      const RaggedTrial trial(random);
      const Tensor seed = random.normal(trial.q.shape());
      const Tensor want =
          float64::attention(trial.q, trial.k, trial.v,
                             [&](Index, Index query, Index key) { return trial.sees(query, key); });
      on_every_attention_device([&](const auto& device) {
        const auto results = [&](Range tokens, const AttentionOptions& options) {
          const Tape tape(device);
          Tensors x;
          for (const Tensor& all : {trial.q, trial.k, trial.v})
            x.push_back(tape.watch(all.slice(1, tokens)));
          const Tensor out = attention(device, x[0], x[1], x[2], options);
          tape.backward({out}, {seed.slice(1, tokens)});
          return Tensors{out.detached(), tape.gradient(x[0]), tape.gradient(x[1]),
                         tape.gradient(x[2])};
        };
        const Tensors got = results({0, trial.starts.back()}, trial.options());
        CHECK(compare(got[0], want, near_float64));
        for (std::size_t i = 0; i + 1 < trial.starts.size(); ++i) {
          const Range tokens{trial.starts[i], trial.starts[i + 1]};
          if (tokens.empty()) continue;
          const Tensors alone = results(tokens, {{.causal = true, .window = trial.window}});
          for (std::size_t j = 0; j < got.size(); ++j)
            CHECK(same_bytes(got[j].slice(1, tokens), alone[j]));
        }
      });
    }
  }

  TEST_CASE("keys in pages give the bits of keys in a row, and a missing page is hidden") {
    Random random(2);
    for (int number = 0; number < 16; ++number) {
      const RaggedTrial trial(random);
      const PagedTrial paged(trial, random, /*with_holes*/ number % 2 == 1);
      const Tensor want =
          float64::attention(trial.q, trial.k, trial.v, [&](Index, Index query, Index key) {
            return trial.sees(query, key) && std::ranges::none_of(paged.missing, [&](Range keys) {
                     return keys.contains(key);
                   });
          });
      const auto queried = [&](const Tensor& x) {
        return detail::select_rows(x, paged.queries, 1);
      };
      on_every_attention_device([&](const auto& device) {
        const Tensor got = attention(device, queried(trial.q), paged.k, paged.v, paged.options);
        CHECK(compare(got, queried(want), near_float64));
        if (paged.missing.empty())
          CHECK(same_bytes(got,
                           queried(attention(device, trial.q, trial.k, trial.v, trial.options()))));
      });
    }
  }

  TEST_CASE("sequence starts that do not fit the queries are refused") {
    const Tensor x = filled({1, 5, 1, 2}, 1);
    const auto attend = [&](const Tensor& q, const Tensor& starts) {
      attention(cpu::Device(), q, q, q, {{.sequence_starts = starts}});
    };
    CHECK_FAILS(InvalidArgument, "must cover every query", attend(x, from_values<Index>({0, 4})));
    CHECK_FAILS(InvalidArgument, "must not decrease", attend(x, from_values<Index>({0, 4, 2, 5})));
    CHECK_FAILS(InvalidArgument, "contiguous i64", attend(x, from_values<int>({0, 5})));
    CHECK_FAILS(InvalidArgument, "a ragged batch is one batch item",
                attend(filled({2, 5, 1, 2}, 1), from_values<Index>({0, 5})));
  }
}

}  // namespace tests
