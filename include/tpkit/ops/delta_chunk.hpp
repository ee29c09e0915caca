#pragma once

#include "tpkit/core/band.hpp"
#include "tpkit/core/tile.hpp"
#include "tpkit/ops/math.hpp"

// The gated delta rule for one head, a chunk of tokens at a time.
//
// Let S [key_dim, value_dim] be the state at the chunk's start, G_r the sum of the log decays of
// the chunk's tokens up to r, and D_rs = exp(G_r - G_s). Token r corrects the state by k_r u_r^T:
//
//   u_r = beta_r (v_r - exp(G_r) k_r S - the sum over s < r of D_rs (k_r . k_s) u_s)
//   o_r =               exp(G_r) q_r S + the sum over s <= r of D_rs (q_r . k_s) u_s
//
// The products with S are matrix products over the whole chunk, and S is rewritten only when a
// chunk is full. Until then its keys, corrections and decays are kept. Chunks end at fixed
// positions, so a token has the same bits in a prompt as in a decoding step.

namespace tpkit::detail {

/// How many tokens a chunk has.
inline constexpr Index delta_chunk = 32;

/// The inputs of `delta_rule`. The matrices have a row for each token.
struct DeltaTokens {
  Rows<const float> q, k, v, a, b;
  const float* a_log;
  const float* dt_bias;
  Index key_dim, value_dim, heads_per_key, first_in_group;

  /// The floats of one head's state.
  TPKIT_HOST_DEVICE Index state_size() const { return key_dim * value_dim; }
  /// The floats that one head keeps of an unfinished chunk.
  TPKIT_HOST_DEVICE Index open_size() const { return delta_chunk * (key_dim + value_dim + 1); }
  /// The floats of scratch for a head to take up to `tokens` at once.
  TPKIT_HOST_DEVICE Index scratch_size(Index tokens) const {
    return 2 * tokens * (key_dim + value_dim + delta_chunk + 1);
  }

  TPKIT_HOST_DEVICE Index key_start(Index head) const {
    return (first_in_group + head) / heads_per_key * key_dim;
  }
  TPKIT_HOST_DEVICE float log_decay(Index token, Index head) const {
    return -expf(a_log[head]) * softplus(a[token][head] + dt_bias[head]);
  }
  /// What brings a query or a key to unit length.
  TPKIT_HOST_DEVICE float inverse_length(const float* x, auto lanes) const {
    return inverse_root(lanes.sum(key_dim, [&](Index i) { return x[i] * x[i]; }) + 1e-6F);
  }
  TPKIT_HOST_DEVICE float query_scale() const { return inverse_root(static_cast<float>(key_dim)); }
};

/// e^x, or zero if that is negligible, which spares the products subnormal numbers.
TPKIT_HOST_DEVICE inline float decay(float x) {
  return bit_cast<float>(choose(x < -60, 0, bit_cast<std::uint32_t>(exponential(x))));
}

/// One head's current chunk. After `extend` has taken n tokens, rows 0 to n - 1 of the scratch
/// tiles belong to their keys, and the next n to their queries.
struct DeltaChunk {
  const DeltaTokens& in;
  Index head;
  // The unfinished chunk:
  Tile keys;         // [key_dim, chunk]
  Tile corrections;  // [chunk, value_dim]: u
  float* decays;     // [chunk]: G
  // Scratch:
  Tile unit;    // [2 n, key_dim]: k and q, normalised.
  Tile sums;    // [2 n, value_dim]: u / beta, and o.
  Tile scores;  // [2 n, chunk]: what multiplies each u_s in `sums`.
  float* betas;

  TPKIT_HOST_DEVICE DeltaChunk(const DeltaTokens& tokens, Index number, float* open, float* scratch,
                               Index most)
      : in(tokens),
        head(number),
        keys{open, delta_chunk},
        corrections{keys[in.key_dim], in.value_dim},
        decays(corrections[delta_chunk]),
        unit{scratch, in.key_dim},
        sums{unit[2 * most], in.value_dim},
        scores{sums[2 * most], delta_chunk},
        betas(scores[2 * most]) {}

  /// Adds the `n` tokens from `first` on to the `filled` that the chunk has. A null `state` is
  /// zero.
  TPKIT_HOST_DEVICE void extend(float* state, Index first, Index n, Index filled,
                                auto lanes) const {
    load(first, n, filled, lanes);
    const auto zero = [](Index /*row*/, Index /*column*/) { return 0.F; };
    fill(lanes, sums, 2 * n, in.value_dim, zero);
    fill(lanes, scores, 2 * n, delta_chunk, zero);
    if (state)
      add_product(lanes, sums, unit, {state, in.value_dim}, 2 * n, in.value_dim, in.key_dim);
    add_product(lanes, scores, unit, keys, 2 * n, delta_chunk, in.key_dim);

    for (Index r = 0; r < n; ++r) {
      const Index place = filled + r;
      const float since_start = decay(decays[place]);
      const float* const v = in.v[first + r] + head * in.value_dim;
      weigh(scores, r, n, place, lanes);
      lanes.for_each(in.value_dim, [&](Index j) {
        sums[r][j] = v[j] - since_start * sums[r][j];
        sums[n + r][j] *= since_start;
      });
      add_product(lanes, sums.from(r), scores.from(r), corrections, 1, in.value_dim, place);
      lanes.for_each(in.value_dim, [&](Index j) { corrections[place][j] = betas[r] * sums[r][j]; });
      add_product(lanes, sums.from(n + r), scores.from(n + r), corrections, 1, in.value_dim,
                  place + 1);
    }
  }

  /// Multiplies the key's and the query's row of token `r` in `pairs` by -D and D, and clears the
  /// columns of the tokens that they do not see. The token is at `place` in the chunk.
  TPKIT_HOST_DEVICE void weigh(Tile pairs, Index r, Index n, Index place, auto lanes) const {
    const float own = decays[place];
    lanes.for_each(place, [&](Index s) {
      const float between = decay(own - decays[s]);
      pairs[r][s] *= -between;
      pairs[n + r][s] *= between;
    });
    lanes.for_each(delta_chunk - place, [&](Index s) { pairs[r][place + s] = 0; });
    lanes.for_each(delta_chunk - place - 1, [&](Index s) { pairs[n + r][place + 1 + s] = 0; });
  }

  /// Writes the state after a full chunk to `to`, which may be `from`. A null `from` is zero.
  TPKIT_HOST_DEVICE void close(const float* from, float* to, auto lanes) const {
    const float last = decays[delta_chunk - 1];
    for (Index s = 0; s < delta_chunk; ++s) {
      const float until_end = decay(last - decays[s]);
      lanes.for_each(in.value_dim, [&](Index j) { corrections[s][j] *= until_end; });
    }
    const float kept = decay(last);
    lanes.for_each(in.state_size(), [&](Index i) { to[i] = from ? kept * from[i] : 0; });
    add_product(lanes, {to, in.value_dim}, keys, corrections, in.key_dim, in.value_dim,
                delta_chunk);
  }

 private:
  TPKIT_HOST_DEVICE void load(Index first, Index n, Index filled, auto lanes) const {
    lanes.for_each(1, [&](Index) {
      for (Index r = 0, place = filled; r < n; ++r, ++place) {
        betas[r] = sigmoid(in.b[first + r][head]);
        decays[place] = (place > 0 ? decays[place - 1] : 0) + in.log_decay(first + r, head);
      }
    });
    for (Index r = 0; r < n; ++r) {
      const float* const k = in.k[first + r] + in.key_start(head);
      const float* const q = in.q[first + r] + in.key_start(head);
      const float of_k = in.inverse_length(k, lanes);
      const float of_q = in.inverse_length(q, lanes) * in.query_scale();
      lanes.for_each(in.key_dim, [&](Index i) {
        unit[r][i] = k[i] * of_k;
        unit[n + r][i] = q[i] * of_q;
      });
      lanes.for_each(in.key_dim, [&](Index i) { keys[i][filled + r] = unit[r][i]; });
    }
  }
};

/// One sequence of a call, as the kernels see it. The arrays have all the heads.
struct DeltaSequence {
  Range tokens;
  Index filled = 0;             // The earlier tokens in its unfinished chunk.
  float* state = nullptr;       // Null if it is zero. It is only read.
  const float* open = nullptr;  // That chunk; null if there is none.
  float* new_state = nullptr;   // Null unless a chunk ends.
  float* new_open = nullptr;
};

/// A kernel's row is one head of one sequence.
struct DeltaRule {
  DeltaTokens in;
  const DeltaSequence* sequences;
  Index count;
  Index most;  // The most tokens of any sequence, up to a chunk.
  Rows<float> scratch;
  Rows<float> out;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const DeltaSequence own = sequences[row % count];
    const Index head = row / count;
    float* const open = own.new_open + head * in.open_size();
    const float* const before = own.open ? own.open + head * in.open_size() : nullptr;
    lanes.for_each(in.open_size(), [&](Index i) { open[i] = before ? before[i] : 0; });

    const DeltaChunk chunk(in, head, open, scratch[row], most);
    float* state = own.state ? own.state + head * in.state_size() : nullptr;
    for (Index first = own.tokens.start, filled = own.filled; first < own.tokens.stop; filled = 0) {
      const Index n = clamped(own.tokens.stop - first, 0, delta_chunk - filled);
      chunk.extend(state, first, n, filled, lanes);
      fill(lanes, {out[first] + head * in.value_dim, out.stride}, n, in.value_dim,
           [&](Index r, Index j) { return chunk.sums[n + r][j]; });
      first += n;
      if (filled + n < delta_chunk) break;
      float* const next = own.new_state + head * in.state_size();
      chunk.close(state, next, lanes);
      state = next;
    }
  }
};

}  // namespace tpkit::detail
