#include <complex>

#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/ops/softmax.hpp"
#include "tpkit/ops/top_k.hpp"

#include "ops/kernel_cases.hpp"
#include "support/differences.hpp"

// Gain offsets, pairings, softmax and top-k.

namespace tests {
namespace {

using detail::at;

Tensor softmax64(const Tensor& x) {
  std::vector<double> values = to_values<double>(x);
  for (auto row = values.begin(); row != values.end(); row += x.size(-1)) {
    const std::span part(row, row + x.size(-1));
    double total = 0;
    for (double& value : part) total += value = std::exp(value);
    for (double& value : part) value /= total;
  }
  return from_values(values, x.shape());
}

/// By a stable sort of each row of x [rows, width], which holds no NaN.
TopK top_k64(const Tensor& x, Index k) {
  std::vector<double> values;
  std::vector<Index> indices;
  for (Index row = 0; row < x.size(0); ++row) {
    const std::vector<double> in = to_values<double>(x.select(0, row));
    std::vector<Index> order = indices_of(Ranges{{0, x.size(1)}});
    std::ranges::stable_sort(order, std::greater{}, [&](Index i) { return at(in, i); });
    for (Index i = 0; i < k; ++i) {
      indices.push_back(at(order, i));
      values.push_back(at(in, indices.back()));
    }
  }
  return {from_values(values, {x.size(0), k}), from_values(indices, {x.size(0), k})};
}

/// Turns x [batch, tokens, heads, head_dim] by angles [tokens, pairs].
Tensor turn64(const Tensor& x, const Tensor& angles, double magnitude, Pairing pairing) {
  std::vector<double> values = to_values<double>(x);
  const std::vector<double> by = to_values<double>(angles);
  const Index pairs = angles.size(1);
  for (Index head = 0; head < x.count() / x.size(3); ++head) {
    for (Index i = 0; i < pairs; ++i) {
      const bool halves = pairing == Pairing::halves;
      double& a = at(values, head * x.size(3) + (halves ? i : 2 * i));
      double& b = at(values, head * x.size(3) + (halves ? i + pairs : 2 * i + 1));
      const auto turned = std::complex(a, b) *
                          std::polar(magnitude, at(by, head / x.size(2) % x.size(1) * pairs + i));
      a = turned.real();
      b = turned.imag();
    }
  }
  return from_values(values, x.shape());
}

/// Holds `forward` and its gradients to `reference` on every instruction set.
void check_both_ways(const Tensors& inputs,
                     const std::function<Tensor(const cpu::Device&, const Tensors&)>& forward,
                     const Function& reference) {
  for (const cpu::Device& device : every_isa()) {
    CHECK(compare(forward(device, inputs), reference(inputs), rounded_once(inputs[0].dtype())));
    check_gradients(
        device, inputs, [&](const Tensors& x) { return forward(device, x); }, reference);
  }
}

}  // namespace

TEST_SUITE("ops") {
  TEST_CASE("a norm's gain is its offset plus its weight") {
    Random random(1);
    for (const DType dtype : compute_types) {
      check_both_ways(
          {host_clone(random.normal({2, 5, 37}), dtype), random.normal({37}, 0.1)},
          [](const cpu::Device& device, const Tensors& x) {
            return normalize(device, x[0], {.weight = x[1], .epsilon = 0.25F, .gain_offset = 1});
          },
          [](const Tensors& x) {
            return float64::times(float64::normalize(x[0], 37, 0.25),
                                  float64::plus(x[1], filled({1}, 1)));
          });
    }
  }

  TEST_CASE("heads turn in halves or as neighbours, scaled, after a norm with an offset") {
    Random random(2);
    for (const Pairing pairing : {Pairing::halves, Pairing::neighbours}) {
      for (const Index pairs : {0, 3, 19}) {
        // Angles this large lose their fractions in f32.
        const Tensor angles = tabulate(
            {5, pairs}, [&](Index) { return 1e7 * random.uniform(); },
            pairs == 3 ? DType::f32 : DType::f64);
        check_both_ways(
            {random.normal({2, 5, 3, 38}), random.normal({38})},
            [&](const cpu::Device& device, const Tensors& x) {
              return normalize_and_rotate(device, x[0], {x[1], 0.25F, {}, 1},
                                          rotation_by(device, angles, 1.25F, pairing));
            },
            [&](const Tensors& x) {
              const Tensor gain = float64::plus(x[1], filled({1}, 1));
              return turn64(float64::times(float64::normalize(x[0], 38, 0.25), gain), angles, 1.25,
                            pairing);
            });
      }
    }
    CHECK_FAILS(InvalidArgument, "angles are bf16 [2, 2], expected f32 or f64",
                rotation_by(cpu::Device(), host_zeros({2, 2}, DType::bf16)));
  }

  TEST_CASE("softmax and its gradient match float64") {
    Random random(3);
    for (const DType dtype : compute_types) {
      for (const Shape& shape : {Shape{7}, Shape{2, 3, 131}, Shape{0, 4}, Shape{4, 0}}) {
        check_both_ways(
            {host_clone(random.normal(shape, 3), dtype)},
            [](const cpu::Device& device, const Tensors& x) { return softmax(device, x[0]); },
            [](const Tensors& x) { return softmax64(x[0]); });
      }
    }
    const cpu::Device device;
    const Tensor wide = random.normal({1, 150000}, 3);
    CHECK(compare(softmax(device, wide), softmax64(wide), near_float64));
    CHECK(compare(softmax(device, floats({1e30F, -INFINITY, -INFINITY, -INFINITY}, {2, 2})),
                  floats({1, 0, 0, 0}, {2, 2})));
    CHECK(std::isnan(to_values<float>(softmax(device, floats({1, NAN}, {2})))[0]));
  }

  TEST_CASE("top-k is the start of a stable sort") {
    Random random(4);
    for (const Index width : {0, 1, 15, 16, 17, 128, 256, 257, 497, 4096, 4097, 20000}) {
      for (const Index k : {Index{0}, std::min<Index>(width, 1), width / 3, width}) {
        const Shape shape{random.integer({width > 0 ? 1 : 0, 3}), width};
        // 16-bit values tie often.
        const DType dtype = at(compute_types, random.integer({0, 3}));
        const Tensor x = scattered(host_clone(random.normal(shape), dtype), random);
        const TopK want = top_k64(x, k);
        for (const cpu::Device& device : every_isa()) {
          INFO("the top ", k, " of ", dtype, ' ', shape);
          const TopK got = top_k(device, x, k);
          CHECK(same_bytes(got.indices, want.indices));
          CHECK(same_bytes(got.values, host_clone(want.values, DType::f32)));
        }
      }
    }
  }

  TEST_CASE("top-k ranks NaN first and both zeros alike, and refuses too large a k") {
    const cpu::Device device;
    const Tensor x = floats({-INFINITY, -0.F, INFINITY, -NAN, 0, NAN, -INFINITY, -1e-45F}, {8});
    const TopK all = top_k(device, x, 8);
    CHECK(to_values<Index>(all.indices) == std::vector<Index>{3, 5, 2, 1, 4, 7, 0, 6});
    CHECK(std::isnan(to_values<float>(all.values)[0]));
    CHECK(top_k(device, host_zeros({2, 0, 5}), 3).indices.shape() == Shape{2, 0, 3});
    CHECK_FAILS(InvalidArgument, "cannot take the top 9 of 8 elements", top_k(device, x, 9));
  }

  TEST_CASE("a router's gradient passes through top-k and softmax") {
    check_both_ways(
        {Random(5).normal({9, 40})},
        [](const cpu::Device& device, const Tensors& x) {
          return top_k(device, softmax(device, x[0]), 4).values;
        },
        [](const Tensors& x) { return top_k64(softmax64(x[0]), 4).values; });
  }
}

}  // namespace tests
