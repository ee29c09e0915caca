#include <numeric>

#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/linear.hpp"

#include "cases.hpp"

namespace bench {
namespace {

double dot(const Tensor& a, const Tensor& b) {
  const std::vector<double> x = to_values<double>(a);
  return std::inner_product(x.begin(), x.end(), to_values<double>(b).begin(), 0.0);
}

/// The products of the vector `x` with each row of `rows`, in float64.
std::vector<double> dots(const Tensor& x, const Tensor& rows) {
  std::vector<double> results;
  for (Index row = 0; row < rows.size(0); ++row) results.push_back(dot(x, rows.select(0, row)));
  return results;
}

void time_linear(benchmark::State& state, const World& world, const std::string& format,
                 Index rows) {
  Random random(1);
  const cpu::Device& device = world.device();
  const Linear layer =
      upload(device, Linear{random_weight(random, inner, hidden, format)}, DType::f32);
  const Tensor x = upload(device, uniform(random, {rows, hidden}));
  const std::vector<double> want = dots(x.select(0, rows - 1), dequantize(device, layer.weight));
  expect(compare(linear(device, x, layer).select(0, rows - 1), from_values(want),
                 {.of_largest = 1e-5}));
  measure(
      state, world, [&] { linear(device, x, layer); },
      static_cast<double>(2 * rows * hidden * inner));
}

void time_attention(benchmark::State& state, const World& world, Index tokens, Index count) {
  Random random(2);
  const Tensor qkv = upload(world.device(), uniform(random, {3, tokens, count, head_dim}));
  const auto attend = [&] {
    return attention(world.device(), qkv.select(0, 0), qkv.select(0, 1), qkv.select(0, 2));
  };

  const Tensor head = qkv.select(2, count - 1);
  std::vector<double> weights = dots(head.select(0, 0).select(0, tokens - 1), head.select(0, 1));
  for (double& weight : weights) weight = std::exp(weight / std::sqrt(head_dim));
  const double total = std::reduce(weights.begin(), weights.end());
  for (double& weight : weights) weight /= total;
  expect(compare(attend().select(0, tokens - 1).select(0, count - 1),
                 from_values(dots(from_values(weights), head.select(0, 2).transpose(0, 1))),
                 {.of_largest = 1e-5}));
  measure(state, world, attend, static_cast<double>(4 * tokens * tokens * count * head_dim));
}

/// Causal attention and its gradient over sequences of 128 tokens, in one row or in a row each.
void time_sequences(benchmark::State& state, const World& world, Index tokens, bool packed) {
  Random random(3);
  const cpu::Device& device = world.device();
  const Index rows = packed ? 1 : tokens / 128;
  const Tensor qkv = upload(device, uniform(random, {3, rows, tokens / rows, 4, 64}));
  std::vector<std::int32_t> ids;
  for (Index token = 0; token < tokens; ++token)
    ids.push_back(static_cast<std::int32_t>(token / 128));
  const AttentionMask mask{.causal = true,
                           .sequence_ids = packed ? from_values(ids, {1, tokens}) : Tensor{}};
  measure(state, world, [&] {
    const Tape tape(device);
    const Tensor x = tape.watch(qkv);
    tape.backward(sum(
        device, attention(device, x.select(0, 0), x.select(0, 1), x.select(0, 2), {.mask = mask})));
  });
}

/// A head's loss and its gradient, over 128,000 token ids. It reports the peak of its own pool.
void time_loss(benchmark::State& state, const World& world, Index tokens) {
  cpu::run_threads(1, [&](const auto& alone) {
    Random random(4);
    const Mesh mesh(alone, Plan());
    const VocabParallelHead head(mesh, Linear{uniform(random, {128000, 64}, 0.125)});
    const Tensor x = uniform(random, {1, tokens, 64});
    const Tensor labels = from_values(indices_of(Ranges{{0, tokens}}), {1, tokens});
    measure(state, world, [&] {
      const Tape tape(mesh.device());
      tape.backward(
          sum(mesh.device(), head.forward_losses(tape.watch(x), labels, mesh.tokens(tokens))));
    });
    state.counters["peak_mb"] = static_cast<double>(mesh.device().memory_stats().peak_in_use) / 1e6;
  });
}

}  // namespace

void add_kernel_cases(const World& world) {
  for (const Index tokens : {8192, 81920}) {
    for (const bool packed : {false, true}) {
      add_case(detail::concat("sequences/", packed ? "packed/" : "rows/", tokens),
               [=](benchmark::State& state) { time_sequences(state, world, tokens, packed); })
          ->Iterations(5);
    }
  }
  for (const Index tokens : {4000, 40000}) {
    add_case(detail::concat("loss/", tokens), [=](benchmark::State& state) {
      time_loss(state, world, tokens);
    })->Iterations(1);
  }
  add_case("attention/4096x8", [=](benchmark::State& state) {
    time_attention(state, world, 4096, 8);
  })->Iterations(5);
  for (const char* format : {"f32", "bf16", "nvfp4"}) {
    for (const Index rows : {1, 64, 1024}) {
      add_case(detail::concat("linear/", format, '/', rows), [=](benchmark::State& state) {
        time_linear(state, world, format, rows);
      })->Iterations(std::max<Index>(100 / rows, 5));
    }
  }
}

}  // namespace bench
