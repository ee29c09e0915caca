// What the processor can do at most, on all of a rank's threads.

#include "cases.hpp"

namespace bench {
namespace {

/// The device's threads, on its cores.
cpu::detail::Workers workers_of(const World& world) {
  cpu::detail::Workers workers;
  workers.threads = world.device().options().threads;
  workers.cores = world.device().options().cores;
  return workers;
}

constexpr Index rounds = 20'000'000;
constexpr Index chains = 12;  // Enough to hide the latency, and few enough for the registers.

/// `step(sum, factor)` multiplies and adds.
template <class Floats>
[[gnu::always_inline]] inline float multiply_and_add(float seed, auto step) {
  Floats sums[chains];
  // Unless every loop over the sums is unrolled, they are kept in memory.
#pragma GCC unroll 12
  for (Index i = 0; i < chains; ++i) sums[i] = Floats{} + seed * static_cast<float>(i);
  const Floats factor = Floats{} + seed;
  for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) step(sum, factor);
  }
#pragma GCC unroll 12
  for (Index i = 1; i < chains; ++i) sums[0] += sums[i];
  return sums[0][0];
}

constexpr auto in_f32 = [](auto& sum, const auto& factor) { sum = sum * factor + factor; };

using Four = float __attribute__((vector_size(16)));
using Eight = float __attribute__((vector_size(32)));
using Sixteen = float __attribute__((vector_size(64)));

struct Loop {
  float (*run)(float seed);
  Index products;  // In one step.
};

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] float with_avx2(float seed) {
  return multiply_and_add<Eight>(seed, in_f32);
}
[[gnu::target("avx512f")]] float with_avx512(float seed) {
  return multiply_and_add<Sixteen>(seed, in_f32);
}

[[gnu::target("avx512f")]] float with_bf16_dots(float seed) {
  return multiply_and_add<Sixteen>(
      seed, [](Sixteen& sum, const Sixteen& factor) __attribute__((target("avx512f"))) {
        asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor));
      });
}

[[gnu::target("avx512f")]] float with_int8_dots(float seed) {
  return multiply_and_add<Sixteen>(
      seed, [](Sixteen& sum, const Sixteen& factor) __attribute__((target("avx512f"))) {
        asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
      });
}

/// Sums in 16 bits, which a real product must widen now and then.
[[gnu::target("avx2")]] float with_byte_pairs(float seed) {
  return multiply_and_add<Eight>(
      seed, [](Eight& sum, const Eight& factor) __attribute__((target("avx2"))) {
        Eight pairs;
        asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
                     : "+x"(sum), "=&x"(pairs)
                     : "x"(factor));
      });
}
#endif

/// The fastest way to multiply numbers of that type, which may be to widen them.
Loop fastest_loop([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  const cpu::Isa isa = cpu::best_isa();
  if (isa == cpu::Isa::avx512) {
    const auto dots = cpu::detail::dot_instructions(isa);
    if (dtype == DType::bf16 && dots.bf16) return {with_bf16_dots, 32};
    if (dtype == DType::i8 && dots.int8) return {with_int8_dots, 64};
  }
  if (dtype == DType::i8 && isa != cpu::Isa::portable) return {with_byte_pairs, 32};
  if (isa == cpu::Isa::avx512) return {with_avx512, 16};
  if (isa == cpu::Isa::avx2) return {with_avx2, 8};
#endif
  return {[](float seed) { return multiply_and_add<Four>(seed, in_f32); }, 4};
}

void time_arithmetic(benchmark::State& state, const World& world, DType dtype) {
  const cpu::detail::Workers workers = workers_of(world);
  const int threads = workers.threads;
  const Loop loop = fastest_loop(dtype);
  const auto on_one_thread = [&](Index /*index*/, int /*thread*/) {
    const volatile float seed = 0.5F;  // So that the compiler cannot work the sums out.
    benchmark::DoNotOptimize(loop.run(seed));
  };
  measure(
      state, world, [&] { workers.run(threads, threads, on_one_thread); },
      static_cast<double>(2 * rounds * chains * loop.products * threads * world.size()));
}

/// Each thread reads four streams, which is faster than one. Their length is no power of two, so
/// that they do not meet in one set of a cache.
void time_reading(benchmark::State& state, const World& world) {
  constexpr Index streams = 4;
  constexpr Index line = 16;
  const cpu::detail::Workers workers = workers_of(world);
  const int threads = workers.threads;
  const Index length = (12'000'000 / streams / threads | 1) * line;
  const Tensor memory = zeros(world.device(), {threads, streams, length}, DType::i32);
  const auto on_one_thread = [&](Index index, int /*thread*/) {
    const std::int32_t* words = memory.select(0, index).data<std::int32_t>();
    using Words = std::int32_t __attribute__((vector_size(16)));
    Words all{};
    for (Index i = 0; i < length; i += line) {
#pragma GCC unroll 4
      for (Index stream = 0; stream < streams; ++stream) {
        const auto* own = reinterpret_cast<const Words*>(words + stream * length + i);
        __builtin_prefetch(own + 32);
        all |= (own[0] | own[1]) | (own[2] | own[3]);
      }
    }
    const std::int32_t bits = all[0] | all[1] | all[2] | all[3];
    benchmark::DoNotOptimize(bits);
  };
  measure(state, world, [&] { workers.run(threads, threads, on_one_thread); });
  state.counters["gigabytes"] = static_cast<double>(memory.bytes() * world.size()) / 1e9;
}

}  // namespace

void add_limit_cases(const World& world) {
  for (const auto& [name, dtype] :
       {std::pair("f32", DType::f32), {"bf16", DType::bf16}, {"int8", DType::i8}}) {
    add_case(
        std::string("limit/arithmetic/") + name,
        [world, kind = dtype](benchmark::State& state) { time_arithmetic(state, world, kind); });
  }
  add_case("limit/reading", [=](benchmark::State& state) { time_reading(state, world); });
}

}  // namespace bench
