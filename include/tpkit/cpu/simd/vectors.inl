// Arithmetic on whole vectors. Included once per instruction set; see kernels.hpp.

using Words = std::uint32_t __attribute__((vector_size(sizeof(Ints))));

inline Floats load_floats(const void* from) {
  Floats values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

inline constexpr std::make_integer_sequence<Index, lanes> each_lane;

template <Index... lane>
Ints lane_numbers(std::integer_sequence<Index, lane...> /*lanes*/) {
  return Ints{lane...};
}

/// Each lane gets the value of lane `source(lane)`.
template <Index (*source)(Index), class Vector, Index... lane>
Vector shuffled(Vector values, std::integer_sequence<Index, lane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, source(lane)...);
}

template <Index first, Index... lane>
Floats alternate(Floats a, Floats b, std::integer_sequence<Index, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b,
                                 (first + lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * lanes)...);
}

/// In each group of four lanes: that group's two even lanes of `a`, then those of `b`.
inline Floats evens(Floats a, Floats b) { return alternate<0>(a, b, each_lane); }
inline Floats odds(Floats a, Floats b) { return alternate<1>(a, b, each_lane); }

template <Index first, Index... lane>
Floats alternate_groups(Floats a, Floats b, std::integer_sequence<Index, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (first * 4 + lane / 4 * 8 + lane % 4)...);
}

/// Deals the lanes of `rows`, or whole groups of four, to the first and the second half of them in
/// turn. Enough such rounds transpose a square.
template <bool groups, std::size_t count>
[[gnu::always_inline]] inline void deal(Floats (&rows)[count]) {
  Floats dealt[count];
#pragma GCC unroll 8
  for (std::size_t i = 0; i < count / 2; ++i) {
    const Floats a = rows[2 * i];
    const Floats b = rows[2 * i + 1];
    dealt[i] = groups ? alternate_groups<0>(a, b, each_lane) : evens(a, b);
    dealt[i + count / 2] = groups ? alternate_groups<1>(a, b, each_lane) : odds(a, b);
  }
#pragma GCC unroll 16
  for (std::size_t i = 0; i < count; ++i) rows[i] = dealt[i];
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[lanes]) {
  deal<false>(rows);
  deal<false>(rows);
  if constexpr (lanes >= 8) deal<true>(rows);
  if constexpr (lanes >= 16) deal<true>(rows);
}

/// Transposes a square of `lanes` x `lanes` floats.
inline void transpose(float* to, Index to_stride, const float* from, Index from_stride) {
  Floats rows[lanes];
#pragma GCC unroll 16
  for (Index i = 0; i < lanes; ++i) rows[i] = load_floats(from + i * from_stride);
  transpose(rows);
#pragma GCC unroll 16
  for (Index i = 0; i < lanes; ++i) store(to + i * to_stride, rows[i]);
}

using FourFloats = float __attribute__((vector_size(16)));

template <Index lane = 0>
[[gnu::always_inline]] inline FourFloats add_dealt(FourFloats totals, const Floats (&dealt)[4]) {
  constexpr Index first = lane / 4 * 4;
  totals += __builtin_shufflevector(dealt[lane % 4], dealt[lane % 4], first, first + 1, first + 2,
                                    first + 3);
  if constexpr (lane + 1 < lanes) return add_dealt<lane + 1>(totals, dealt);
  return totals;
}

/// Adds the lanes of each of four vectors to its total, one by one from the first.
[[gnu::always_inline]] inline void add_lanes(float* totals, const Floats (&four)[4]) {
  Floats dealt[] = {four[0], four[1], four[2], four[3]};
  deal<false>(dealt);
  deal<false>(dealt);
  FourFloats sums;
  std::memcpy(&sums, totals, sizeof sums);
  sums = add_dealt(sums, dealt);
  std::memcpy(totals, &sums, sizeof sums);
}

/// The sum of `count` groups of four lanes, from group number `first`.
template <Index first = 0, Index count = lanes / 4>
[[gnu::always_inline]] inline FourFloats sum_of_groups(Floats values) {
  if constexpr (count == 1) {
    return __builtin_shufflevector(values, values, 4 * first, 4 * first + 1, 4 * first + 2,
                                   4 * first + 3);
  } else {
    return sum_of_groups<first, count / 2>(values) +
           sum_of_groups<first + count / 2, count / 2>(values);
  }
}

/// `add_lanes` in another order, which takes less than half the work: neighbours are added first.
[[gnu::always_inline]] inline void add_lanes_as_tree(float* totals, const Floats (&four)[4]) {
  const Floats front = evens(four[0], four[1]) + odds(four[0], four[1]);
  const Floats back = evens(four[2], four[3]) + odds(four[2], four[3]);
  FourFloats sums;
  std::memcpy(&sums, totals, sizeof sums);
  sums += sum_of_groups(evens(front, back) + odds(front, back));
  std::memcpy(totals, &sums, sizeof sums);
}

/// Adding this, 1.5 * 2^23, leaves the nearest integer in a float's low bits.
inline constexpr float rounder = 12582912.F;

/// 2^x for x <= 0, to 2e-7. Exactly zero for -infinity; NaN stays NaN.
inline Floats exp2_negative(Floats x) {
  const Floats magic = splat(rounder + 127);
  x = maximum(splat(-127), x);
  const Floats shifted = x + magic;
  const Floats fraction = x - (shifted - magic);
  Floats power = splat(1.5353362e-4F);
#pragma GCC unroll 6
  for (const float term :
       {1.3398874e-3F, 9.6184374e-3F, 5.5503325e-2F, .24022648F, .69314720F, 1.F}) {
    power = multiply_add(power, fraction, splat(term));
  }
  return power * Floats(Ints(shifted) << 23);
}
