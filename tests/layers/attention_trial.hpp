#pragma once

#include "tpkit/layers/attention.hpp"

#include "support/float64.hpp"

namespace tests {

inline Linear random_linear(Random& random, Index outputs, Index inputs, double deviation = 1) {
  return {random.normal({outputs, inputs}, deviation), random.normal({outputs})};
}

inline Tensor apply64(const Tensor& x, const Linear& layer) {
  return float64::linear(x, layer.weight.codes, layer.bias);
}

/// Any factorisation of the ranks, with unequal shares half of the time.
inline Plan random_plan(Random& random, int ranks) {
  std::array<int, 3> sizes{1, 1, 1};
  for (int factor = 2, left = ranks; left > 1; ++factor) {
    for (; left % factor == 0; left /= factor) detail::at(sizes, random.integer({0, 3})) *= factor;
  }
  const std::vector<double> shares = to_values<double>(random.integers({ranks}, {1, 5}));
  return {{{"tp", sizes[0]}, {"sp", sizes[1]}, {"ring", sizes[2]}},
          random.uniform() < 0.5 ? shares : std::vector<double>{}};
}

/// What a trial does not draw at random.
struct Fixed {
  std::optional<Index> tokens{};
  std::optional<bool> causal{};
  Index window = 0;
  float gain_offset = 0;
  bool masked = true;
};

/// An attention layer with its options drawn at random, and its answer in float64.
struct AttentionTrial {
  explicit AttentionTrial(Random& random, const Fixed& fixed = {}) {
    const Index kv_heads = random.integer({1, 4});
    const Index heads = kv_heads * random.integer({1, 4});
    const Index head_dim = random.integer({2, 11});
    const Shape shape{random.integer({1, 3}), fixed.tokens.value_or(random.integer({1, 30})),
                      random.integer({1, 20})};
    x = random.normal(shape);
    const std::array projections{random_linear(random, heads * head_dim, shape[2], 0.3),
                                 random_linear(random, kv_heads * head_dim, shape[2], 0.3),
                                 random_linear(random, kv_heads * head_dim, shape[2])};
    weights = {projections[0], projections[1],
               projections[2], random_linear(random, shape[2], heads * head_dim),
               head_dim,       fixed.causal.value_or(random.uniform() < 0.6)};
    weights.window = fixed.window;
    weights.q_norm.gain_offset = weights.k_norm.gain_offset = fixed.gain_offset;
    frequencies = rotary_frequencies(random.integer({0, head_dim / 2 + 1}), 50);

    const Index norm = random.integer({0, 3});  // None, per head, or across heads.
    std::array<Tensor, 3> qkv;
    for (std::size_t part = 0; part < 3; ++part) {
      Tensor y = apply64(x, projections[part]);
      if (part < 2 && norm > 0) {
        const Tensor& gain = (part == 0 ? weights.q_norm : weights.k_norm).weight =
            random.normal({norm == 1 ? head_dim : y.size(-1)});
        y = float64::times(float64::normalize(y, gain.count(), 1e-5),
                           float64::plus(gain, filled({1}, fixed.gain_offset)));
      }
      y = y.unflatten(-1, {y.size(-1) / head_dim, head_dim});
      qkv[part] = part < 2 ? float64::rotate(y, frequencies) : y;
    }

    const Shape tokens{shape[0], shape[1]};
    const Tensor shown = random.integers(tokens, {random.uniform() < 0.5 ? 0 : 1, 4});
    const Index run = random.integer({1, 40});
    inputs.key_mask = host_clone(shown, DType::u8);
    inputs.sequence_ids =
        tabulate(tokens, [&](Index i) -> Index { return i % shape[1] / run; }, DType::i32);
    if (!fixed.masked) inputs = {};
    const Tensor mixed =
        float64::attention(qkv[0], qkv[1], qkv[2], [&](Index batch, Index query, Index key) {
          return (!weights.causal || key <= query) &&
                 (fixed.window == 0 || query - key < fixed.window) &&
                 (!fixed.masked ||
                  (shown.data<Index>()[batch * shape[1] + key] != 0 && query / run == key / run));
        });
    want = apply64(mixed.flatten(-2, -1), weights.out);
  }

  /// The layer's whole output for the tokens `range`.
  Tensor run(const Mesh<World>& mesh, const Attention<World>& layer, Range range,
             KvCache* cache) const {
    const TokenShare tokens =
        mesh.tokens(range.size(), weights.causal ? TokenOrder::zigzag : TokenOrder::consecutive);
    std::vector<Index> positions = indices_of(tokens.gathered);
    for (Index& position : positions) position += range.start;
    AttentionInputs given = inputs;
    given.rotation = make_rotation(mesh.device(),
                                   from_values(positions, {std::ssize(positions), 1}), frequencies);
    return all_tokens(
        mesh, layer.forward(own_tokens(mesh, x.slice(1, range), tokens), tokens, given, cache),
        tokens);
  }

  Tensor x;
  AttentionWeights weights;
  AttentionInputs inputs;
  std::vector<float> frequencies;
  Tensor want;
};

}  // namespace tests
