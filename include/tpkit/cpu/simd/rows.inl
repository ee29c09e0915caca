// Reading and writing rows in each format. Included once per instruction set; see kernels.hpp.

/// A row is read in blocks of this many columns.
inline constexpr Index block_columns = nvfp4_block;

/// The column that `load_e2m1` puts in a lane, and the lane that it puts a column in.
constexpr Index e2m1_column(Index lane) { return lanes == 16 ? lane / 2 + lane % 2 * 8 : lane; }
constexpr Index e2m1_lane(Index column) {
  return lanes == 16 ? column % 8 * 2 + column / 8 : column;
}

/// One row of an operand, as floats.
template <Encoding format>
class RowReader {
 public:
  /// Columns and blocks count from column `first`. All that it reads must share that column's
  /// scale, unless it is NVFP4.
  RowReader(const Operand& matrix, Index row, Index first = 0)
      : data_(matrix.row(row) + bytes_for(format, first)), first_block_(first / block_columns) {
    if constexpr (format == Encoding::nvfp4) {
      scales_ = matrix.scales + matrix.scale_index.row_start(row);
      four_scales_ = matrix.scale_index.in_row(4);
      steps_ = matrix.steps.data();
      order_ = matrix.nibble_order;
    } else if constexpr (format >= Encoding::e4m3) {
      scale_ = *matrix.scale_at(row, first);
    }
  }

  /// Vector number `part` of a whole block.
  [[gnu::always_inline]] Floats vector(Index block, Index part) const {
    const std::byte* from = start(block) + part * bytes_for(format, lanes);
    if constexpr (format == Encoding::f32) return load_floats(from);
    if constexpr (format == Encoding::bf16) return load_bf16(from);
    if constexpr (format == Encoding::f16) return load_f16(from);
    if constexpr (format == Encoding::e4m3) return load_e4m3(from, scale_);
    if constexpr (format == Encoding::e5m2) return load_e5m2(from) * scale_;
    if constexpr (format == Encoding::i8) return load_i8(from) * scale_;
    if constexpr (format == Encoding::nvfp4)
      return shuffled<e2m1_lane>(as_loaded(block, part), each_lane);
  }

  /// A `vector` of NVFP4, in the lanes of `load_e2m1`.
  [[gnu::always_inline]] Floats as_loaded(Index block, Index part) const {
    return load_e2m1(start(block), part, order_, step(block));
  }

  float scalar(Index k) const {
    if constexpr (format == Encoding::f32) return load<float>(data_ + 4 * k);
    if constexpr (format == Encoding::bf16) return load<BFloat16>(data_ + 2 * k);
    if constexpr (format == Encoding::f16) return load<Float16>(data_ + 2 * k);
    if constexpr (format == Encoding::e4m3) return load<E4M3>(data_ + k) * scale_;
    if constexpr (format == Encoding::e5m2) return load<E5M2>(data_ + k) * scale_;
    if constexpr (format == Encoding::i8) return load<std::int8_t>(data_ + k) * scale_;
    if constexpr (format == Encoding::nvfp4) {
      const auto* codes = reinterpret_cast<const std::uint8_t*>(data_);
      return E2M1::from_bits(nvfp4_code(codes, k, order_)) * step(k / block_columns);
    }
  }

 private:
  const std::byte* start(Index block) const {
    return data_ + block * bytes_for(format, block_columns);
  }

  float step(Index block) const {
    block += first_block_;
    return steps_[scales_[(block >> 2) * four_scales_ + (block & 3)]];
  }

  const std::byte* data_;
  Index first_block_;
  float scale_ = 1;
  // NVFP4's. They are copies, since through the operand a loop would read them again at each step.
  const std::uint8_t* scales_ = nullptr;
  Index four_scales_ = 0;  // Bytes from one four to the next.
  const float* steps_ = nullptr;
  NibbleOrder order_{};
};

/// A `RowReader` of E4M3 whose scale changes along the row, after a power of two of columns.
class BlockScaledReader {
 public:
  BlockScaledReader(const Operand& matrix, Index row)
      : data_(matrix.row(row)),
        scales_(matrix.scale_at(row, 0)),
        size_(matrix.grid.columns),
        offset_(size_ - matrix.run_from(0)),
        shift_(std::countr_zero(to_size(size_))) {}

  [[gnu::always_inline]] Floats vector(Index block, Index part) const {
    const Index column = block * block_columns + part * lanes;
    const float* scale = scales_ + ((offset_ + column) >> shift_);
    const Index left = size_ - ((offset_ + column) & (size_ - 1));
    const Floats values = load_e4m3(data_ + column, scale[0]);
    if (left >= lanes) [[likely]]
      return values;
    return lane_numbers(each_lane) < static_cast<int>(left) ? values
                                                            : load_e4m3(data_ + column, scale[1]);
  }

 private:
  const std::byte* data_;
  const float* scales_;
  Index size_;    // Of a block.
  Index offset_;  // Of the first column in its block.
  int shift_;
};

template <Encoding format>
[[gnu::always_inline]] inline void decode_run(const RowReader<format>& reader, Index count,
                                              float* __restrict out) {
  const Index blocks = count / block_columns;
  for (Index block = 0; block < blocks; ++block) {
#pragma GCC unroll 4
    for (Index part = 0; part < block_columns / lanes; ++part)
      store(out + block * block_columns + part * lanes, reader.vector(block, part));
  }
  for (Index k = blocks * block_columns; k < count; ++k) out[k] = reader.scalar(k);
}

template <Encoding format>
void decode_as(const Operand& matrix, Range rows, Range columns, float* out, Index stride) {
  for (Index first = columns.start; first < columns.stop;) {
    const Index count = std::min(matrix.run_from(first), columns.stop - first);
    for (Index i = 0; i < rows.size(); ++i)
      decode_run<format>({matrix, rows.start + i, first}, count, out + i * stride);
    first += count;
    out += count;
  }
}

/// Writes `columns` of `rows` as floats, `stride` apart. In NVFP4, 16 divides the first column.
[[gnu::noinline]] inline void decode_rows(const Operand& matrix, Range rows, Range columns,
                                          float* out, Index stride) {
  switch (matrix.format) {
    case Encoding::f32: return decode_as<Encoding::f32>(matrix, rows, columns, out, stride);
    case Encoding::bf16: return decode_as<Encoding::bf16>(matrix, rows, columns, out, stride);
    case Encoding::f16: return decode_as<Encoding::f16>(matrix, rows, columns, out, stride);
    case Encoding::e4m3: return decode_as<Encoding::e4m3>(matrix, rows, columns, out, stride);
    case Encoding::e5m2: return decode_as<Encoding::e5m2>(matrix, rows, columns, out, stride);
    case Encoding::i8: return decode_as<Encoding::i8>(matrix, rows, columns, out, stride);
    case Encoding::nvfp4: return decode_as<Encoding::nvfp4>(matrix, rows, columns, out, stride);
    case Encoding::runs: return;
  }
}

inline void decode(const Operand& matrix, Index row, Index first, Index count, float* out) {
  decode_rows(matrix, {row, row + 1}, {first, first + count}, out, 0);
}

template <class T>
TPKIT_VECTORIZED void encode_as(const Target& target, Index row, Index first, Index count,
                                const float* __restrict values) {
  T* __restrict out = reinterpret_cast<T*>(target.data + row * target.row_bytes) + first;
  const float scale = target.scale;
  if (const float* bias = target.bias) {
    for (Index i = 0; i < count; ++i) out[i] = T(values[i] * scale + bias[first + i]);
  } else {
    for (Index i = 0; i < count; ++i) out[i] = T(values[i] * scale);
  }
}

[[gnu::noinline]] inline void encode(const Target& target, Index row, Index first, Index count,
                                     const float* values) {
  if (target.format == Encoding::f32) return encode_as<float>(target, row, first, count, values);
  if (target.format == Encoding::bf16)
    return encode_as<BFloat16>(target, row, first, count, values);
  encode_as<Float16>(target, row, first, count, values);
}

/// `columns` of a row as floats, and zeros for those past its end, whichever way `matrix` lies.
inline void decode_padded(const Operand& matrix, Index row, Range columns, float* out) {
  const Index held = intersect(columns, {0, matrix.columns}).size();
  if (matrix.transposed) {
    for (Index k = 0; k < held; ++k) decode(matrix, columns.start + k, row, 1, out + k);
  } else {
    decode(matrix, row, columns.start, held, out);
  }
  std::fill(out + held, out + columns.size(), 0.F);
}
