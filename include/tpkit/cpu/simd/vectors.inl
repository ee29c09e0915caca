// Arithmetic on whole vectors. Included once per instruction set; see kernels.hpp.

inline Floats load_floats(const void* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <Index step, Index... lane>
Floats rotate_lanes(Floats values, std::integer_sequence<Index, lane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (lane + step) % lanes...);
}

template <Index half = lanes / 2>
float sum_lanes(Floats values) {
  values += rotate_lanes<half>(values, std::make_integer_sequence<Index, lanes>{});
  if constexpr (half > 1) return sum_lanes<half / 2>(values);
  return values[0];
}

/// 2^x for x <= 0, to 2e-7. Exactly zero for -infinity; NaN stays NaN.
inline Floats exp2_negative(Floats x) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Floats magic = splat(12582912.F + 127);
  x = maximum(splat(-127), x);
  const Floats shifted = x + magic;
  const Floats fraction = x - (shifted - magic);
  Floats power = splat(1.5353362e-4F);
  for (const float term :
       {1.3398874e-3F, 9.6184374e-3F, 5.5503325e-2F, .24022648F, .69314720F, 1.F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return power * Floats((Ints(shifted) & 0xff) << 23);
}

template <Index first, Index... lane>
Floats interleave(Floats a, Floats b, std::integer_sequence<Index, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * lanes)...);
}

/// Transposes a square of `lanes` x `lanes` floats.
inline void transpose(float* to, Index to_stride, const float* from, Index from_stride) {
  constexpr std::make_integer_sequence<Index, lanes> sequence;
  Floats rows[lanes];
  for (Index i = 0; i < lanes; ++i) rows[i] = load_floats(from + i * from_stride);
#pragma GCC unroll 4
  for (Index round = 1; round < lanes; round *= 2) {
    Floats next[lanes];
#pragma GCC unroll 8
    for (Index i = 0; i < lanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + lanes / 2], sequence);
      next[2 * i + 1] = interleave<lanes / 2>(rows[i], rows[i + lanes / 2], sequence);
    }
    std::memcpy(rows, next, sizeof rows);
  }
  for (Index i = 0; i < lanes; ++i) store(to + i * to_stride, rows[i]);
}
