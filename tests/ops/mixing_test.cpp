#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/delta_rule.hpp"

#include "ops/generic_device.hpp"
#include "support/differences.hpp"

// The delta rule, its convolution, and attention's rarer options, against plain float64.

namespace tests {
namespace {

/// One token at a time, by the definition. `x` is q, k, v, a, b, a_log and dt_bias.
Tensor delta_rule_by_tokens(const Tensors& x, const Ranges& sequences) {
  using detail::at;
  std::vector<std::vector<double>> in;
  for (const Tensor& one : x) in.push_back(to_values<double>(one));
  const Index heads = x[2].size(1);
  const Index keys = x[0].size(2);
  const Index values = x[2].size(2);
  std::vector<double> out(in[2].size());
  for (Index head = 0; head < heads; ++head) {
    for (const Range sequence : sequences) {
      std::vector<double> state(detail::to_size(keys * values));
      for (Index token = sequence.start; token < sequence.stop; ++token) {
        const Index row = token * heads + head;
        const auto unit = [&](const std::vector<double>& all) {
          const auto first = all.begin() + row / (heads / x[0].size(1)) * keys;
          std::vector<double> own(first, first + keys);
          const double length = std::sqrt(std::inner_product(first, first + keys, first, 1e-6));
          for (double& value : own) value /= length;
          return own;
        };
        const std::vector<double> q = unit(in[0]);
        const std::vector<double> k = unit(in[1]);
        const double rate =
            std::exp(at(in[5], head)) * std::log1p(std::exp(at(in[3], row) + at(in[6], head)));
        for (double& value : state) value *= std::exp(-rate);
        for (Index j = 0; j < values; ++j) {
          double error = at(in[2], row * values + j);
          for (Index i = 0; i < keys; ++i) error -= at(k, i) * at(state, i * values + j);
          for (Index i = 0; i < keys; ++i) {
            at(state, i * values + j) += at(k, i) * error / (1 + std::exp(-at(in[4], row)));
            at(out, row * values + j) += at(q, i) * at(state, i * values + j) / std::sqrt(keys);
          }
        }
      }
    }
  }
  return from_values(out, x[2].shape());
}

Tensor convolution_by_definition(const Tensors& x, const Ranges& sequences) {
  const std::vector<double> in = to_values<double>(x[0]);
  const std::vector<double> weight = to_values<double>(x[1]);
  const Index taps = x[1].size(0);
  const Index width = x[0].size(1);
  const auto element = [&](Index i) {
    const Index first = std::ranges::upper_bound(sequences, i / width, {}, &Range::stop)->start;
    double sum = 0;
    for (Index back = 0; back < taps && i / width - back >= first; ++back)
      sum += detail::at(in, i - back * width) *
             detail::at(weight, (taps - 1 - back) * width + i % width);
    return sum;
  };
  return tabulate(x[0].shape(), element, DType::f64);
}

/// The last trials have heads as wide as published ones, and decays so fast that they underflow.
Tensors drawn_delta_inputs(Random& random, int trial, Index tokens) {
  const Index key_heads = random.integer({1, 3});
  const Index heads = key_heads * random.integer({1, 4});
  const Shape keys{tokens, key_heads, trial == 10 ? 128 : random.integer({1, 40})};
  return {random.normal(keys),
          random.normal(keys),
          random.normal({tokens, heads, trial == 10 ? 128 : random.integer({1, 90})}),
          random.normal({tokens, heads}),
          random.normal({tokens, heads}),
          random.normal({heads}, 1, trial == 11 ? 2 : -2),
          random.normal({heads})};
}

DeltaRuleInputs delta_inputs_of(const Tensors& x) {
  return {x[0], x[1], x[2], x[3], x[4], x[5], x[6]};
}

Ranges drawn_sequences(Random& random) {
  Ranges sequences;
  for (const Index length : {random.integer({0, 100}), Index{32}, random.integer({0, 4})})
    sequences.push_back(Range{0, length}.shifted(total_length(sequences)));
  return sequences;
}

}  // namespace

TEST_SUITE("ops") {
  TEST_CASE("the delta rule and its gradients are those of the recurrence") {
    Random random(1);
    for (int trial = 0; trial < 12; ++trial) {
      INFO("trial ", trial);
      const cpu::Device device(
          {.threads = 2, .isa = trial % 3 == 0 ? cpu::Isa::portable : cpu::best_isa()});
      const Ranges sequences = drawn_sequences(random);
      const Tensors inputs = drawn_delta_inputs(random, trial, total_length(sequences));
      const auto want = [&](const Tensors& x) { return delta_rule_by_tokens(x, sequences); };
      CHECK(compare(delta_rule(device, delta_inputs_of(inputs), sequences), want(inputs),
                    near_float64));
      CHECK(compare(delta_rule(GenericDevice(), delta_inputs_of(inputs), sequences), want(inputs),
                    near_float64));
      check_gradients(
          device, inputs,
          [&](const Tensors& x) { return delta_rule(device, delta_inputs_of(x), sequences); }, want,
          1e-4);
    }
  }

  TEST_CASE("a causal convolution and its gradients stay inside each sequence") {
    Random random(2);
    const cpu::Device device;
    for (const Index taps : {1, 2, 4, 7}) {
      const Ranges sequences = drawn_sequences(random);
      const Tensors inputs{random.normal({total_length(sequences), 40 * taps + 1}),
                           random.normal({taps, 40 * taps + 1})};
      const auto got = [&](const Tensors& x) {
        return causal_convolution(device, x[0], x[1], sequences);
      };
      const auto want = [&](const Tensors& x) { return convolution_by_definition(x, sequences); };
      CHECK(compare(got(inputs), want(inputs), near_float64));
      check_gradients(device, inputs, got, want);
    }
  }

  TEST_CASE("a recurrence has the same bits in steps of any size, and leaves saved states alone") {
    Random random(3);
    const cpu::Device device;
    for (int trial = 0; trial < 12; ++trial) {
      const Tensors x = drawn_delta_inputs(random, trial, 150);
      const Tensor taps = random.normal({4, x[2].size(1) * x[2].size(2)});
      const auto run = [&](Range tokens, std::span<Tensor> history, std::span<DeltaState> state) {
        Tensors part = x;
        for (Tensor& one : std::span(part).first(5)) one = one.slice(0, tokens);
        const Ranges one{{0, tokens.size()}};
        part[2] = causal_convolution(device, part[2].flatten(1, 2), taps, one, history)
                      .reshape(part[2].shape());
        return delta_rule(device, delta_inputs_of(part), one, state);
      };
      const Tensor whole = run({0, 150}, {}, {});
      Tensors history(1);
      std::vector<DeltaState> state(1);
      for (Range step; step.stop < 150;) {
        step = {step.stop,
                std::min<Index>(step.stop + random.integer({0, trial % 2 == 0 ? 3 : 70}), 150)};
        auto saved = std::pair(history, state);
        CHECK(same_bytes(run(step, history, state), whole.slice(0, step)));
        CHECK(same_bytes(run(step, saved.first, saved.second), whole.slice(0, step)));
      }
    }
  }

  TEST_CASE("attention takes sinks, capped scores and values of another width") {
    Random random(4);
    const std::vector<cpu::Isa> isas = cpu::usable_isas();
    for (int trial = 0; trial < 18; ++trial) {
      INFO("trial ", trial);
      const Index tokens = random.integer({1, trial % 4 == 0 ? 130 : 20});
      const Index kv_heads = random.integer({1, 3});
      const Index heads = kv_heads * (trial % 7 == 1 ? 37 : random.integer({1, 4}));
      const Index head_dim = 2 * random.integer({1, 40});
      const DType dtype = trial % 5 == 4 ? DType::bf16 : DType::f32;
      const auto draw = [&](Index count, Index width) {
        return host_clone(random.normal({2, tokens, count, width}), dtype);
      };
      const Tensors inputs{draw(heads, head_dim), draw(kv_heads, head_dim),
                           draw(kv_heads, random.integer({1, 80})), random.normal({heads})};
      const float cap = trial % 3 == 0 ? 0 : 1.5F;
      const auto want = [&](const Tensors& x) {
        return float64::attention(
            x[0], x[1], x[2], [](Index, Index query, Index key) { return key <= query; }, cap,
            x[3]);
      };
      const auto check = [&](const auto& device) {
        const auto got = [&](const Tensors& x) {
          return attention(device, x[0], x[1], x[2],
                           {.mask = {true}, .score_cap = cap, .sinks = x[3]});
        };
        CHECK(
            compare(got(inputs), want(inputs), {.of_largest = dtype == DType::f32 ? 1e-5 : 1e-2}));
        check_gradients(cpu::Device(), inputs, got, want, dtype == DType::f32 ? 2e-5 : 2e-2);
      };
      check(cpu::Device({.threads = 2, .isa = detail::at(isas, trial % std::ssize(isas))}));
      if (tokens < 20 && heads < 10) check(GenericDevice());
    }
  }
}

}  // namespace tests
