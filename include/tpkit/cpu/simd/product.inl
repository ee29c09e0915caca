// The matrix product for many rows. Included once per instruction set; see kernels.hpp.

inline constexpr Index panel = 2 * lanes;

/// c[i][token] (+)= the sum over k of a[i * row_step + k * depth_step] * b[k][token], for `rows`
/// values of i and `vectors` * lanes tokens. b and c have `panel` floats to a row.
template <Index rows, Index vectors>
[[gnu::always_inline]] inline void multiply_tile(float* c, const float* a, Index row_step,
                                                 Index depth_step, const float* b, Index depth,
                                                 bool accumulate) {
  Floats sums[std::size_t{rows}][std::size_t{vectors}] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, a += depth_step, b += panel) {
    const Floats tokens[2] = {load_floats(b), load_floats(b + (vectors - 1) * lanes)};
#pragma GCC unroll 12
    for (Index i = 0; i < rows; ++i) {
      const Floats weight = splat(a[i * row_step]);
#pragma GCC unroll 2
      for (Index j = 0; j < vectors; ++j) sums[i][j] = multiply_add(weight, tokens[j], sums[i][j]);
    }
  }
#pragma GCC unroll 12
  for (Index i = 0; i < rows; ++i) {
#pragma GCC unroll 2
    for (Index j = 0; j < vectors; ++j) {
      float* out = c + i * panel + j * lanes;
      store(out, accumulate ? sums[i][j] + load_floats(out) : sums[i][j]);
    }
  }
}

/// out[i][k] = matrix[rows.start + i][first + k], whichever way `matrix` lies, and zero for rows
/// past its end. `rows` are a whole number of vectors, if it is transposed.
inline void decode_block(const Operand& matrix, Range rows, Index first, Index depth,
                         float (*out)[depth_block]) {
  const Index held = intersect(rows, {0, matrix.rows}).size();
  if (!matrix.transposed) {
    for (Index i = 0; i < rows.size(); ++i) {
      if (i < held) decode(matrix, rows.start + i, first, depth, out[i]);
      std::fill(out[i] + (i < held ? depth : 0), out[i] + round_up(depth, lanes), 0.F);
    }
    return;
  }
  alignas(64) float columns[lanes][column_block] = {};
  for (Index k = 0; k < depth; k += lanes) {
    for (Index j = 0; j < std::min(lanes, depth - k); ++j) {
      decode(matrix, first + k + j, rows.start, held, columns[j]);
    }
    for (Index i = 0; i < rows.size(); i += lanes) {
      transpose(&out[i][k], depth_block, &columns[0][i], column_block);
    }
  }
}

/// `packed` is [depth block][panel][column of the block][token of the panel].
inline void pack_panel(const Operand& x, Range tokens, Index index, float* packed) {
  const Index padded_tokens = round_up(tokens.size(), panel);
  const Index start = tokens.start + index * panel;
  const Index held = std::min(panel, x.rows - start);
  alignas(64) float rows[lanes][depth_block];
  for (Index first = 0; first < x.columns; first += depth_block) {
    const Index depth = std::min(depth_block, x.columns - first);
    float* out = packed + first * padded_tokens + index * round_up(depth, lanes) * panel;
    for (Index k = 0; x.transposed && k < depth; ++k) {
      decode(x, first + k, start, held, out + k * panel);
      std::fill(out + k * panel + held, out + (k + 1) * panel, 0.F);
    }
    for (Index half = 0; !x.transposed && half < panel; half += lanes) {
      decode_block(x, Range{0, lanes}.shifted(start + half), first, depth, rows);
      for (Index k = 0; k < depth; k += lanes) {
        transpose(out + k * panel + half, panel, &rows[0][k], depth_block);
      }
    }
  }
}

/// Asks for the weights that the next tile will decode, a part of them per call.
TPKIT_PREFETCHES void prefetch_rows(const Operand& weight, Range rows, Index first, Index depth) {
  if (weight.transposed) return;
  for (Index row = rows.start; row < std::min(rows.stop, weight.rows); ++row) {
    prefetch(weight.row(row) + bytes_for(weight.format, first), bytes_for(weight.format, depth));
  }
}

/// Adds one depth block's share to `sums`, which is [panel][output][token of the panel].
inline void multiply_block(const float* packed, Index tokens, const Operand& weight, Range outputs,
                           Index first, float* sums, Index panel_step) {
  const Index depth = std::min(depth_block, weight.columns - first);
  const Index panels = ceil_div(tokens, panel);
  const Index rows_ahead = ceil_div(tile_rows, panels);
  const Index at_once = weight.transposed ? column_block : tile_rows;
  alignas(64) float decoded[column_block][depth_block];
  for (Index row = outputs.start; row < outputs.stop; row += tile_rows) {
    const Index place = (row - outputs.start) % at_once;
    if (place == 0) decode_block(weight, {row, row + at_once}, first, depth, decoded);
    const float* tile = decoded[place];
    for (Index p = 0; p < panels; ++p) {
      const Range ahead = intersect({p * rows_ahead, (p + 1) * rows_ahead}, {0, tile_rows});
      prefetch_rows(weight, ahead.shifted(row + tile_rows), first, depth);
      float* c = sums + p * panel_step + (row - outputs.start) * panel;
      const float* b = packed + p * round_up(depth, lanes) * panel;
      prefetch(c, tile_rows * panel * size_of(DType::f32));
      if (tokens - p * panel > lanes) {
        multiply_tile<tile_rows, 2>(c, tile, depth_block, 1, b, depth, true);
      } else {
        multiply_tile<tile_rows, 1>(c, tile, depth_block, 1, b, depth, true);
      }
    }
  }
}

/// `scratch` holds (tokens rounded up to a panel, plus a panel) x (outputs rounded up to 48)
/// floats.
inline void multiply(const float* packed, Range tokens, const Operand& weight, Range outputs,
                     const Target& target, float* scratch) {
  const Index padded_tokens = round_up(tokens.size(), panel);
  const Index width = round_up(outputs.size(), 48);
  std::fill_n(scratch, padded_tokens * width, 0.F);
  for (Index first = 0; first < weight.columns; first += depth_block) {
    multiply_block(packed + first * padded_tokens, tokens.size(), weight, outputs, first, scratch,
                   width * panel);
  }

  float* rows = scratch + padded_tokens * width;
  for (Index token = 0; token < tokens.size(); token += lanes) {
    const float* sums = scratch + token / panel * width * panel + token % panel;
    for (Index n = 0; n < outputs.size(); n += lanes)
      transpose(rows + n, width, sums + n * panel, panel);
    for (Index i = 0; i < std::min(lanes, tokens.size() - token); ++i) {
      encode(target, tokens.start + token + i, outputs.start, outputs.size(), rows + i * width);
    }
  }
}
