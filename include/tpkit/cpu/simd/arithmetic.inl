// The ways in which a product multiplies. Included once per instruction set; see kernels.hpp.
//
// Each goes along a row `step` columns at a time. A step is `parts` values of `Input` from x and as
// many of `Weight`, and `add` adds the products of one of each to a vector of sums. A `Reader`
// gives the `Weight`s of a stored row, for its first `whole_steps`. `read` writes any steps of a
// row, with zeros past its end. `join` adds the lanes of four sums to their totals.
//
// `reads_once` says that reading a `Weight` costs more than keeping sums in memory. It needs steps
// of one part, and all of them whole.

/// Both operands are widened to f32.
struct InFloats {
  using Input = Floats;
  using Weight = Floats;
  static constexpr Index step = block_columns;
  static constexpr Index parts = step / lanes;
  static constexpr bool has_ends = true;
  static constexpr bool reads_once = false;
  static constexpr auto& join = add_lanes;

  [[gnu::always_inline]] static Floats add(Weight weight, Input input, Floats sums) {
    return multiply_add(weight, input, sums);
  }

  static Index whole_steps(const Operand& matrix) { return matrix.columns / step; }

  static void read(const Operand& matrix, Index row, Range steps, Weight* out) {
    decode_padded(matrix, row, steps.scaled(step), reinterpret_cast<float*>(out));
  }

  static void read_inputs(const Operand& x, Index row, const Operand& /*weight*/, Input* out) {
    read(x, row, {0, ceil_div(x.columns, step)}, out);
  }
};

/// `Kind` in floats, for a stream of NVFP4. The weights stay in the lanes that they are loaded
/// into. x is shuffled to match, once for several of their rows, and the sums back, so the bits are
/// the same.
template <class Kind>
struct AsLoaded : Kind {
  [[gnu::always_inline]] static Floats add(Floats weight, Floats input, Floats sums) {
    return Kind::add(weight, shuffled<e2m1_column>(input, each_lane), sums);
  }

  [[gnu::always_inline]] static void join(float* totals, const Floats (&four)[4]) {
    Floats ordered[4];
#pragma GCC unroll 4
    for (Index j = 0; j < 4; ++j) ordered[j] = shuffled<e2m1_lane>(four[j], each_lane);
    Kind::join(totals, ordered);
  }

  struct Reader : RowReader<Encoding::nvfp4> {
    using RowReader::RowReader;
    [[gnu::always_inline]] Floats vector(Index at, Index part) const { return as_loaded(at, part); }
  };

  static void read(const Operand& matrix, Index row, Range steps, Floats* out) {
    Kind::read(matrix, row, steps, out);
    for (Index i = 0; i < steps.size() * Kind::parts; ++i)
      out[i] = shuffled<e2m1_column>(out[i], each_lane);
  }
};

/// Both operands are bf16, and stay so: a lane holds two columns.
struct InPairs {
  using Input = Floats;
  using Weight = Floats;
  static constexpr Index step = 2 * lanes;
  static constexpr Index parts = 1;
  static constexpr bool has_ends = true;
  static constexpr bool reads_once = false;
  static constexpr auto& join = add_lanes;

  [[gnu::always_inline]] static Floats add(Weight weight, Input input, Floats sums) {
    return add_pair_products(sums, Ints(weight), Ints(input));
  }

  struct Reader {
    Reader(const Operand& matrix, Index row) : data(matrix.row(row)) {}
    Weight vector(Index at, Index /*part*/) const { return load_floats(data + 2 * step * at); }

    const std::byte* data;
  };

  static Index whole_steps(const Operand& matrix) { return matrix.columns / step; }

  static void read(const Operand& matrix, Index row, Range steps, Weight* out) {
    if (steps.empty()) return;
    const Range bytes = intersect(steps.scaled(step), {0, matrix.columns}).scaled(2);
    out[steps.size() - 1] = Weight{};
    std::memcpy(out, matrix.row(row) + bytes.start, to_size(bytes.size()));
  }

  static void read_inputs(const Operand& x, Index row, const Operand& /*weight*/, Input* out) {
    read(x, row, {0, ceil_div(x.columns, step)}, out);
  }
};
