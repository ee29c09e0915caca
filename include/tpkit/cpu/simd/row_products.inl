// Products whose lanes lie along the rows, as the weights are stored. Included once per instruction
// set; see kernels.hpp for the order of the sums.

inline constexpr Index tile_outputs = 4;

/// A row of weights that `Kind::read` wrote, from step `first` on.
template <class Kind>
struct DecodedRow {
  const typename Kind::Weight& vector(Index at, Index part) const {
    return weights[(at - first) * Kind::parts + part];
  }

  const typename Kind::Weight* weights;
  Index first;
};

/// The sums of `tokens` rows of x, from number `token` on, with four rows of the weight.
template <class Kind, Index tokens>
class RowTile {
 public:
  [[gnu::always_inline]] RowTile(const PreparedInputs& inputs, Index token)
      : inputs_(inputs.data + token * inputs.stride), stride_(inputs.stride) {}

  template <class Row>
  [[gnu::always_inline]] void add_step(const Row (&rows)[tile_outputs], Index at) {
#pragma GCC unroll 4
    for (Index part = 0; part < Kind::parts; ++part) {
#pragma GCC unroll 4
      for (Index j = 0; j < tile_outputs; ++j) {
        const typename Kind::Weight& weight = rows[j].vector(at, part);
#pragma GCC unroll 4
        for (Index i = 0; i < tokens; ++i) {
          const auto* inputs = reinterpret_cast<const typename Kind::Input*>(inputs_ + i * stride_);
          sums_[i][j] = Kind::add(weight, inputs[at * Kind::parts + part], sums_[i][j]);
        }
      }
    }
  }

  [[gnu::always_inline]] void add_to(float* totals, Index stride) const {
#pragma GCC unroll 4
    for (Index i = 0; i < tokens; ++i) Kind::join(totals + i * stride, sums_[i]);
  }

 private:
  const std::byte* inputs_;
  Index stride_;
  Floats sums_[std::size_t{tokens}][tile_outputs] = {};
};

/// Writes the finished sums of some of a task's tokens, whose rows are `width` apart.
inline void encode_sums(const ProductTask& task, Range tokens, const float* sums, Index width) {
  for (Index i = tokens.start; i < tokens.stop; ++i, sums += width)
    encode(task.target, task.tokens.start + i, task.outputs.start, task.outputs.size(), sums);
}

template <class Kind>
void prepare_rows(const Operand& x, Range rows, const Operand& weight, const PreparedInputs& out) {
  for (Index i = 0; i < rows.size(); ++i) {
    Kind::read_inputs(x, rows.start + i, weight,
                      reinterpret_cast<typename Kind::Input*>(out.data + i * out.stride));
  }
}

/// Takes few tokens past the stored weights. A tile's rows are a quarter of the outputs apart, so
/// the weights come in four long streams, which a core fetches faster than one.
template <class Kind, class Reader>
class Streamer {
 public:
  explicit Streamer(const ProductTask& task)
      : task_(task),
        steps_(ceil_div(task.weight.columns, Kind::step)),
        quarter_(ceil_div(task.outputs.size(), tile_outputs)),
        step_bytes_(bytes_for(task.weight.format, Kind::step)),
        apart_(quarter_ * task.weight.row_bytes),
        pace_(ceil_div(step_bytes_, ceil_div(task.tokens.size(), streamed_tokens))) {}

  void run() const {
    const Index count = task_.tokens.size();
    std::fill_n(task_.sums, count * tile_outputs * quarter_, 0.F);
    for (Index n = 0; n < quarter_; ++n) add_outputs(n);
    for (Index i = 0; i < count; ++i) {
      for (Index first = 0; first < task_.outputs.size(); first += quarter_) {
        const float* sums = task_.sums + i * tile_outputs * quarter_ + first / quarter_;
        encode_strided(task_.target, task_.tokens.start + i, task_.outputs.start + first,
                       std::min(quarter_, task_.outputs.size() - first), sums);
      }
    }
  }

 private:
  static constexpr Index head_start = 2048;  // In bytes, for prefetching.
  /// A step of NVFP4 is only 8 bytes. Four share a prefetch, and the finding of their scales.
  static constexpr bool in_fours = std::is_base_of_v<RowReader<Encoding::nvfp4>, Reader>;
  /// Whether a step, even of 4-bit codes, is two lines of the cache.
  static constexpr bool has_long_steps = Kind::step / 2 > 64;
  static constexpr Floats no_sums[tile_outputs] = {};

  static void encode_strided(const Target& target, Index row, Index first, Index count,
                             const float* sums) {
    constexpr Index most = 256;
    float values[most];
    for (Index start = 0; start < count; start += most) {
      const Index size = std::min(most, count - start);
      for (Index i = 0; i < size; ++i) values[i] = sums[(start + i) * tile_outputs];
      encode(target, row, first + start, size, values);
    }
  }

  Index row_of(Index n, Index j) const {
    return std::min(task_.outputs.start + j * quarter_ + n, task_.outputs.stop - 1);
  }

  [[gnu::always_inline]] void add_outputs(Index n) const {
    const Operand& weight = task_.weight;
    const Reader rows[] = {{weight, row_of(n, 0)},
                           {weight, row_of(n, 1)},
                           {weight, row_of(n, 2)},
                           {weight, row_of(n, 3)}};
    const Index chunk = task_.inputs.chunk;
    for (Index first = 0; first < steps_; first += chunk) {
      const Range steps{first, std::min(first + chunk, steps_)};
      const std::byte* ahead = weight.row(row_of(n, 0)) + first * step_bytes_ + head_start;
      if (Kind::reads_once && task_.tokens.size() > streamed_tokens) {
        add_in_one_pass(rows, n, steps, ahead);
        continue;
      }
      // Each pass over a chunk asks for its share of the next one.
      ahead += (step_bytes_ - pace_) * chunk;
      for (Index token = 0; token < task_.tokens.size(); token += streamed_tokens) {
        add_chunk(rows, n, token, steps, ahead);
        ahead += pace_ * chunk;
      }
    }
  }

  [[gnu::always_inline]] void ask_for(const std::byte* ahead, Index stream) const {
    __builtin_prefetch(ahead + stream * apart_);
    if (has_long_steps) __builtin_prefetch(ahead + stream * apart_ + 64);
  }

  float* totals_of(Index token, Index n) const {
    return task_.sums + (token * quarter_ + n) * tile_outputs;
  }

  /// The registers hold a step's weights while all the tokens go by, and the sums are in memory.
  [[gnu::always_inline]] void add_in_one_pass(const Reader (&rows)[tile_outputs], Index n,
                                              Range steps, const std::byte* ahead) const {
    constexpr Index held = registers / 8;
    const Index tokens = task_.tokens.size();
    Floats sums[most_streamed_tokens][tile_outputs];
    for (Index at = steps.start; at < steps.stop; ++at, ahead += step_bytes_) {
#pragma GCC unroll 4
      for (Index first = 0; first < tile_outputs; first += held) {
        typename Kind::Weight weights[held];
#pragma GCC unroll 4
        for (Index j = 0; j < held; ++j) {
          ask_for(ahead, first + j);
          weights[j] = rows[first + j].vector(at, 0);
        }
        const std::byte* inputs = task_.inputs.data + at * Index{sizeof(typename Kind::Input)};
        for (Index i = 0; i < tokens; ++i, inputs += task_.inputs.stride) {
          const auto& input = *reinterpret_cast<const typename Kind::Input*>(inputs);
          const Floats* before = at == steps.start ? no_sums : sums[i];
#pragma GCC unroll 4
          for (Index j = 0; j < held; ++j)
            sums[i][first + j] = Kind::add(weights[j], input, before[first + j]);
        }
      }
    }
    for (Index i = 0; i < tokens; ++i) Kind::join(totals_of(i, n), sums[i]);
  }

  template <Index tokens = streamed_tokens>
  [[gnu::always_inline]] void add_chunk(const Reader (&rows)[tile_outputs], Index n, Index token,
                                        Range steps, const std::byte* ahead) const {
    if constexpr (tokens > 1) {
      if (task_.tokens.size() - token < tokens)
        return add_chunk<tokens - 1>(rows, n, token, steps, ahead);
    }
    const Index whole = std::min(steps.stop, Kind::whole_steps(task_.weight));
    // Made first, since a call amid the sums would have them kept in memory.
    typename Kind::Weight ends[tile_outputs][Kind::parts];
    for (Index j = 0; Kind::has_ends && whole < steps.stop && j < tile_outputs; ++j)
      Kind::read(task_.weight, row_of(n, j), {whole, steps.stop}, ends[j]);

    RowTile<Kind, tokens> tile(task_.inputs, token);
    for (Index at = steps.start; at < whole;) {
#pragma GCC unroll 4
      for (Index j = 0; j < tile_outputs; ++j) ask_for(ahead, j);
      if (in_fours && at % 4 == 0 && at + 4 <= whole) {
        const Index aligned = at & -4;  // So that the compiler knows it to be.
#pragma GCC unroll 4
        for (Index i = 0; i < 4; ++i) tile.add_step(rows, aligned + i);
        at += 4;
        ahead += 4 * pace_;
      } else {
        tile.add_step(rows, at++);
        ahead += pace_;
      }
    }
    if (Kind::has_ends && whole < steps.stop) {
      const DecodedRow<Kind> last[] = {
          {ends[0], whole}, {ends[1], whole}, {ends[2], whole}, {ends[3], whole}};
      tile.add_step(last, whole);
    }
    tile.add_to(totals_of(token, n), quarter_ * tile_outputs);
  }

  const ProductTask task_;
  const Index steps_;
  const Index quarter_;
  const Index step_bytes_;
  const Index apart_;  // Bytes from one stream to the next.
  const Index pace_;   // Bytes of each stream that a step asks for.
};

template <class Kind, class Reader = typename Kind::Reader>
[[gnu::noinline]] void stream(const ProductTask& task) {
  Streamer<Kind, Reader>(task).run();
}

template <class Kind>
void stream_floats(const ProductTask& task) {
  if (task.weight.has_blocks_in_rows()) return stream<Kind, BlockScaledReader>(task);
  switch (task.weight.format) {
    case Encoding::f32: return stream<Kind, RowReader<Encoding::f32>>(task);
    case Encoding::bf16: return stream<Kind, RowReader<Encoding::bf16>>(task);
    case Encoding::f16: return stream<Kind, RowReader<Encoding::f16>>(task);
    case Encoding::e4m3: return stream<Kind, RowReader<Encoding::e4m3>>(task);
    case Encoding::e5m2: return stream<Kind, RowReader<Encoding::e5m2>>(task);
    case Encoding::i8: return stream<Kind, RowReader<Encoding::i8>>(task);
    case Encoding::nvfp4: return stream<AsLoaded<Kind>>(task);
    case Encoding::runs: return;
  }
}

/// Adds the products over `steps` of a tile of tokens with all the decoded weights.
template <class Kind, Index tokens>
[[gnu::noinline]] void add_decoded(const ProductTask& task, Index token, Range steps,
                                   Index stride) {
  const Index width = round_up(task.outputs.size(), tile_outputs);
  const auto* weights = reinterpret_cast<const typename Kind::Weight*>(task.decoded);
  for (Index n = 0; n < width; n += tile_outputs, weights += tile_outputs * stride) {
    const DecodedRow<Kind> rows[] = {{weights, steps.start},
                                     {weights + stride, steps.start},
                                     {weights + 2 * stride, steps.start},
                                     {weights + 3 * stride, steps.start}};
    RowTile<Kind, tokens> tile(task.inputs, token);
    for (Index at = steps.start; at < steps.stop; ++at) tile.add_step(rows, at);
    tile.add_to(task.sums + token * width + n, width);
  }
}

/// For many tokens. A chunk of all the task's weights is decoded once and stays in the L2 cache,
/// while that of a tile's tokens stays in L1.
template <class Kind>
void multiply_in_rows(const ProductTask& task) {
  constexpr Index tile_tokens = streamed_tokens;
  const Index steps = ceil_div(task.weight.columns, Kind::step);
  const Index width = round_up(task.outputs.size(), tile_outputs);
  const Index stride =
      (task.inputs.chunk | 1) * Kind::parts;  // Odd, to spread rows over a cache's sets.
  auto* weights = reinterpret_cast<typename Kind::Weight*>(task.decoded);
  for (Index first = 0; first < steps; first += task.inputs.chunk) {
    const Range chunk{first, std::min(first + task.inputs.chunk, steps)};
    for (Index n = 0; n < width; ++n)
      Kind::read(task.weight, std::min(task.outputs.start + n, task.outputs.stop - 1), chunk,
                 weights + n * stride);
    for (Index token = 0; token < task.tokens.size();) {
      const Range tile{token, token + (task.tokens.size() - token < tile_tokens ? 1 : tile_tokens)};
      if (first == 0) std::fill_n(task.sums + token * width, tile.size() * width, 0.F);
      (tile.size() == 1 ? add_decoded<Kind, 1> : add_decoded<Kind, tile_tokens>)(task, token, chunk,
                                                                                 stride);
      if (chunk.stop == steps) encode_sums(task, tile, task.sums + token * width, width);
      token = tile.stop;
    }
  }
}
