#pragma once

#include "tpkit/ops/delta_chunk.hpp"

// The backward of the gated delta rule, in the terms of delta_chunk.hpp. It runs forward again to
// get the state at the start of each chunk, and then takes the chunks from the last to the first.

namespace tpkit::detail {

/// Each has a row for each token. `q` and `k` have a head for each value head.
struct DeltaGradients {
  Rows<const float> out;
  Rows<float> q, k, v, a, b;
  Rows<float> a_log;  // Each token's term of that gradient.
};

/// The gradients of one `DeltaChunk` of n tokens, whose rows are arranged as its own are.
struct DeltaChunkGradient {
  const DeltaChunk& chunk;
  const DeltaTokens& in;
  const DeltaGradients& d;
  Tile d_state;    // [key_dim, value_dim]: of the state after the chunk, and then of that before.
  Tile d_sums;     // [2 n, value_dim]
  Tile d_scores;   // [2 n, chunk]
  Tile d_unit;     // [2 n, key_dim]: of k and q where they read the state and earlier tokens.
  Tile d_written;  // [n, key_dim]: of k where later tokens and the next state read it.
  float* spare;    // A transposed matrix of `value_dim` rows.

  TPKIT_HOST_DEVICE static Index scratch_size(const DeltaTokens& in) {
    return 2 * in.state_size() + delta_chunk * (3 * (in.key_dim + in.value_dim) + 2 * delta_chunk);
  }

  TPKIT_HOST_DEVICE DeltaChunkGradient(const DeltaChunk& of, const DeltaGradients& gradients,
                                       float* scratch)
      : chunk(of),
        in(of.in),
        d(gradients),
        d_state{scratch, in.value_dim},
        d_sums{d_state[in.key_dim], in.value_dim},
        d_scores{d_sums[2 * delta_chunk], delta_chunk},
        d_unit{d_scores[2 * delta_chunk], in.key_dim},
        d_written{d_unit[2 * delta_chunk], in.key_dim},
        spare(d_written[delta_chunk]) {}

  /// `chunk` has just taken the `n` tokens from `first` on, after `state`.
  TPKIT_HOST_DEVICE void run(float* state, Index first, Index n, auto lanes) const {
    to_corrections(first, n, lanes);
    const float d_last_decay = to_keys_and_state(state, n, lanes);
    to_tokens(first, n, d_last_decay, lanes);
  }

 private:
  /// Sets c [rows, columns] to a b^T, where both have `value_dim` columns.
  TPKIT_HOST_DEVICE void times_transposed(Tile c, Tile a, Tile b, Index rows, Index columns,
                                          auto lanes) const {
    fill(lanes, {spare, columns}, in.value_dim, columns, [&](Index j, Index i) { return b[i][j]; });
    fill(lanes, c, rows, columns, [](Index /*row*/, Index /*column*/) { return 0.F; });
    add_product(lanes, c, a, {spare, columns}, rows, columns, in.value_dim);
  }

  TPKIT_HOST_DEVICE static void scale(float* row, Index count, float factor, auto lanes) {
    lanes.for_each(count, [&](Index i) { row[i] *= factor; });
  }

  TPKIT_HOST_DEVICE static float dot(const float* a, const float* b, Index count, auto lanes) {
    return lanes.sum(count, [&](Index i) { return a[i] * b[i]; });
  }

  /// Fills `d_sums`, and writes the gradients of v and b.
  TPKIT_HOST_DEVICE void to_corrections(Index first, Index n, auto lanes) const {
    const Index width = in.value_dim;
    const Index start = chunk.head * width;
    fill(lanes, d_sums, n, width, [](Index /*row*/, Index /*column*/) { return 0.F; });
    fill(lanes, d_sums.from(n), n, width,
         [&](Index r, Index j) { return d.out[first + r][start + j]; });
    add_product(lanes, d_sums, chunk.unit, d_state, n, width, in.key_dim);
    for (Index s = 0; s < n; ++s)
      scale(d_sums[s], width, decay(chunk.decays[n - 1] - chunk.decays[s]), lanes);
    add_product(lanes, d_sums, chunk.scores.from(n).transposed(), d_sums.from(n), n, width, n);
    for (Index r = n - 1; r >= 0; --r) {
      add_product(lanes, d_sums.from(r), chunk.scores.from(r + 1, r).transposed(),
                  d_sums.from(r + 1), 1, width, n - 1 - r);
      const float beta = chunk.betas[r];
      const float d_beta = dot(d_sums[r], chunk.sums[r], width, lanes);
      lanes.for_each(1, [&](Index) { d.b[first + r][chunk.head] = d_beta * beta * (1 - beta); });
      lanes.for_each(width, [&](Index j) { d.v[first + r][start + j] = d_sums[r][j] *= beta; });
    }
  }

  /// Fills `d_unit` and `d_written`, and takes `d_state` to the chunk's start. Returns what the
  /// last token's G gets through the next state.
  TPKIT_HOST_DEVICE float to_keys_and_state(float* state, Index n, auto lanes) const {
    const Index width = in.key_dim;
    const float last = chunk.decays[n - 1];
    times_transposed(d_scores, d_sums, chunk.corrections, 2 * n, n, lanes);
    times_transposed(d_written, chunk.corrections, d_state, n, width, lanes);
    scale(d_state.data, in.state_size(), decay(last), lanes);
    float d_last = dot(d_state.data, state, in.state_size(), lanes);
    for (Index r = 0; r < n; ++r) {
      chunk.weigh(d_scores, r, n, r, lanes);
      scale(d_sums[r], in.value_dim, -decay(chunk.decays[r]), lanes);
      scale(d_sums[n + r], in.value_dim, decay(chunk.decays[r]), lanes);
      scale(d_written[r], width, decay(last - chunk.decays[r]), lanes);
      d_last += dot(d_written[r], chunk.unit[r], width, lanes);
    }
    times_transposed(d_unit, d_sums, {state, in.value_dim}, 2 * n, width, lanes);
    add_product(lanes, d_unit, d_scores, chunk.unit, 2 * n, width, n);
    add_product(lanes, d_written, d_scores.transposed(), chunk.unit, n, width, 2 * n);
    add_product(lanes, d_state, chunk.unit.transposed(), d_sums, width, in.value_dim, 2 * n);
    return d_last;
  }

  /// Writes the gradients of q, k, a and `a_log`. exp(G_r) scales token r's k and q where they
  /// read, and exp(-G_r) its k where it is read, so the gradient of G_r follows from theirs.
  TPKIT_HOST_DEVICE void to_tokens(Index first, Index n, float d_log_decay, auto lanes) const {
    const Index head = chunk.head;
    const Index width = in.key_dim;
    const auto through_norm = [&](float* to, const float* x, const float* d_normed, float gain) {
      const float factor = in.inverse_length(x, lanes);
      const float along = dot(x, d_normed, width, lanes) * factor * factor;
      lanes.for_each(width, [&](Index i) { to[i] = gain * factor * (d_normed[i] - x[i] * along); });
    };
    for (Index r = n - 1; r >= 0; --r) {
      const Index token = first + r;
      d_log_decay += lanes.sum(width, [&](Index i) {
        return chunk.unit[n + r][i] * d_unit[n + r][i] +
               chunk.unit[r][i] * (d_unit[r][i] - d_written[r][i]);
      });
      lanes.for_each(1, [&](Index) {
        d.a[token][head] =
            -d_log_decay * expf(in.a_log[head]) * sigmoid(in.a[token][head] + in.dt_bias[head]);
        d.a_log[token][head] = d_log_decay * in.log_decay(token, head);
      });
      lanes.for_each(width, [&](Index i) { d_unit[r][i] += d_written[r][i]; });
      through_norm(d.k[token] + head * width, in.k[token] + in.key_start(head), d_unit[r], 1);
      through_norm(d.q[token] + head * width, in.q[token] + in.key_start(head), d_unit[n + r],
                   in.query_scale());
    }
  }
};

/// A kernel's row is one head, which takes the sequences in turn.
struct DeltaRuleBackward {
  DeltaTokens in;
  DeltaGradients d;
  const DeltaSequence* sequences;
  Index count;
  Rows<float> scratch;

  /// The floats of a head's scratch, if no sequence has more than `longest` tokens.
  static Index scratch_size(const DeltaTokens& in, Index longest) {
    return in.open_size() + in.scratch_size(delta_chunk) + DeltaChunkGradient::scratch_size(in) +
           ceil_div(longest, delta_chunk) * in.state_size();
  }

  TPKIT_HOST_DEVICE void operator()(Index head, auto lanes) const {
    float* const own = scratch[head];
    float* const after_chunk = own + in.open_size() + in.scratch_size(delta_chunk);
    const DeltaChunk chunk(in, head, own, own + in.open_size(), delta_chunk);
    const DeltaChunkGradient gradient(chunk, d, after_chunk);
    const Tile states{after_chunk + DeltaChunkGradient::scratch_size(in), in.state_size()};
    lanes.for_each(in.open_size(), [&](Index i) { own[i] = 0; });

    for (Index number = 0; number < count; ++number) {
      const Range tokens = sequences[number].tokens;
      const Index chunks = ceil_div(tokens.stop - tokens.start, delta_chunk);
      lanes.for_each(chunks > 0 ? in.state_size() : 0,
                     [&](Index i) { states[0][i] = gradient.d_state.data[i] = 0; });
      // Up to the last chunk, and back from it.
      for (Index turn = 0; turn < 2 * chunks - 1; ++turn) {
        const Index index = turn < chunks ? turn : 2 * chunks - 2 - turn;
        const Index first = tokens.start + index * delta_chunk;
        const Index n = clamped(tokens.stop - first, 0, delta_chunk);
        chunk.extend(states[index], first, n, 0, lanes);
        if (turn + 1 < chunks) {
          chunk.close(states[index], states[index + 1], lanes);
        } else {
          gradient.run(states[index], first, n, lanes);
        }
      }
    }
  }
};

}  // namespace tpkit::detail
