// Products with a weight that unpacks to `Run`s. Included once per instruction set; see
// kernels.hpp.
//
// Each lane holds one output. A chunk of a strip of outputs is unpacked once, and stays in the L1
// cache while all the tokens go by. A sum takes its terms in the order of the columns.

/// What a tile of tokens is multiplied by, and where its sums are.
struct RunTile {
  float* sums;  // [token][strip]
  const std::byte* inputs;
  const RunOfRows* runs;  // [run][strip_vectors]
  Index count;
  Packing packing;
};

/// A tile's sums, in registers for as long as it lives.
template <Index tokens, Index vectors = strip_vectors>
struct HeldSums {
  [[gnu::always_inline]] explicit HeldSums(float* sums) : home(sums) {
    for_each([&](Index i, Index j) { at[i][j] = load_floats(home + i * strip + j * lanes); });
  }

  [[gnu::always_inline]] void put_back() const {
    for_each([&](Index i, Index j) { store(home + i * strip + j * lanes, at[i][j]); });
  }

  /// Calls `visit(token, vector)`.
  [[gnu::always_inline]] static void for_each(auto visit) {
#pragma GCC unroll 12
    for (Index i = 0; i < tokens; ++i) {
#pragma GCC unroll 2
      for (Index j = 0; j < vectors; ++j) visit(i, j);
    }
  }

  float* home;
  Floats at[std::size_t{tokens}][std::size_t{vectors}];
};

/// Weights become floats in the registers, and x stays as it is.
template <class Later>
struct RunsInFloats {
  using Input = float[chunk_runs * run_columns];
  static constexpr Index tile_tokens = rows_for(2);

  static void prepare(const Operand& x, Index row, Index first, const Packing& /*packing*/,
                      Input& out) {
    decode_padded(x, row, Range{0, chunk_runs}.shifted(first).scaled(run_columns), out);
  }

  template <Index tokens>
  [[gnu::noinline, gnu::flatten]] static void add(const RunTile& tile, Trickle& later) {
    const auto* inputs = reinterpret_cast<const Input*>(tile.inputs);
    const Packing packing = tile.packing;
    Trickle ahead = later;
    HeldSums<tokens> sums(tile.sums);
    for (Index word = 0; word < 8 * tile.count; word += 4) {
      const RunOfRows* runs = tile.runs + word / 8 * strip_vectors;
      const Index half = packing.has_halves ? word % 8 / 4 : 0;
      Floats offsets[strip_vectors];
      for (Index j = 0; j < strip_vectors; ++j) {
        offsets[j] = packing.has_minima ? -runs[j].minima[half]
                                        : runs[j].scales[half] * -static_cast<float>(packing.zero);
      }
      if (word % 8 == 0) ahead.ask();
      for (Index k = word; k < word + 4; ++k) {
#pragma GCC unroll 4
        for (unsigned byte = 0; byte < 4; ++byte) {
          Floats weights[strip_vectors];
#pragma GCC unroll 2
          for (Index j = 0; j < strip_vectors; ++j) {
            const auto codes = Ints(runs[j].codes[k % 8] >> 8 * byte & 255U);
            weights[j] = multiply_add(__builtin_convertvector(codes, Floats), runs[j].scales[half],
                                      offsets[j]);
          }
          sums.for_each([&](Index i, Index j) {
            sums.at[i][j] = multiply_add(weights[j], splat(inputs[i][4 * k + byte]), sums.at[i][j]);
          });
        }
      }
    }
    sums.put_back();
    later = ahead;
  }
};

/// A chunk of one token, rounded to 8 bits. The last index of each member is the run.
struct RoundedChunk {
  std::int32_t codes[8][chunk_runs];
  float scales[chunk_runs];
  /// For the columns of each of a run's scales: what undoes `Packing::zero`, and the negated sum of
  /// the rounded values, for the minimum.
  std::int32_t corrections[2][chunk_runs];
  float totals[2][chunk_runs];
};

/// x is rounded as `round_to_int8` does, and the sum under each scale is an exact integer.
template <Dots dots, class Later>
struct RunsInBytes {
  using Input = RoundedChunk;
  static constexpr Index tile_tokens = registers / 8;

  static void prepare(const Operand& x, Index row, Index first, const Packing& packing,
                      Input& out) {
    for (Index run = 0; run < chunk_runs; run += lanes) {
      alignas(64) float values[lanes][run_columns];
      decode_padded(x, row, Range{0, lanes}.shifted(first + run).scaled(run_columns), values[0]);
      Ints codes[run_columns];
      const Floats scales = round_rows(values, codes);
      store(out.scales + run, scales);
      Ints totals[2] = {};
      for (Index word = 0; word < 8; ++word) {
        const Ints* four = codes + 4 * word;
        store(reinterpret_cast<float*>(out.codes[word] + run),
              Floats((four[0] & 255) | (four[1] & 255) << 8 | (four[2] & 255) << 16 |
                     Ints(Words(four[3]) << 24)));
        totals[packing.has_halves ? word / 4 : 0] += four[0] + four[1] + four[2] + four[3];
      }
      for (Index half = 0; half < 2; ++half) {
        store(reinterpret_cast<float*>(out.corrections[half] + run),
              Floats(totals[half] * -packing.zero));
        store(out.totals[half] + run, __builtin_convertvector(totals[half], Floats) * -scales);
      }
    }
  }

  template <Index tokens>
  static void add(const RunTile& tile, Trickle& later) {
    if constexpr (dots == Dots::unused) {
      if (tile.packing.is_wide) return add_as<tokens, true>(tile, later);
    }
    add_as<tokens, false>(tile, later);
  }

  /// A sink for so few tokens that the weights' bytes set the pace. A run is multiplied as it is
  /// unpacked, and never leaves the registers.
  struct FewTokens {
    static constexpr Index most = dots == Dots::used ? 3 : 1;

    template <BlockLayout layout>
    void take(Index run, Index vector, auto fill) const {
      constexpr Packing packing = packing_of(layout);
      RunOfRows weights;
      fill(weights);
      const Index count = most == 1 ? 1 : tokens;
      const Input* chunk = inputs + static_cast<Index>(to_size(run) / chunk_runs) * count;
#pragma GCC unroll 1
      for (Index i = 0; i < count; ++i) {
        HeldSums<1, 1> held(sums + i * strip + vector * lanes);
        add_run<dots == Dots::unused && packing.is_wide>(held, chunk + i, run & (chunk_runs - 1),
                                                         &weights, packing);
        held.put_back();
      }
    }

    const Input* inputs;
    Index tokens;
    float* sums;
  };

 private:
  /// Without dot instructions, `wide` codes are multiplied a nibble at a time.
  template <bool wide>
  static Ints add_products(Ints sums, const Words* codes, const Ints (&inputs)[4]) {
    const auto add_part = [&](Ints before, unsigned shift, std::uint32_t mask) {
      const Ints part[] = {Ints(codes[0] >> shift & mask), Ints(codes[1] >> shift & mask),
                           Ints(codes[2] >> shift & mask), Ints(codes[3] >> shift & mask)};
      return add_byte_products<dots>(before, part, inputs);
    };
    if (!wide) return add_part(sums, 0, ~0U);
    return add_part(sums, 0, 0x0f0f0f0f) + add_part(Ints{}, 4, 0x0f0f0f0f) * 16;
  }

  /// Adds the products of each of the `inputs`' run number `run` with each of the `runs`.
  template <bool wide, Index tokens, Index vectors>
  [[gnu::always_inline]] static void add_run(HeldSums<tokens, vectors>& sums, const Input* inputs,
                                             Index run, const RunOfRows* runs,
                                             const Packing& packing) {
    Ints exact[std::size_t{tokens}][std::size_t{vectors}];
    const auto start = [&](Index half) {
      sums.for_each(
          [&](Index i, Index j) { exact[i][j] = Ints{} + inputs[i].corrections[half][run]; });
    };
    const auto multiply = [&](Index half) {
      sums.for_each([&](Index i, Index j) {
        const auto* codes = inputs[i].codes + 4 * half;
        const Ints four[] = {Ints{} + codes[0][run], Ints{} + codes[1][run], Ints{} + codes[2][run],
                             Ints{} + codes[3][run]};
        exact[i][j] = add_products<wide>(exact[i][j], runs[j].codes + 4 * half, four);
      });
    };
    const auto finish = [&](Index half) {
      sums.for_each([&](Index i, Index j) {
        sums.at[i][j] = multiply_add(__builtin_convertvector(exact[i][j], Floats),
                                     runs[j].scales[half] * inputs[i].scales[run], sums.at[i][j]);
      });
      if (!packing.has_minima) return;
      sums.for_each([&](Index i, Index j) {
        sums.at[i][j] =
            multiply_add(runs[j].minima[half], splat(inputs[i].totals[half][run]), sums.at[i][j]);
      });
    };
    start(0);
    multiply(0);
    if (packing.has_halves) {
      finish(0);
      start(1);
    }
    multiply(1);
    finish(packing.has_halves ? 1 : 0);
  }

  template <Index tokens, bool wide>
  [[gnu::noinline, gnu::flatten]] static void add_as(const RunTile& tile, Trickle& later) {
    const auto* inputs = reinterpret_cast<const Input*>(tile.inputs);
    const Packing packing = tile.packing;
    Trickle ahead = later;
    HeldSums<tokens> sums(tile.sums);
    const RunOfRows* runs = tile.runs;
    for (Index run = 0; run < tile.count; ++run, runs += strip_vectors) {
      ahead.ask();
      add_run<wide>(sums, inputs, run, runs, packing);
    }
    sums.put_back();
    later = ahead;
  }
};

template <class Kind>
void prepare_runs(const Operand& x, Range rows, const Operand& weight, const PreparedInputs& out) {
  for (Index i = 0; i < rows.size(); ++i) {
    for (Index chunk = 0; chunk * chunk_runs * run_columns < x.columns; ++chunk) {
      Kind::prepare(x, rows.start + i, chunk * chunk_runs, weight.runs.packing,
                    reinterpret_cast<typename Kind::Input*>(out.data + chunk * out.stride)[i]);
    }
  }
}

/// Adds a chunk's products for some tokens, in tiles of `size` and then in smaller ones. Calls
/// `done(tokens)` after each tile.
template <class Kind, Index size = Kind::tile_tokens>
void add_tiles(RunTile tile, Range tokens, Trickle& weights, const auto& done) {
  constexpr Index bytes = size * Index{sizeof(typename Kind::Input)};
  for (; tokens.size() >= size;
       tokens.start += size, tile.sums += size * strip, tile.inputs += bytes) {
    Trickle next_tile{tile.inputs + bytes, bytes / chunk_runs};
    Kind::template add<size>(tile, tokens.size() == size ? weights : next_tile);
    done(Range{0, size}.shifted(tokens.start));
  }
  if constexpr (size > 1)
    add_tiles<Kind, std::min<Index>(size - 1, 3)>(tile, tokens, weights, done);
}

template <class Kind, class Later>
void multiply_runs(const ProductTask& task) {
  const Operand& weight = task.weight;
  const Index count = ceil_div(weight.columns, run_columns);
  const Index tokens = task.tokens.size();
  RunOfRows runs[chunk_runs * strip_vectors];
  constexpr bool can_fuse = requires { typename Kind::FewTokens; };
  bool fuses = false;
  if constexpr (can_fuse) fuses = tokens <= Kind::FewTokens::most;
  // The next strip is asked for during this one, as each run is unpacked and multiplied.
  const Index requests = count * (fuses ? 1 : 2);
  for (Index row = task.outputs.start; row < task.outputs.stop; row += strip) {
    const Range rows{row, std::min(row + strip, task.outputs.stop)};
    Trickle ahead{weight.row(rows.stop < task.outputs.stop ? rows.stop : task.next_output),
                  ceil_div(strip * weight.row_bytes, std::max<Index>(requests, 1))};
    // A tile is written as soon as it is finished, so that its misses overlap the next one's work.
    const auto write = [&](Range finished) {
      for (Index i = finished.start; i < finished.stop; ++i)
        encode(task.target, task.tokens.start + i, row, rows.size(), task.sums + i * strip);
    };
    std::fill_n(task.sums, tokens * strip, 0.F);
    if constexpr (can_fuse) {
      const auto* inputs = reinterpret_cast<const typename Kind::Input*>(task.inputs.data);
      if (fuses)
        unpack_strip(typename Kind::FewTokens{inputs, tokens, task.sums}, weight, rows, {0, count},
                     ahead);
    }
    if (fuses || count == 0) write({0, tokens});
    for (Index first = 0; !fuses && first < count; first += chunk_runs) {
      const Range chunk{first, std::min(first + chunk_runs, count)};
      unpack_strip(KeepRuns<Later>{runs}, weight, rows, chunk, ahead);
      add_tiles<Kind>({task.sums, task.inputs.data + first / chunk_runs * task.inputs.stride, runs,
                       chunk.size(), weight.runs.packing},
                      {0, tokens}, ahead, [&](Range tile) {
                        if (chunk.stop == count) write(tile);
                      });
    }
  }
}

template <class Kind, class Later>
inline constexpr RunKernel run_kernel{strip, Index{sizeof(typename Kind::Input)},
                                      prepare_runs<Kind>, multiply_runs<Kind, Later>};
