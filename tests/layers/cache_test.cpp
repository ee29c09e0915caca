#include "layers/attention_trial.hpp"

namespace tests {
namespace {

/// Appends `count` tokens whose keys and values hold their positions.
void append_positions(const cpu::Device& device, KvCache& cache, Index count, Index window) {
  const Tensor keys = tabulate({1, count, 1, 1}, [&](Index i) { return cache.length() + i; });
  cache.append(device, keys, keys, {{0, count}}, count, window);
}

/// How often `action` calls the device under that name.
Index calls_of(const cpu::Device& device, std::string_view name,
               const std::function<void()>& action) {
  device.profile().start();
  action();
  return std::ranges::count(device.profile().stop(), name, &detail::Profile::Event::name);
}

}  // namespace

TEST_SUITE("layers") {
  TEST_CASE("a window bounds a cache's memory and its copying") {
    constexpr Index window = 200;
    const cpu::Device device;
    KvCache cache;
    append_positions(device, cache, 5000, window);
    Index copied = 0;
    for (Index step = 0; step < 3000; ++step) {
      const std::shared_ptr<const void> before = cache.keys().owner();
      append_positions(device, cache, 1, window);
      if (cache.keys().owner() != before) copied += window - 1;
      REQUIRE(cache.positions() == Ranges{{cache.length() - window, cache.length()}});
    }
    CHECK(to_values<Index>(cache.values()) == indices_of(cache.positions()));
    CHECK(copied <= 2 * 3000);
    CHECK(device.memory_stats().in_use <= 2 * (2 * window * Index{sizeof(float)}));
  }

  TEST_CASE("a cache says how far it can be cut back, and a refused cut changes nothing") {
    const cpu::Device device;
    KvCache cache(2);
    append_positions(device, cache, 5, 4);
    append_positions(device, cache, 5, 4);
    CHECK(cache.earliest_cut() == 0);
    append_positions(device, cache, 3, 4);
    CHECK(cache.earliest_cut() == 8);
    CHECK_FAILS(InvalidArgument,
                "of 13 tokens to 7: with a window of 4 and a rewind of 2 it has the keys for no "
                "length below 8",
                cache.truncate(7));
    CHECK_FAILS(InvalidArgument, "a KV cache of 13 tokens to 14", cache.truncate(14));
    CHECK_FAILS(InvalidArgument, "a KV cache of 13 tokens to -1", cache.truncate(-1));
    CHECK_FAILS(InvalidArgument, "a window of 4 cannot go on with one of 0",
                append_positions(device, cache, 1, 0));
    const Tensor two_rows = filled({2, 1, 1, 1}, 0);
    CHECK_FAILS(InvalidArgument, "f32 [1, 8, 1, 1] cannot take keys of f32 [2, 1, 1, 1]",
                cache.append(device, two_rows, two_rows, {{0, 1}}, 1, 4));
    CHECK((cache.length() == 13 && cache.positions() == Ranges{{5, 13}}));

    cache.truncate(8);
    append_positions(device, cache, 1, 4);
    CHECK(to_values<Index>(cache.keys()) == std::vector<Index>{5, 6, 7, 8});
    CHECK(cache.earliest_cut() == 8);
    cache.truncate(0);
    CHECK((cache.length() == 0 && cache.earliest_cut() == 0 && cache.positions().empty()));
    CHECK_NOTHROW(cache.append(device, two_rows, two_rows, {{0, 1}}, 1));
    CHECK_FAILS(InvalidArgument, "rewind cannot be negative, got -1", KvCache(-1));
  }

  TEST_CASE("a ring's members keep keys in proportion to their shares, in few ranges") {
    const std::vector<double> weights{1, 0, 3, 2, 2};
    for (const Index length : {1000, 4097, 1000000}) {
      for (const Index window : {0, 512}) {
        const Range live{window > 0 ? length - window : 0, length};
        const std::vector<Ranges> kept = detail::key_keepers(live, window, weights);
        for (std::size_t member = 0; member < kept.size(); ++member) {
          const double share = weights[member] / 8 * static_cast<double>(live.size());
          CHECK(std::abs(static_cast<double>(total_length(kept[member])) - share) <= share / 8);
          CHECK(kept[member].size() <= 8 * std::bit_width(detail::to_size(live.size())));
        }
      }
    }
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("windows, and caches that are cut back, match float64 on random meshes") {
    for (const int ranks : {1, 2, 3, 4, 6}) {
      on_ranks(ranks, [](const World& world) {
        Random random(detail::to_size(world.size()));
        for (int number = 0; number < 12; ++number) {
          const Mesh mesh(world, random_plan(random, world.size()), {.overlap_rows = number % 2});
          const Index count = number == 5 ? 300 : random.integer({1, 70});
          const Index window = number % 3 == 0 ? 0 : random.integer({1, count / 2 + 3});
          const AttentionTrial trial(random, {count, true, window, 1, number % 4 != 0});
          AttentionTrial mistaken = trial;
          mistaken.x = random.normal(trial.x.shape());
          INFO("trial ", number, " on ", mesh.plan().mesh(), " with a window of ", window);
          const Attention layer(mesh, trial.weights);
          CHECK(compare(trial.run(mesh, layer, {0, count}, nullptr), trial.want, near_float64));

          const Index rewind = random.integer({0, 6});
          KvCache cache(rewind);
          const Tensor got = host_zeros(trial.want.shape());
          const auto next_step = [&] {
            const Index most = random.uniform() < 0.6 ? 2 : count / 3 + 2;
            return intersect(Range{0, random.integer({1, most})}.shifted(cache.length()),
                             {0, count});
          };
          while (cache.length() < count) {
            const Range step = next_step();
            host_copy(got.slice(1, step), trial.run(mesh, layer, step, &cache));
            if (step.stop == count || random.uniform() < 0.7) continue;
            const Index before = cache.earliest_cut();
            mistaken.run(mesh, layer, next_step(), &cache);
            CHECK(cache.earliest_cut() <= std::max(before, step.stop - rewind));
            cache.truncate(std::max(cache.earliest_cut(), step.stop - random.integer({0, 8})));
          }
          CHECK(compare(got, trial.want, near_float64));
        }
      });
    }
  }

  TEST_CASE("a ring spreads decoded keys, and a step's calls do not grow with their number") {
    on_ranks(3, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"ring", 3}});
      for (const Index window : {0, 64}) {
        Random random(1);
        const AttentionTrial trial(random, {400, true, window});
        const Attention layer(mesh, trial.weights);
        KvCache cache;
        Tensors steps{trial.run(mesh, layer, {0, 5}, &cache)};
        for (Index position = 5; position < 400; ++position) {
          const auto step = [&] {
            steps.push_back(trial.run(mesh, layer, {position, position + 1}, &cache));
          };
          // The oldest range in the window, the later ones, and the new key.
          REQUIRE(calls_of(world.device(), "attention", step) <= 3);
        }
        CHECK(compare(concatenate(world.device(), steps, 1), trial.want, near_float64));
        const Index live = window > 0 ? window : 400;
        CHECK(total_length(cache.positions()) >= live / 4);
        CHECK(total_length(cache.positions()) <= live * 2 / 5);
      }
    });
  }

  TEST_CASE("a prompt in chunks takes few calls round a ring") {
    on_ranks(2, [](const World& world) {
      const Mesh mesh(world, MeshShape{{"ring", 2}});
      for (const Index window : {0, 256}) {
        for (const bool masked : {false, true}) {
          Random random(2);
          const AttentionTrial trial(random, {900, true, window, 0, masked});
          const Attention layer(mesh, trial.weights);
          KvCache cache;
          Tensors steps;
          for (const Range chunk : balanced_ranges(900, 4)) {
            const auto step = [&] { steps.push_back(trial.run(mesh, layer, chunk, &cache)); };
            // At most two ranges of the first chunk and two of this one, and one call for the rest.
            // A window's edge also crosses up to eight rounds, each a call of its own.
            CHECK(calls_of(world.device(), "attention", step) <= 5 + (window > 0 ? 8 : 0));
          }
          CHECK(compare(concatenate(world.device(), steps, 1), trial.want, near_float64));
        }
      }
    });
  }
}

}  // namespace tests
