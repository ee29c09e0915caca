// Reading and writing rows in each format. Included once per instruction set; see kernels.hpp.

/// One row of an operand, as floats: `vector(k)` for k a multiple of `lanes`, or `scalar(k)`.
template <Format format>
class RowReader {
 public:
  RowReader(const Operand& matrix, Index row) : matrix_(matrix), data_(matrix.row(row)) {
    if constexpr (format == Format::nvfp4) {
      scales_ = matrix.scales + matrix.scale_index.row_start(row);
    }
  }

  Floats vector(Index k, Ints shifts) const {
    if constexpr (format == Format::f32) return load_floats(data_ + 4 * k);
    if constexpr (format == Format::bf16) return load_bf16(data_ + 2 * k);
    if constexpr (format == Format::f16) return load_f16(data_ + 2 * k);
    if constexpr (format == Format::e4m3) return load_e4m3(data_ + k, matrix_.scale);
    if constexpr (format == Format::e5m2) return load_e5m2(data_ + k) * matrix_.scale;
    if constexpr (format == Format::nvfp4) return load_e2m1(data_ + (k >> 1), shifts, step(k));
  }

  float scalar(Index k) const {
    if constexpr (format == Format::f32) return load<float>(data_ + 4 * k);
    if constexpr (format == Format::bf16) return load<BFloat16>(data_ + 2 * k);
    if constexpr (format == Format::f16) return load<Float16>(data_ + 2 * k);
    if constexpr (format == Format::e4m3) return load<E4M3>(data_ + k) * matrix_.scale;
    if constexpr (format == Format::e5m2) return load<E5M2>(data_ + k) * matrix_.scale;
    if constexpr (format == Format::nvfp4) {
      const auto* codes = reinterpret_cast<const std::uint8_t*>(data_);
      return E2M1::from_bits(nvfp4_code(codes, k, matrix_.nibble_order)) * step(k);
    }
  }

 private:
  float step(Index k) const { return matrix_.steps[scales_[matrix_.scale_index.in_row(k >> 4)]]; }

  const Operand& matrix_;
  const std::byte* data_;
  const std::uint8_t* scales_ = nullptr;
};

inline Ints nibble_shifts(const Operand& matrix) {
  Ints shifts{};
  for (int lane = 0; lane < lanes; ++lane) shifts[lane] = lane % 8 * 4;
  return shifts ^ (matrix.nibble_order == NibbleOrder::high_first ? 4 : 0);
}

template <Format format>
void decode_as(const Operand& matrix, Index row, Index first, Index count, float* __restrict out) {
  const RowReader<format> reader(matrix, row);
  const Ints shifts = nibble_shifts(matrix);
  Index k = 0;
  for (; k + lanes <= count; k += lanes) store(out + k, reader.vector(first + k, shifts));
  for (; k < count; ++k) out[k] = reader.scalar(first + k);
}

[[gnu::noinline]] inline void decode(const Operand& matrix, Index row, Index first, Index count,
                                     float* out) {
  switch (matrix.format) {
    case Format::f32: return decode_as<Format::f32>(matrix, row, first, count, out);
    case Format::bf16: return decode_as<Format::bf16>(matrix, row, first, count, out);
    case Format::f16: return decode_as<Format::f16>(matrix, row, first, count, out);
    case Format::e4m3: return decode_as<Format::e4m3>(matrix, row, first, count, out);
    case Format::e5m2: return decode_as<Format::e5m2>(matrix, row, first, count, out);
    case Format::nvfp4: return decode_as<Format::nvfp4>(matrix, row, first, count, out);
  }
}

template <class T>
TPKIT_VECTORIZED void encode_as(const Target& target, Index row, Index first, Index count,
                                const float* __restrict values) {
  T* __restrict out = reinterpret_cast<T*>(target.data + row * target.row_bytes) + first;
  if (const float* bias = target.bias) {
    for (Index i = 0; i < count; ++i) out[i] = T(values[i] + bias[first + i]);
  } else {
    for (Index i = 0; i < count; ++i) out[i] = T(values[i]);
  }
}

[[gnu::noinline]] inline void encode(const Target& target, Index row, Index first, Index count,
                                     const float* values) {
  if (target.format == Format::f32) return encode_as<float>(target, row, first, count, values);
  if (target.format == Format::bf16) return encode_as<BFloat16>(target, row, first, count, values);
  encode_as<Float16>(target, row, first, count, values);
}

template <Format format>
[[gnu::always_inline]] inline void add_products(Floats (&sums)[4],
                                                const RowReader<format> (&rows)[4], const float* x,
                                                Index k, Ints shifts) {
  const Floats inputs = load_floats(x + k);
#pragma GCC unroll 4
  for (Index i = 0; i < 4; ++i) sums[i] = multiply_add(rows[i].vector(k, shifts), inputs, sums[i]);
}

/// Decodes in registers, four rows at a time so that each load of x serves four.
template <Format format>
void dot_rows_as(const float* x, const Operand& weight, Range outputs, float* sums) {
  const Ints shifts = nibble_shifts(weight);
  const Index last = outputs.stop - 1;
  for (Index row = outputs.start; row <= last; row += 4) {
    const RowReader<format> readers[4] = {{weight, row},
                                          {weight, std::min(row + 1, last)},
                                          {weight, std::min(row + 2, last)},
                                          {weight, std::min(row + 3, last)}};
    Floats partial[4] = {};
    Index k = 0;
    for (; k + 64 <= weight.columns; k += 64) {
      // The hardware's prefetcher loses track of short rows that are read side by side.
      if (weight.row_bytes <= 4096 && row + 8 <= weight.rows) {
        const std::byte* ahead = weight.row(row + 4) + 4 * bytes_for(format, k);
        for (Index byte = 0; byte < 4 * bytes_for(format, 64); byte += 64)
          __builtin_prefetch(ahead + byte);
      }
#pragma GCC unroll 4
      for (Index j = 0; j < 64; j += lanes)
        add_products(partial, readers, x, (k & -64) + j, shifts);  // & folds the scale index.
    }
    for (; k + lanes <= weight.columns; k += lanes) add_products(partial, readers, x, k, shifts);
    float totals[4] = {sum_lanes(partial[0]), sum_lanes(partial[1]), sum_lanes(partial[2]),
                       sum_lanes(partial[3])};
    for (Index i = 0; i < 4 && row + i <= last; ++i) {
      const RowReader<format> reader(weight, row + i);
      for (Index rest = k; rest < weight.columns; ++rest)
        totals[i] += reader.scalar(rest) * x[rest];
      sums[row + i - outputs.start] = totals[i];
    }
  }
}

inline void dot_rows(const float* x, const Operand& weight, Range outputs, float* sums) {
  switch (weight.format) {
    case Format::f32: return dot_rows_as<Format::f32>(x, weight, outputs, sums);
    case Format::bf16: return dot_rows_as<Format::bf16>(x, weight, outputs, sums);
    case Format::f16: return dot_rows_as<Format::f16>(x, weight, outputs, sums);
    case Format::e4m3: return dot_rows_as<Format::e4m3>(x, weight, outputs, sums);
    case Format::e5m2: return dot_rows_as<Format::e5m2>(x, weight, outputs, sums);
    case Format::nvfp4: return dot_rows_as<Format::nvfp4>(x, weight, outputs, sums);
  }
}
