#include "layers/attention_trial.hpp"

namespace tests {
namespace {

/// Appends `count` tokens whose values are their positions. All scores are equal, so it returns the
/// mean position that the last token sees.
float append_positions(const cpu::Device& device, KvCache& cache, Index count, Index window,
                       Index batch = 1) {
  const Tensor values = tabulate({batch, count, 1, 1}, [&](Index i) { return cache.length() + i; });
  const Tensor out = cache
                         .attend(device, {}, host_zeros(values.shape()), values, values,
                                 {{.causal = true, .window = window}}, DType::f32)
                         .out;
  return to_values<float>(out).back();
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
  TEST_CASE("a window bounds a cache's memory") {
    constexpr Index window = 200;
    const cpu::Device device;
    KvCache cache;
    for (Index step = 0; step < 3000; ++step) append_positions(device, cache, 1, window);
    CHECK(append_positions(device, cache, 1, window) == 2900.5F);
    CHECK(device.memory_stats().in_use <= 2 * (2 * window * Index{sizeof(float)}));
  }

  TEST_CASE("a cache says how far it can be cut back, and a refused cut changes nothing") {
    const cpu::Device device;
    KvCache cache(2);
    append_positions(device, cache, 68, 4);
    append_positions(device, cache, 1, 4);
    CHECK(cache.earliest_cut() == 0);
    append_positions(device, cache, 3, 4);
    CHECK(cache.earliest_cut() == 67);
    CHECK_FAILS(InvalidArgument,
                "of 72 tokens to 66: with a window of 4 and a rewind of 2 it has the keys for no "
                "length below 67",
                cache.truncate(66));
    CHECK_FAILS(InvalidArgument, "a KV cache of 72 tokens to 73", cache.truncate(73));
    CHECK_FAILS(InvalidArgument, "a KV cache of 72 tokens to -1", cache.truncate(-1));
    CHECK_FAILS(InvalidArgument, "a window of 4 cannot go on with one of 0",
                append_positions(device, cache, 1, 0));
    CHECK_FAILS(InvalidArgument, "1 batch items cannot take keys of shape [2, 1, 1, 1]",
                append_positions(device, cache, 1, 4, 2));
    CHECK(cache.length() == 72);

    cache.truncate(67);
    CHECK(append_positions(device, cache, 1, 4) == 65.5F);
    CHECK(cache.earliest_cut() == 67);
    cache.truncate(0);
    CHECK((cache.length() == 0 && cache.earliest_cut() == 0));
    CHECK_NOTHROW(append_positions(device, cache, 1, 0, 2));
    KvCache keeping_all(std::numeric_limits<Index>::max());
    for (const Index count : {200, 1}) append_positions(device, keeping_all, count, 4);
    CHECK(keeping_all.earliest_cut() == 0);
    CHECK_FAILS(InvalidArgument, "rewind cannot be negative, got -1", KvCache(-1));
  }

  TEST_CASE("a ring's members hold pages in proportion to their shares") {
    const std::vector<double> weights{1, 0, 3, 2, 2};
    for (const Index length : {1000, 4097, 1000000}) {
      for (int member = 0; member < std::ssize(weights); ++member) {
        detail::PageTable<> table(0, 0, {weights, member});
        const std::array step{detail::Growth{0, length}};
        table.grow(step);
        const double share =
            detail::at(weights, member) / 8 * static_cast<double>(table.pages_in_use());
        CHECK(std::abs(static_cast<double>(table.pool_pages()) - share) <= 1);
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
          const Index count = number % 6 == 5 ? 300 : random.integer({1, 70});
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

  TEST_CASE("a step on a ring is one attention call, however many keys there are") {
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
          REQUIRE(calls_of(world.device(), "attention", step) == 1);
        }
        CHECK(compare(concatenate(world.device(), steps, 1), trial.want, near_float64));
      }
    });
  }

  TEST_CASE("a prompt in chunks takes one call for each on a ring") {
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
            CHECK(calls_of(world.device(), "attention", step) == 1);
          }
          CHECK(compare(concatenate(world.device(), steps, 1), trial.want, near_float64));
        }
      }
    });
  }
}

}  // namespace tests
