// Products whose results lie along the lanes, for attention and for many tokens. Included once per
// instruction set; see kernels.hpp.

/// Vectors to a row of a tile. Three need the fewest loads for their arithmetic, which is what
/// limits AVX-512; two read a panel more slowly, as smaller caches need.
inline constexpr Index panel_vectors = lanes == 16 ? 3 : 2;
inline constexpr Index panel = panel_vectors * lanes;

/// A tile's sums fill up to three quarters of the registers.
constexpr Index rows_for(Index vectors) { return registers * 3 / 4 / std::max<Index>(vectors, 2); }
inline constexpr Index tile_rows = rows_for(panel_vectors);
inline constexpr Index short_tile = registers / 8;

/// Where a tile's sums go: onto what is there times `kept`, which has a float for each column, or
/// else in its place.
struct TileSums {
  float* data;
  const float* kept = nullptr;
  Index row_step = panel;
};

/// A `TileSums::kept` for plain sums.
alignas(64) inline constexpr auto keep_all = [] {
  std::array<float, panel> ones{};
  ones.fill(1);
  return ones;
}();

/// Memory that a tile asks for while it works, `pace` bytes further at each step. Asked for all at
/// once, it would fill the core's queue of misses and stall the arithmetic.
struct Lookahead {
  const std::byte* next;
  Index pace;
};

/// c[i][j] gets the sum over k of a[i * row_step + k * depth_step] * b[k][j], for `rows` values of
/// i and `vectors` * lanes of j. b has `panel` floats to a row.
template <class Kind, Index rows, Index vectors, class... Ahead>
[[gnu::always_inline]] inline void multiply_tile(const TileSums& c, const float* a, Index row_step,
                                                 Index depth_step, const float* b, Index depth,
                                                 Ahead... ahead) {
  Floats sums[std::size_t{rows}][std::size_t{vectors}] = {};
#pragma GCC unroll 4
  for (const float* end = b + depth * panel; b != end; a += depth_step, b += panel) {
    (prefetch(std::exchange(ahead.next, ahead.next + ahead.pace), 1), ...);
    Floats columns[std::size_t{vectors}];
#pragma GCC unroll 3
    for (Index j = 0; j < vectors; ++j) columns[j] = load_floats(b + j * lanes);
#pragma GCC unroll 12
    for (Index i = 0; i < rows; ++i) {
      const Floats factor = splat(a[i * row_step]);
#pragma GCC unroll 3
      for (Index j = 0; j < vectors; ++j) sums[i][j] = Kind::add(factor, columns[j], sums[i][j]);
    }
  }
  if (c.kept) {
#pragma GCC unroll 3
    for (Index j = 0; j < vectors; ++j) {
      const Floats kept = load_floats(c.kept + j * lanes);
#pragma GCC unroll 12
      for (Index i = 0; i < rows; ++i)
        sums[i][j] =
            multiply_add(load_floats(c.data + i * c.row_step + j * lanes), kept, sums[i][j]);
    }
  }
  const TileSums to = c;
#pragma GCC unroll 12
  for (Index i = 0; i < rows; ++i) {
#pragma GCC unroll 3
    for (Index j = 0; j < vectors; ++j) store(to.data + i * to.row_step + j * lanes, sums[i][j]);
  }
}

/// `multiply_tile` for any number of rows, rounded up to a multiple of `short_tile`, and up to a
/// panel of columns, rounded up to whole vectors.
template <class Kind = InFloats, Index vectors = panel_vectors>
[[gnu::noinline]] void multiply_tiles(float* c, Index columns, const float* a, Index rows,
                                      Index row_step, Index depth_step, const float* b, Index depth,
                                      const float* kept) {
  if constexpr (vectors > 1) {
    if (columns <= (vectors - 1) * lanes)
      return multiply_tiles<Kind, vectors - 1>(c, columns, a, rows, row_step, depth_step, b, depth,
                                               kept);
  }
  constexpr Index tall = rows_for(vectors);
  Index i = 0;
  for (; i + tall <= rows; i += tall) {
    if (row_step == 1) {  // As a constant it frees a register per row.
      multiply_tile<Kind, tall, vectors>({c + i * panel, kept}, a + i, 1, depth_step, b, depth);
    } else {
      multiply_tile<Kind, tall, vectors>({c + i * panel, kept}, a + i * row_step, row_step, 1, b,
                                         depth);
    }
  }
  for (; i < rows; i += short_tile) {
    multiply_tile<Kind, short_tile, vectors>({c + i * panel, kept}, a + i * row_step, row_step,
                                             depth_step, b, depth);
  }
}
