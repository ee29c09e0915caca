// NVFP4 weights times inputs that are rounded to 8 bits, as one more way of those in
// arithmetic.inl. Included once per instruction set; see kernels.hpp.
//
// x is rounded in the weight's blocks of 16, and a lane holds a block, so its sum is an exact
// integer until the two scales multiply it. The instructions want one operand unsigned: that is
// twice the weight's value, plus `code_offset`.

inline constexpr int code_offset = 12;

/// Which of a step's blocks a lane holds: where `evens` and `odds` leave their codes.
constexpr Index block_in_lane(Index lane) {
  return lane / 4 * 2 + lane % 2 + lane % 4 / 2 * lanes / 2;
}

template <class Vector>
Vector to_lanes(Vector blocks) {
  return shuffled<block_in_lane>(blocks, each_lane);
}

struct ByteWeight {
  Ints codes[4];  // Low, then high nibbles: of a block's first four bytes, then of its last.
  Floats scales;
};

struct ByteInput {
  Ints codes[4];
  Ints correction;  // Undoes `code_offset`.
  Floats scales;
};

/// A row's last step reads on into the next row, and gives it scales of zero. See `within_bounds`.
class ByteReader {
 public:
  ByteReader(const Operand& weight, Index row)
      : codes_(weight.row(row)),
        scales_(weight.scales + weight.scale_index.row_start(row)),
        four_scales_(weight.scale_index.in_row(4)),
        blocks_(ceil_div(weight.columns, nvfp4_block)) {}

  [[gnu::always_inline]] ByteWeight vector(Index at, Index /*part*/) const {
    constexpr int nibbles = 0x0f0f0f0f;
    const Ints table = repeat(doubled_e2m1(code_offset));
    const Floats a = load_floats(codes_ + at * 2 * Index{sizeof a});
    const Floats b = load_floats(codes_ + (at * 2 + 1) * Index{sizeof a});
    const auto front = Ints(evens(a, b));
    const auto back = Ints(odds(a, b));
    return {{pick_bytes(table, front & nibbles), pick_bytes(table, front >> 4 & nibbles),
             pick_bytes(table, back & nibbles), pick_bytes(table, back >> 4 & nibbles)},
            scales(at)};
  }

 private:
  /// Moved into a float's fields, an E4M3 code reads as 2^-120 of its value. No scale of NVFP4 is
  /// negative, so every code from 127 up gives NaN.
  [[gnu::always_inline]] Floats scales(Index at) const {
    constexpr Index head_start = 192;  // In bytes, for prefetching.
    const std::uint8_t* first = scales_ + at * lanes / 4 * four_scales_;
    __builtin_prefetch(first + head_start);
    const Ints block = to_lanes(lane_numbers(each_lane));
    Ints words{};
    Ints places = block;
    if (lanes == sizeof(ByteTable) && four_scales_ == 4) {  // One load then gets them all.
      words = repeat(load<ByteTable>(reinterpret_cast<const std::byte*>(first)));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < lanes / 4; ++i) {
        int word = 0;
        std::memcpy(&word, first + i * four_scales_, sizeof word);
        words = block >> 2 == i ? Ints{} + word : words;
      }
      places = (block & 3) + (lane_numbers(each_lane) & 3) * 4;
    }
    const Ints beyond = block >= static_cast<int>(std::min(blocks_ - at * lanes, lanes));
    const Ints codes = pick_bytes(words, places | ~0xff | beyond);
    return Floats(codes << 20 | (codes > 126)) * 0x1p120F;
  }

  const std::byte* codes_;
  const std::uint8_t* scales_;
  Index four_scales_;  // Bytes from one four to the next.
  Index blocks_;
};

/// How many of the first rows have enough of the weight after them for a `ByteReader`.
inline Index rows_read_in_place(const Operand& weight) {
  const Index blocks = ceil_div(weight.columns, nvfp4_block);
  if (blocks % lanes == 0) return weight.rows;
  const ScaleIndex scales = weight.scale_index;
  const Index later_rows = ceil_div(round_up(blocks, lanes) - blocks, blocks);
  if (weight.row_bytes < 8 * blocks) return 0;
  if (scales.layout == ScaleLayout::tiled)
    return std::max<Index>(weight.rows - 128 * later_rows, 0);
  return scales.stride == blocks ? std::max<Index>(weight.rows - later_rows, 0) : 0;
}

/// Runs `multiply`, on a padded copy of those rows that cannot be read in place.
template <void (*multiply)(const ProductTask&)>
void within_bounds(const ProductTask& task) {
  const Operand& weight = task.weight;
  const auto run = [&](const Operand& matrix, Range outputs, Target target) {
    target.scale = weight.scale / 2;  // The codes were doubled.
    multiply({task.inputs, task.tokens, matrix, outputs, task.next_output, target, task.sums,
              task.decoded});
  };
  const Index split = std::clamp(rows_read_in_place(weight), task.outputs.start, task.outputs.stop);
  if (split > task.outputs.start) run(weight, {task.outputs.start, split}, task.target);
  const Index rows = task.outputs.stop - split;
  if (rows == 0) return;
  const Index blocks = ceil_div(weight.columns, nvfp4_block);
  const Index padded = round_up(blocks, lanes);
  std::vector<std::byte> codes(to_size(rows * 8 * padded));
  std::vector<std::uint8_t> scales(to_size(rows * padded));
  for (Index i = 0; i < rows; ++i) {
    std::copy_n(weight.row(split + i), 8 * blocks, &at(codes, i * 8 * padded));
    for (Index block = 0; block < blocks; ++block)
      at(scales, i * padded + block) = weight.scales[weight.scale_index(split + i, block)];
  }
  Operand copy = weight;
  copy.data = codes.data();
  copy.row_bytes = 8 * padded;
  copy.scales = scales.data();
  copy.scale_index = {ScaleLayout::row_major, padded};
  run(copy, {0, rows}, task.target.from_column(split));
}

/// Rounds each of the `blocks` as `round_to_int8` does, with a lane for each. Returns their scales.
template <std::size_t size>
Floats round_rows(const float (&blocks)[lanes][size], Ints (&codes)[size]) {
  alignas(64) float columns[size][lanes];
  for (std::size_t k = 0; k < size; k += lanes) transpose(columns[k], lanes, &blocks[0][k], size);
  Ints largest{};  // Compared as integers, a NaN wins.
  for (const auto& column : columns) {
    const Ints magnitude = Ints(load_floats(column)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const Floats scales = maximum(splat(std::numeric_limits<float>::min()), Floats(largest) / 127);
  for (std::size_t k = 0; k < size; ++k)
    codes[k] = Ints(load_floats(columns[k]) / scales + rounder) << 24 >> 24;
  // A block of zeros keeps no tiny scale, since subnormal products are slow.
  return largest == 0 ? Floats{} : scales;
}

inline ByteInput round_blocks(const float (&blocks)[lanes][nvfp4_block], const Operand& weight) {
  Ints columns[nvfp4_block];
  const Floats scales = round_rows(blocks, columns);
  const Index swapped = weight.nibble_order == NibbleOrder::high_first ? 1 : 0;
  Ints codes[4] = {};
  Ints total{};
#pragma GCC unroll 16
  for (Index k = 0; k < nvfp4_block; ++k) {
    codes[k / 8 * 2 + k % 2] |= (columns[k ^ swapped] & 0xff) << static_cast<int>(k % 8 / 2 * 8);
    total += columns[k];
  }
  return {{to_lanes(codes[0]), to_lanes(codes[1]), to_lanes(codes[2]), to_lanes(codes[3])},
          to_lanes(total * -code_offset),
          to_lanes(scales)};
}

template <Dots dots>
struct InBytes {
  using Input = ByteInput;
  using Weight = ByteWeight;
  using Reader = ByteReader;
  static constexpr Index step = nvfp4_block * lanes;
  static constexpr Index parts = 1;
  static constexpr bool has_ends = false;
  static constexpr bool reads_once = true;
  static constexpr auto& join = add_lanes_as_tree;

  [[gnu::always_inline]] static Floats add(const Weight& weight, const Input& input, Floats sums) {
    const Ints exact = add_byte_products<dots>(input.correction, weight.codes, input.codes);
    return multiply_add(__builtin_convertvector(exact, Floats), weight.scales * input.scales, sums);
  }

  static Index whole_steps(const Operand& weight) { return ceil_div(weight.columns, step); }

  static void read(const Operand& weight, Index row, Range steps, Weight* out) {
    const Reader reader(weight, row);
    for (Index at = steps.start; at < steps.stop; ++at, ++out) {
      const Weight read = reader.vector(at, 0);
      *out = {{read.codes[0], read.codes[1], read.codes[2], read.codes[3]}, read.scales};
    }
  }

  static void read_inputs(const Operand& x, Index row, const Operand& weight, Input* out) {
    alignas(64) float blocks[lanes][nvfp4_block];
    for (Index at = 0; at * step < x.columns; ++at) {
      decode_padded(x, row, Range{at, at + 1}.scaled(step), blocks[0]);
      out[at] = round_blocks(blocks, weight);
    }
  }
};
