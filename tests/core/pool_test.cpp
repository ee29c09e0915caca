#include "tpkit/core/pool.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

constexpr Index megabyte = Index{1} << 20;

Index held_by(const MemoryStats& stats) { return stats.in_use + stats.cached; }

/// The host's memory, up to a limit.
struct ScarceMemory {
  void* allocate(Index bytes) const {
    Index total = bytes;
    for (const auto& [start, block] : *blocks) total += std::ssize(block);
    if (total > limit) throw std::bad_alloc();
    std::vector<char> block(detail::to_size(bytes));
    void* const start = block.data();
    (*blocks)[start] = std::move(block);
    return start;
  }

  void release(void* start) const { CHECK(blocks->erase(start) == 1); }

  Index limit;
  std::map<void*, std::vector<char>>* blocks;
};

}  // namespace

TEST_SUITE("core") {
  TEST_CASE("a device reuses freed memory") {
    const cpu::Device device;
    for (int pass = 0; pass < 3; ++pass) {
      const Tensor a = device.empty({1000, 1000});
      const Tensor b = device.empty({17});
      CHECK(device.memory_stats().in_use >= a.bytes() + b.bytes());
    }
    CHECK(device.memory_stats().system_allocations == 2);
    CHECK(device.memory_stats().in_use == 0);
  }

  TEST_CASE("large tensors of any size share the same memory") {
    const cpu::Device device;
    const std::byte* const start = device.empty({24 * megabyte}, DType::u8).address();
    for (const Index size : {3, 8, 5, 2, 7}) {
      Tensors three;
      for (int i = 0; i < 3; ++i) three.push_back(device.empty({size * megabyte}, DType::u8));
      // The middle one goes last, and has to join both of its neighbours.
      three[0] = three[2] = {};
    }
    CHECK(device.empty({24 * megabyte}, DType::u8).address() == start);
    CHECK(device.memory_stats().system_allocations == 1);
    CHECK(device.memory_stats().cached == 24 * megabyte);
  }

  TEST_CASE("live tensors never overlap, and a repeated pass asks the system for nothing") {
    const cpu::Device device;
    const auto pass = [&] {
      Random random(1);
      Tensors live(12);
      for (int step = 0; step < 2000; ++step) {
        Tensor& slot = detail::at(live, random.integer({0, 12}));
        slot = {};
        const Tensor fresh = device.empty({random.integer({1, 20 * megabyte})}, DType::u8);
        CHECK(reinterpret_cast<std::uintptr_t>(fresh.address()) % 64 == 0);
        CHECK(std::ranges::none_of(live, [&](const Tensor& other) {
          constexpr std::less<const std::byte*> before;
          return other && before(other.address(), fresh.address() + fresh.bytes()) &&
                 before(fresh.address(), other.address() + other.bytes());
        }));
        slot = fresh;
      }
      return device.memory_stats().system_allocations;
    };
    const Index after_first = pass();
    CHECK(pass() == after_first);
    CHECK(device.memory_stats().in_use == 0);
    CHECK(held_by(device.memory_stats()) < 2 * device.memory_stats().peak_in_use);
  }

  TEST_CASE("tensors that keep growing leave little behind") {
    const cpu::Device device;
    for (Index size = 2; size < 300; ++size) {
      device.empty({size * megabyte}, DType::u8);
      const MemoryStats stats = device.memory_stats();
      CHECK(held_by(stats) <= 64 * megabyte + 3 * stats.peak_in_use);
    }
  }

  TEST_CASE("a pool that runs short gives back what is unused, and asks only for what it needs") {
    std::map<void*, std::vector<char>> blocks;
    {
      const auto pool = std::make_shared<detail::Pool<ScarceMemory>>(ScarceMemory{16384, &blocks},
                                                                     /*arena_from*/ 1024);
      pool->allocate(512);
      pool->allocate(4096);
      const auto first = pool->allocate(12288);
      CHECK(blocks.size() == 1);
      const auto second = pool->allocate(4096);
      CHECK_THROWS_AS(pool->allocate(1024), std::bad_alloc);
      CHECK(pool->stats().in_use == 16384);
      CHECK(pool->stats().cached == 0);
    }
    CHECK(blocks.empty());
  }
}

}  // namespace tests
