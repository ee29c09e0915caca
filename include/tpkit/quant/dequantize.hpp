#pragma once

#include "tpkit/core/rows.hpp"
#include "tpkit/quant/cutting.hpp"
#include "tpkit/quant/runs.hpp"

// From a matrix of any format to its values, on any device.

namespace tpkit {
namespace detail {

template <Device D>
const float* scale_data(const D& device, const GlobalScale& scale) {
  require_scale(scale, "a global scale");
  require_on(device, scale.value, "a global scale");
  return scale.value.data<float>();
}

/// For the built-in formats whose codes are single elements.
template <class T, class Code>
struct DecodeElements {
  Rows<const Code> codes;
  Rows<T> out;
  ScaleGrid grid;
  const float* global_scale;  ///< Null if there is a grid.
  Index first_row;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto run = [&](float scale, Index start, Index count) {
      const auto one = [&](Index i, T* to, const Code* in) {
        to[i] = T(static_cast<float>(in[i]) * scale);
      };
      for_elements(lanes, count, one, out[row] + start, codes[first_row + row] + start);
    };
    if (global_scale) return run(*global_scale, 0, width);
    grid.for_each_run(first_row + row, run);
  }
};

/// For a format with a `Decoder`, as `decoder` describes one. Its `Value` need only convert to
/// float.
template <class T, class Value, class Decoder>
struct DecodeBlocks {
  Decoder decode;
  Rows<const std::uint8_t> codes;
  Index block_bytes;
  Rows<T> out;
  const E4M3* block_scales;  ///< Like the grid and the global scale, null if there are none.
  ScaleIndex scale_index;
  ScaleGrid grid;
  const float* global_scale;
  ScaleRule rule;
  Index first_row;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    constexpr Index size = Decoder::block_columns;
    const Index source = first_row + row;
    lanes.for_each(ceil_div(width, size), [&](Index block) {
      const Index first = block * size;
      float step = grid.values.data ? grid.at(source, first) : 1;
      if (block_scales) step = block_scales[scale_index(source, block)];
      if (global_scale) step = apply_scale(step, *global_scale, rule);
      Value values[static_cast<std::size_t>(size)];
      decode(values, codes[source] + block * block_bytes);
      const Index count = width - first < size ? width - first : size;
      for (Index i = 0; i < count; ++i) out[row][first + i] = T(values[i] * step);
    });
  }
};

struct DecodeNvfp4 {
  static constexpr Index block_columns = nvfp4_block;
  NibbleOrder order;

  TPKIT_HOST_DEVICE void operator()(E2M1* values, const std::uint8_t* block) const {
    const int first_shift = order == NibbleOrder::low_first ? 0 : 4;
    for (Index i = 0; i < nvfp4_block; i += 2) {
      const int pair = block[i / 2];
      values[i].bits = pair >> first_shift & 15;
      values[i + 1].bits = pair >> (4 - first_shift) & 15;
    }
  }
};

/// For the formats with inline scales.
template <class T>
struct DecodeRuns {
  RunDecoder decode;
  Rows<const std::uint8_t> codes;
  bool interleaved;
  Rows<T> out;
  /// Row i of `out` gets the row `numbers[i] + shift` of `codes`, or `i + shift` if they are null.
  /// A row that `codes` lacks gives zeros.
  const Index* numbers;
  Index shift;
  Index rows;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const Index source = (numbers ? numbers[row] : row) + shift;
    lanes.for_each(ceil_div(width, run_columns), [&](Index run) {
      float values[run_columns] = {};
      if (0 <= source && source < rows)
        decode(values,
               interleaved ? codes.data + interleaved_start(source, codes.stride) : codes[source],
               run, interleaved);
      const Index first = run * run_columns;
      const Index count = width - first < run_columns ? width - first : run_columns;
      for (Index i = 0; i < count; ++i) out[row][first + i] = T(values[i]);
    });
  }
};

/// Decodes rows of `matrix`. See `DecodeRuns::numbers`.
template <Device D>
void decode_runs(const D& device, const Tensor& out, const Matrix& matrix, const Index* numbers,
                 Index shift) {
  dispatch(out.dtype(), [&]<class T>(T) {
    device.for_rows(
        out.size(0), out.size(1),
        DecodeRuns<T>{matrix.format, Rows<const std::uint8_t>(matrix.codes), matrix.interleaved,
                      Rows<T>(out), numbers, shift, matrix.codes.size(0), out.size(1)});
  });
}

template <class Value, Device D, class Decoder>
void decode_blocks(const D& device, const Tensor& out, const Matrix& matrix, Index first_row,
                   const Decoder& decode) {
  const Format& format = matrix.format;
  require(format.block_columns == Decoder::block_columns, "the format ", format.name,
          " has blocks of ", format.block_columns, " columns, but its decoder has another size");
  const bool per_block = format.scales == ScaleKind::per_block;
  const Tensor& scales = matrix.scales.values;
  const E4M3* block_scales = per_block ? scales.data<E4M3>() : nullptr;
  const ScaleIndex index{matrix.scales.layout, per_block ? scales.stride(0) : 0};
  const float* global = matrix.global_scale ? scale_data(device, matrix.global_scale) : nullptr;
  dispatch(out.dtype(), [&]<class T>(T) {
    device.for_rows(out.size(0), out.size(1),
                    DecodeBlocks<T, Value, Decoder>{
                        decode, Rows<const std::uint8_t>(matrix.codes), format.block_bytes,
                        Rows<T>(out), block_scales, index, ScaleGrid(matrix), global,
                        matrix.global_scale.rule, first_row, out.size(1)});
  });
}

template <Device D>
void decode_elements(const D& device, const Tensor& out, const Matrix& matrix, Index first_row) {
  const Tensor codes = as_matrix(device, matrix.codes);
  const float* global = matrix.global_scale ? scale_data(device, matrix.global_scale) : nullptr;
  dispatch_among<E4M3, E5M2, std::int8_t>(codes.dtype(), [&]<class Code>(Code) {
    dispatch(out.dtype(), [&]<class T>(T) {
      device.for_rows(out.size(0), out.size(1),
                      DecodeElements<T, Code>{Rows<const Code>(codes), Rows<T>(out),
                                              ScaleGrid(matrix), global, first_row, out.size(1)});
    });
  });
}

/// `dequantize` for only some `rows`.
template <Device D>
Tensor dequantize_rows(const D& device, const Matrix& matrix, Range rows, DType dtype) {
  require_valid(matrix);
  require_on(device, matrix.codes, "the matrix to decode");
  if (matrix.scales.values) require_on(device, matrix.scales.values, "a matrix's scales");
  if (matrix.is_dense()) return matrix.codes.slice(0, rows);
  const Format& format = matrix.format;
  Tensor out = device.empty({rows.size(), matrix.columns}, dtype);
  if (matrix.rearrange) {
    decode_runs(device, out, rearranged(select_rows(matrix, {&rows, 1})), nullptr, 0);
  } else if (format.has_inline_scales()) {
    decode_runs(device, out, matrix, nullptr, rows.start);
  } else if (format == formats::nvfp4) {
    decode_blocks<E2M1>(device, out, matrix, rows.start, DecodeNvfp4{matrix.nibble_order});
  } else if (formats::is_built_in(format)) {
    decode_elements(device, out, matrix, rows.start);
  } else {
    require(format.decode && format.decode(typeid(D), &device, out, matrix, rows.start),
            "the format ", format.name, " has no decoder for this type of device; name the type ",
            "in its tpkit::decoder<...>");
  }
  return out;
}

}  // namespace detail

/// The `Format::decode` of a format of your own, compiled for each of the `Devices`. A `Decoder`
/// turns one block of bytes into its values, to which tpkit then applies any scales:
///
///     static constexpr Index block_columns = 32;
///     TPKIT_HOST_DEVICE void operator()(float* values, const std::uint8_t* block) const;
template <class Decoder, Device... Devices>
bool decoder(const std::type_info& device_type, const void* device, const Tensor& out,
             const Matrix& matrix, Index first_row) {
  const auto run_if = [&]<class D>(const D* typed) {
    if (device_type != typeid(D)) return false;
    detail::decode_blocks<float>(*typed, out, matrix, first_row, Decoder{});
    return true;
  };
  return (run_if(static_cast<const Devices*>(device)) || ...);
}

/// The values of a `matrix` on `device`, as a new tensor [rows, columns] of `dtype`. They are
/// computed in f32 and rounded once. A dense matrix is returned as it is, in its own type.
template <Device D>
Tensor dequantize(const D& device, const Matrix& matrix, DType dtype = DType::f32) {
  return detail::dequantize_rows(device, matrix, {0, matrix.shape()[0]}, dtype);
}

}  // namespace tpkit
