#include <numeric>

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

}  // namespace

void add_kernel_cases(const World& world) {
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
