#pragma once

#include <cstdint>

#include "tpkit/cuda/matmul/packed.cuh"

// A few rows times a packed weight, as in decoding. That waits for the weight to come from memory,
// so one kernel reads each of its bytes once, and decodes them in registers.

namespace tpkit::cuda::detail {

inline constexpr int few_rows = 8;

/// The 16 bytes of a weight's row that a thread reads at once.
using CodeWords = Packet<std::uint32_t, 4>;

/// Where one output's codes and scales start.
template <class ScaleType>
struct WeightRow {
  const CodeWords* words;
  const ScaleType* scales;
};

// A reader gives the `values` of eight codes at a time, a `step` that multiplies each 16 of them,
// and the scale of the whole.

struct Nvfp4Reader {
  static constexpr int codes = 32;  ///< In `CodeWords`.
  using Row = WeightRow<E4M3>;

  Nvfp4Decoder from;

  __device__ Row row(Index output) const {
    return {reinterpret_cast<const CodeWords*>(from.codes.bytes[output]),
            from.scales.data + from.scales.index.row_start(output)};
  }
  __device__ Index scale_place(Index column) const { return from.scales.index.in_row(column >> 4); }
  __device__ static float step(Row row, Index place) { return row.scales[place] * 0x1p14F; }
  __device__ float whole(float sum) const { return from.global.apply(sum); }

  /// A code's bits, at the top of a half's, are its value times 2^-14. Two move at a time.
  __device__ void values(float (&to)[8], const CodeWords& words, int part) const {
    const int swap = from.codes.high_first ? 1 : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t top = words.elements[part] << (12 - 4 * (i ^ swap));
      const std::uint32_t halves = (top & 0x80008000U) | (top >> 3 & 0x0e000e00U);
      to[i] = Float16::from_bits(static_cast<std::uint16_t>(halves));
      to[i + 4] = Float16::from_bits(static_cast<std::uint16_t>(halves >> 16));
    }
  }
};

template <class Code>
struct ByteReader {
  static constexpr int codes = 16;
  using Row = WeightRow<float>;

  Rows<const Code> rows;
  ScaleGrid grid;  ///< Optional.
  Scale global;

  __device__ Row row(Index output) const {
    return {reinterpret_cast<const CodeWords*>(rows[output]), grid.values[output / grid.rows]};
  }
  __device__ Index scale_place(Index column) const {
    return grid.values.data ? grid.block_of(column) : 0;
  }
  __device__ static float step(Row row, Index place) { return row.scales ? row.scales[place] : 1; }
  __device__ float whole(float sum) const { return global.apply(sum); }

  __device__ void values(float (&to)[8], const CodeWords& words, int part) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto bits = static_cast<std::uint8_t>(words.elements[2 * part + i / 4] >> i % 4 * 8);
      to[i] = static_cast<float>(bit_cast<Code>(bits));
    }
  }
};

/// A warp takes several outputs, so that each element of x that it reads is used more than once.
template <class T, class Reader>
struct FewRows {
  static constexpr int threads = 128;
  static constexpr int per_warp = 4;
  static constexpr int per_block = per_warp * threads / warp_size;

  Rows<const T> x;
  Reader weight;
  const float* bias;
  Rows<T> out;           ///< Absent if the result is f32.
  Rows<float> wide_out;  ///< In place of `out`, for an f32 result.
  int rows;
  Index outputs;
  Index depth;

  using Row = typename Reader::Row;
  using Sums = float[few_rows][per_warp];

  __device__ void operator()() const {
    const Index first = Index{blockIdx.x} * per_block + Index{warp_in_block()} * per_warp;
    if (first >= outputs) return;
    Row own[per_warp];
#pragma unroll
    for (int i = 0; i < per_warp; ++i) own[i] = weight.row(first + i < outputs ? first + i : first);
    Sums sums = {};
    for (Index column = Index{lane_in_warp()} * Reader::codes; column < depth;
         column += Index{warp_size} * Reader::codes) {
      add_codes(sums, own, column);
    }
#pragma unroll
    for (int row = 0; row < few_rows; ++row) {
      if (row == rows) break;
#pragma unroll
      for (int i = 0; i < per_warp; ++i) {
        const float sum = across_lanes(sums[row][i], Add{});
        if (lane_in_warp() == i && first + i < outputs) write(row, first + i, sum);
      }
    }
  }

  __device__ __forceinline__ void add_codes(Sums& sums, const Row (&own)[per_warp],
                                            Index column) const {
    constexpr int blocks = Reader::codes / 16;
    CodeWords words[per_warp];
    float steps[per_warp][blocks];
#pragma unroll
    for (int i = 0; i < per_warp; ++i) words[i] = own[i].words[column / Reader::codes];
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const Index place = weight.scale_place(column + Index{16} * block);
#pragma unroll
      for (int i = 0; i < per_warp; ++i) steps[i][block] = Reader::step(own[i], place);
    }
#pragma unroll
    for (int part = 0; part < 2 * blocks; ++part) {
      float values[per_warp][8];
#pragma unroll
      for (int i = 0; i < per_warp; ++i) weight.values(values[i], words[i], part);
#pragma unroll
      for (int row = 0; row < few_rows; ++row) {
        if (row > 0 && row == rows) break;
        const auto inputs = reinterpret_cast<const Packet<T, 8>*>(x[row] + column)[part];
#pragma unroll
        for (int i = 0; i < per_warp; ++i) {
          float dot = 0;
#pragma unroll
          for (int j = 0; j < 8; ++j) dot += values[i][j] * inputs.elements[j];
          sums[row][i] += dot * steps[i][part / 2];
        }
      }
    }
  }

  __device__ void write(int row, Index output, float sum) const {
    const float value = weight.whole(sum) + (bias ? bias[output] : 0.0F);
    if (wide_out.data) {
      wide_out[row][output] = value;
    } else {
      out[row][output] = T(value);
    }
  }
};

template <class T, class Reader>
inline constexpr int resident_blocks<FewRows<T, Reader>> = 3;

/// Queues out = x weight^T + bias and returns true, if that is a product for this kernel. `out` is
/// not empty.
inline bool multiply_few_rows(const Tensor& out, const Tensor& x, const Matrix& weight,
                              const Tensor& bias, cudaStream_t stream) {
  const bool wide = out.dtype() == DType::f32;
  if (x.size(0) > few_rows || !is_compute_type(x.dtype()) || (!wide && out.dtype() != x.dtype()) ||
      x.stride(1) != 1 || !rows_aligned(x, 8 * size_of(x.dtype())))
    return false;
  const auto start = [&]<class Reader>(const Reader& reader) {
    if (x.size(1) % Reader::codes != 0) return false;
    dispatch(x.dtype(), [&]<class T>(T) {
      const FewRows<T, Reader> kernel{Rows<const T>(x),
                                      reader,
                                      bias ? bias.data<float>() : nullptr,
                                      Rows<T>(wide ? Tensor{} : out),
                                      Rows<float>(wide ? out : Tensor{}),
                                      static_cast<int>(x.size(0)),
                                      out.size(1),
                                      x.size(1)};
      launch(kernel, ceil_div(out.size(1), FewRows<T, Reader>::per_block), 0, stream);
    });
    return true;
  };

  const Tensor& codes = weight.codes;
  const ScaleGrid grid(weight);
  const Scale global(weight.global_scale);
  if (weight.is_dense() || codes.stride(1) != 1 || !rows_aligned(codes, 16) ||
      !grid.keeps_runs_of(16))
    return false;
  if (weight.format == formats::nvfp4)
    return start(Nvfp4Reader{{Nvfp4Codes(weight), Nvfp4Scales(weight), global}});
  if (codes.dtype() == DType::i8)
    return start(ByteReader<std::int8_t>{Rows<const std::int8_t>(codes), grid, global});
  return codes.dtype() == DType::e4m3 &&
         start(ByteReader<E4M3>{Rows<const E4M3>(codes), grid, global});
}

}  // namespace tpkit::cuda::detail
