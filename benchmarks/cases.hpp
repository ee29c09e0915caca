#pragma once

#include <chrono>
#include <functional>
#include <string>

#include <benchmark/benchmark.h>

#include "tpkit/all.hpp"

namespace bench {

using namespace tpkit;
using World = AnyCommunicator<cpu::Device>;

// MiniMax-H3's real widths.
inline constexpr Index hidden = 5376;
inline constexpr Index heads = 56;
inline constexpr Index head_dim = 128;
inline constexpr Index inner = heads * head_dim;
inline constexpr Index ffn = 14336;

void add_block_cases(const World& world);
void add_collective_cases(const World& world);
void add_experts_cases(const World& world);
void add_kernel_cases(const World& world);
void add_limit_cases(const World& world);
void add_mixer_cases(const World& world);
void add_peer_cases(const World& world);
void add_pipeline_cases(const World& world);
void add_ragged_cases(const World& world);
void add_training_cases(const World& world);

inline benchmark::internal::Benchmark* add_case(
    const std::string& name, const std::function<void(benchmark::State&)>& body) {
  return benchmark::RegisterBenchmark(name.c_str(), body)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}

/// Times `work` by its slowest rank. All ranks see the same times, and so agree on when to stop.
inline void measure(benchmark::State& state, const World& world, const std::function<void()>& work,
                    double flop = 0) {
  double total = 0;
  while (state.KeepRunning()) {
    barrier(world);
    const auto start = std::chrono::steady_clock::now();
    work();
    const double mine = Seconds(std::chrono::steady_clock::now() - start).count();
    const double slowest =
        to_values<double>(all_reduce(world, from_values(std::vector{mine}), Reduction::max))[0];
    state.SetIterationTime(slowest);
    total += slowest;
  }
  if (flop > 0)
    state.counters["gflops"] = flop * static_cast<double>(state.iterations()) / total / 1e9;
}

inline void expect(const Comparison& result) {
  if (!result) throw Error(detail::concat("a benchmark's result is wrong: ", result));
}

/// Uniform values with that standard deviation, which are quicker to draw than normal ones.
inline Tensor uniform(Random& random, const Shape& shape, double deviation = 1) {
  Tensor tensor = host_tensor(shape);
  for (float& value : std::span(tensor.data<float>(), detail::to_size(shape.count()))) {
    value = static_cast<float>((random.uniform() - 0.5) * std::sqrt(12) * deviation);
  }
  return tensor;
}

/// A weight in "f32", "bf16" or "nvfp4", on the host.
inline Matrix random_weight(Random& random, Index outputs, Index inputs,
                            const std::string& format) {
  const Tensor values = uniform(random, {outputs, inputs}, 1 / std::sqrt(inputs));
  if (format != "nvfp4") return format == "f32" ? values : host_clone(values, DType::bf16);
  const cpu::Device device({.threads = 1});
  return quantize_nvfp4(device, values,
                        nvfp4_global_scale(device, amax(device, values), Dialect::comfy),
                        Dialect::comfy);
}

inline constexpr Index small_llama_vocabulary = 8192;

/// Seeded weights with SmolLM2-135M's widths. `window` is a sliding window's length, in JSON.
inline Checkpoint small_llama(Index blocks, const std::string& window = "null") {
  const Config config = Config::parse(
      detail::concat(R"({"model_type": "mistral", "hidden_size": 576, "intermediate_size": 1536,
          "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": )",
                     blocks, R"(, "vocab_size": )", small_llama_vocabulary,
                     R"(, "sliding_window": )", window, '}'),
      "the config");
  const WeightSource source = WeightSource::shapes();
  mistral_spec(config).weights(source);
  return Checkpoint(random_weights(source.statement().schema(), 1), config);
}

}  // namespace bench
