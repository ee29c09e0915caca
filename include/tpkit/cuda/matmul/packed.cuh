#pragma once

#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/quant/matrix.hpp"

// Kernels that read FP8, int8 and NVFP4 matrices: to decode them, or to lay them out for cuBLASLt.
// A 16-bit matrix that must be widened to f32 is decoded like them.

namespace tpkit::cuda {
namespace detail {

/// A global scale as kernels see it. Without a value it changes nothing.
struct Scale {
  const float* value = nullptr;
  ScaleRule rule = ScaleRule::multiplies;

  Scale() = default;
  explicit Scale(const GlobalScale& scale)
      : value(scale ? scale.value.data<float>() : nullptr), rule(scale.rule) {}

  __device__ float apply(float x) const { return value ? apply_scale(x, *value, rule) : x; }
};

struct Nvfp4Codes {
  Rows<std::uint8_t> bytes;
  bool high_first;

  explicit Nvfp4Codes(const Matrix& matrix)
      : bytes(matrix.codes), high_first(matrix.nibble_order == NibbleOrder::high_first) {}

  __device__ std::uint8_t operator()(Index row, Index column) const {
    const bool high = ((column & 1) != 0) != high_first;
    return static_cast<std::uint8_t>(bytes[row][column >> 1] >> (high ? 4 : 0) & 15);
  }
};

struct Nvfp4Scales {
  const E4M3* data;
  ScaleIndex index;

  explicit Nvfp4Scales(const Matrix& matrix)
      : data(matrix.scales.values.data<E4M3>()),
        index{matrix.scales.layout, matrix.scales.values.stride(0)} {}

  __device__ E4M3 operator()(Index row, Index block) const { return data[index(row, block)]; }
};

// A decoder's `step` serves a run of 8 columns, and each `code` in the run is multiplied by it.

struct Nvfp4Decoder {
  Nvfp4Codes codes;
  Nvfp4Scales scales;
  Scale global;

  __device__ float step(Index row, Index column) const {
    return global.apply(scales(row, column / nvfp4_block));
  }
  __device__ float code(Index row, Index column) const {
    return E2M1::from_bits(codes(row, column));
  }
};

template <class Code>
struct StridedCodes {
  const Code* data;
  Index row_stride;
  Index column_stride;

  explicit StridedCodes(const Tensor& matrix)
      : data(matrix.data<Code>()), row_stride(matrix.stride(0)), column_stride(matrix.stride(1)) {}

  __device__ Code operator()(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
};

template <class Code>
struct ElementDecoder {
  StridedCodes<Code> codes;
  ScaleGrid grid;  ///< Optional.
  Scale global;

  __device__ float step(Index row, Index column) const {
    return grid.values.data ? grid.at(row, column) : global.apply(1);
  }
  __device__ float code(Index row, Index column) const { return codes(row, column); }
};

template <class T, class Decoder>
struct Decode {
  Rows<T> out;
  Decoder from;
  Index first_row;
  Index columns;
  bool aligned;

  __device__ void operator()(Index row, Lanes lanes) const {
    constexpr int width = 16 / sizeof(T);
    const Index source = first_row + row;
    const Index whole = aligned ? columns / width : 0;
    lanes.for_each(whole, [&](Index i) {
      const float step = from.step(source, i * width);
      Packet<T, width> packet;
#pragma unroll
      for (int j = 0; j < width; ++j)
        packet.elements[j] = T(from.code(source, i * width + j) * step);
      reinterpret_cast<Packet<T, width>*>(out[row])[i] = packet;
    });
    lanes.for_each(columns - whole * width, [&](Index i) {
      const Index column = whole * width + i;
      out[row][column] = T(from.code(source, column) * from.step(source, column));
    });
  }
};

template <class T, class Decoder>
inline constexpr int resident_blocks<ForRows<Decode<T, Decoder>>> = 4;

inline void require_on_gpu(const Matrix& matrix, std::string_view name) {
  require_on_gpu(matrix.codes, name);
  tpkit::detail::require_valid(matrix);
  if (matrix.scales.values) require_on_gpu(matrix.scales.values, name);
  if (matrix.global_scale) require_on_gpu(matrix.global_scale.value, name);
}

/// Fills `out` from the rows of `packed` from `first_row` on, with `global` in place of its global
/// scale. Its format is built in. If it is dense, it has 16-bit elements and `out` is f32.
inline void decode(const Tensor& out, const Matrix& packed, Index first_row, Scale global,
                   cudaStream_t stream) {
  const auto run = [&]<class T, class Decoder>(T, const Decoder& decoder) {
    const Decode<T, Decoder> kernel{Rows<T>(out), decoder, first_row, out.size(1),
                                    rows_aligned(out, 16) && ScaleGrid(packed).keeps_runs_of(8)};
    for_rows(out.size(0), out.size(1) / 4, kernel, stream);
  };
  if (packed.format == formats::nvfp4) {
    const Nvfp4Decoder decoder{Nvfp4Codes(packed), Nvfp4Scales(packed), global};
    return dispatch(out.dtype(), [&](auto type) { run(type, decoder); });
  }
  const Tensor& codes = packed.codes;
  dispatch_among<E4M3, E5M2, std::int8_t, BFloat16, Float16>(codes.dtype(), [&]<class Code>(Code) {
    const ElementDecoder<Code> decoder{StridedCodes<Code>(codes), ScaleGrid(packed), global};
    if constexpr (sizeof(Code) == 1) {
      dispatch(out.dtype(), [&](auto type) { run(type, decoder); });
    } else {
      run(float{}, decoder);
    }
  });
}

/// Rewrites FP8 codes that are stored by column as rows, with zeros around the matrix. A thread
/// writes 32 bytes of one row, and a warp reads 32 of each column: whole memory sectors both ways.
struct TransposeCodes {
  static constexpr int threads = 256;
  static constexpr int run = 32;

  Rows<std::uint8_t> out;  ///< Its rows are aligned, and a multiple of `run` long.
  Index out_rows;
  StridedCodes<std::uint8_t> from;
  Index rows;
  Index columns;

  TPKIT_HOST_DEVICE Index tasks() const { return out_rows * (out.stride / run); }

  __device__ void operator()() const {
    const Index task = Index{blockIdx.x} * threads + thread_in_block();
    if (task >= tasks()) return;
    const Index row = task % out_rows;
    const Index first = task / out_rows * run;
    Packet<std::uint32_t, run / 4> words{};
#pragma unroll
    for (int i = 0; i < run; ++i) {
      const std::uint32_t code = row < rows && first + i < columns ? from(row, first + i) : 0U;
      words.elements[i / 4] |= code << (i % 4 * 8);
    }
    *reinterpret_cast<decltype(words)*>(out[row] + first) = words;
  }
};

/// Rewrites NVFP4 codes in a given nibble order, with zeros around the matrix.
struct RepackCodes {
  Rows<std::uint8_t> out;
  Index out_bytes;
  bool high_first;
  Nvfp4Codes from;
  Index rows;
  Index columns;

  __device__ void operator()(Index row, Lanes lanes) const {
    const auto code = [&](Index column) {
      return row < rows && column < columns ? from(row, column) : 0;
    };
    lanes.for_each(out_bytes, [&](Index i) {
      const int even = code(2 * i);
      const int odd = code(2 * i + 1);
      out[row][i] = static_cast<std::uint8_t>(high_first ? even << 4 | odd : odd << 4 | even);
    });
  }
};

struct ArrangeScales {
  E4M3* out;
  ScaleIndex index;
  Index out_blocks;
  Nvfp4Scales from;
  Index rows;
  Index blocks;

  __device__ void operator()(Index row, Lanes lanes) const {
    lanes.for_each(out_blocks, [&](Index block) {
      out[index(row, block)] = row < rows && block < blocks ? from(row, block) : E4M3::from_bits(0);
    });
  }
};

}  // namespace detail

/// Queues the decoding of an FP8, int8 or NVFP4 matrix into `out`: f32, bf16 or f16, of its shape,
/// with contiguous rows. The tensors must stay valid until `stream` has passed the call.
inline void dequantize(const Tensor& out, const Matrix& packed, cudaStream_t stream) {
  using namespace detail;
  require(!packed.is_dense() && formats::is_built_in(packed.format) &&
              !packed.format.has_inline_scales(),
          "expected an FP8, int8 or NVFP4 matrix to dequantise, got ", packed.format.name);
  require_on_gpu(packed, "the matrix to dequantise");
  require_on_gpu(out, "the dequantised matrix");
  require_shape(out, packed.shape(), "the dequantised matrix");
  decode(out, packed, 0, Scale(packed.global_scale), stream);
}

/// Queues the tiling or untiling of the block scales of `from`. `out` is contiguous, has the
/// `nvfp4_scale_shape` of `layout`, and gets zeros in its padding.
inline void arrange_scales(const Tensor& out, ScaleLayout layout, const Nvfp4View& from,
                           cudaStream_t stream) {
  using namespace detail;
  require_on_gpu(from, "the NVFP4 matrix");
  require_on_gpu(out, "the arranged scales");
  require_shape(out, nvfp4_scale_shape(from.rows(), from.blocks(), layout), "the arranged scales");
  require(out.is_contiguous(), "the arranged scales must be contiguous");
  const ArrangeScales kernel{out.data<E4M3>(),  {layout, out.size(1)}, out.size(1),
                             Nvfp4Scales(from), from.rows(),           from.blocks()};
  for_rows(out.size(0), out.size(1), kernel, stream);
}

}  // namespace tpkit::cuda
