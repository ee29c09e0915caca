#pragma once

#include "tpkit/quant/dequantize.hpp"
#include "tpkit/quant/dialect.hpp"

// Quantising to FP8 and NVFP4, on any device. Arguments are on that device; results are new.

namespace tpkit {

namespace detail {

TPKIT_HOST_DEVICE inline float magnitude(float value) {
  return bit_cast<float>(bit_cast<std::uint32_t>(value) & ~float_sign_bit);
}

template <class T>
struct LargestMagnitude {
  Rows<const T> x;
  float* out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const auto size = [](Index i, const T* in) { return magnitude(in[i]); };
    const float largest = max_elements(lanes, width, size, x[row]);
    lanes.for_each(1, [&](Index) { out[row] = largest > 0 ? largest : 0; });
  }
};

/// The scale that maps `amax` to `range`, rounded through `T` if it fits there; one if there is
/// none.
template <class T>
struct ScaleForRange {
  const float* amax;
  float* out;
  float range;
  ScaleRule rule;

  TPKIT_HOST_DEVICE void operator()(Index /*row*/, auto lanes) const {
    const bool multiplies = rule == ScaleRule::multiplies;
    const float exact = multiplies ? *amax / range : 1 / *amax * range;
    const float rounded = multiplies ? T(exact) : T(T(1 / *amax) * range);
    const auto usable = [](float scale) {
      return scale > 0 && bit_cast<std::uint32_t>(scale) < float_infinity_bits;
    };
    lanes.for_each(1, [&](Index) { *out = usable(rounded) ? rounded : usable(exact) ? exact : 1; });
  }
};

template <class T>
struct QuantizeNvfp4 {
  Rows<const T> x;
  Rows<std::uint8_t> codes;
  E4M3* scales;
  ScaleIndex scale_index;
  const float* global_scale;
  Index width;
  Dialect dialect;

  TPKIT_HOST_DEVICE E4M3 block_scale(float largest) const {
    if (dialect == Dialect::comfy) return E4M3(largest / 6 / *global_scale);
    if (dialect == Dialect::compressed_tensors) {
      const E4M3 scale(*global_scale * T(largest / 6));
      return scale.bits == 0 ? E4M3(0.125F) : scale;
    }
    const E4M3 scale(largest / (6 * *global_scale));
    return largest == 0 ? E4M3(1.F) : scale.bits == 0 ? E4M3::from_bits(1) : scale;
  }

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const { encode(x[row], row, lanes); }

  /// With `in` in the place of x's `row`.
  TPKIT_HOST_DEVICE void encode(const T* in, Index row, auto lanes) const {
    lanes.for_each(ceil_div(width, nvfp4_block), [&](Index block) {
      const Index first = block * nvfp4_block;
      Packet<T, nvfp4_block> held{};
      if (first + nvfp4_block <= width) {
        load_packet(lanes, held, in + first);
      } else {
        for (Index i = 0; i < nvfp4_block; ++i)
          if (first + i < width) held.elements[i] = in[first + i];
      }
      float values[nvfp4_block];
      for (Index i = 0; i < nvfp4_block; ++i) values[i] = held.elements[i];
      std::uint32_t largest = 0;  // Compared as bits, so that a NaN reaches the scale and is kept.
      for (const float value : values) {
        const auto bits = bit_cast<std::uint32_t>(magnitude(value));
        largest = bits > largest ? bits : largest;
      }
      const E4M3 scale = scales[scale_index(row, block)] = block_scale(bit_cast<float>(largest));
      const bool divides = dialect == Dialect::compressed_tensors;
      const float step =
          apply_scale(scale, *global_scale, divides ? ScaleRule::divides : ScaleRule::multiplies);
      const bool comfy = dialect == Dialect::comfy;
      const float zero = comfy ? -0.F : 0.F;  // Adding +0 turns -0 into +0; only ComfyUI keeps it.
      int code[nvfp4_block] = {};
      if (step != 0) {
        for (Index i = 0; i < nvfp4_block; ++i) code[i] = E2M1(values[i] / step + zero).bits;
      }
      Packet<std::uint8_t, nvfp4_block / 2> pairs;
      for (Index i = 0; i < nvfp4_block; i += 2) {
        const int pair = comfy ? code[i] << 4 | code[i + 1] : code[i + 1] << 4 | code[i];
        pairs.elements[i / 2] = static_cast<std::uint8_t>(pair);
      }
      store_packet(lanes, codes[row] + first / 2, pairs);
    });
  }
};

/// out = x * scale or x / scale, in another type.
template <class To, class From>
struct Rescale {
  Rows<const From> x;
  Rows<To> out;
  const float* scale;
  ScaleRule rule;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float factor = *scale;
    const auto one = [&](Index i, To* to, const From* in) {
      to[i] = To(apply_scale(in[i], factor, rule));
    };
    for_elements(lanes, width, one, out[row], x[row]);
  }
};

/// The rows of `x`, multiplied or divided by `scale`, as FP8 codes.
template <class Code, Device D>
Tensor rescale(const D& device, const Tensor& x, const GlobalScale& scale, ScaleRule rule) {
  const Tensor matrix = as_matrix(device, x);
  Tensor codes = device.empty(matrix.shape(), dtype_of<Code>);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(matrix.size(0), matrix.size(1),
                    Rescale<Code, T>{Rows<const T>(matrix), Rows<Code>(codes),
                                     scale_data(device, scale), rule, matrix.size(1)});
  });
  return codes;
}

/// Room for a matrix of `shape`, with zeros in the padding of its scales.
template <Device D>
Nvfp4View empty_nvfp4(const D& device, const Shape& shape, const GlobalScale& scale,
                      Dialect dialect) {
  const Conventions conventions = conventions_of(dialect);
  require(scale.rule == conventions.rule, "in the dialect ", dialect, " the global scale ",
          conventions.rule == ScaleRule::divides ? "divides" : "multiplies");
  const Index blocks = ceil_div(shape[1], nvfp4_block);
  return {device.empty({shape[0], blocks * nvfp4_block / 2}, DType::u8),
          zeros(device, nvfp4_scale_shape(shape[0], blocks, conventions.scale_layout), DType::e4m3),
          scale,
          shape[1],
          conventions.nibble_order,
          conventions.scale_layout};
}

template <class T, Device D>
QuantizeNvfp4<T> nvfp4_quantizer(const D& device, Rows<const T> x, const Nvfp4View& to,
                                 Dialect dialect) {
  return {x,
          Rows<std::uint8_t>(to.codes),
          to.scales.data<E4M3>(),
          {to.scale_layout, to.scales.stride(0)},
          scale_data(device, to.global_scale),
          to.columns,
          dialect};
}

template <Device D>
GlobalScale scale_for_range(const D& device, const Tensor& amax, float range, ScaleRule rule,
                            DType rounding) {
  GlobalScale scale{device.empty({}, DType::f32), rule};
  dispatch(rounding, [&]<class T>(T) {
    device.for_rows(
        1, 1, ScaleForRange<T>{scale_data(device, {amax}), scale.value.data<float>(), range, rule});
  });
  return scale;
}

}  // namespace detail

/// The largest magnitude in `x`, as an f32 scalar on `device`. NaN is passed over, and an empty `x`
/// gives zero.
template <Device D>
Tensor amax(const D& device, const Tensor& x) {
  const auto of_rows = [&](const Tensor& matrix) {
    Tensor largest = device.empty({matrix.size(0)}, DType::f32);
    dispatch(matrix.dtype(), [&]<class T>(T) {
      device.for_rows(matrix.size(0), matrix.size(1),
                      detail::LargestMagnitude<T>{Rows<const T>(matrix), largest.data<float>(),
                                                  matrix.size(1)});
    });
    return largest;
  };
  return of_rows(of_rows(detail::as_matrix(device, x)).with_batch()).reshape({});
}

/// The NVFP4 global scale that `dialect` gives a tensor of type `source`, whose largest magnitude
/// is the f32 scalar `amax`. Both are on `device`.
template <Device D>
GlobalScale nvfp4_global_scale(const D& device, const Tensor& amax, Dialect dialect,
                               DType source = DType::f32) {
  const bool in_source_type = dialect == Dialect::comfy || dialect == Dialect::compressed_tensors;
  return detail::scale_for_range(device, amax, E2M1::largest() * E4M3::largest(),
                                 detail::conventions_of(dialect).rule,
                                 in_source_type ? source : DType::f32);
}

/// The scale for `quantize_fp8` that maps the f32 scalar `amax` to the largest E4M3, 448. Both are
/// on `device`.
template <Device D>
GlobalScale fp8_scale(const D& device, const Tensor& amax) {
  return detail::scale_for_range(device, amax, E4M3::largest(), ScaleRule::multiplies, DType::f32);
}

/// The rows of `x` as a new NVFP4 matrix on `device`, rounded and laid out as `dialect` does it.
/// `scale` must have that dialect's rule, as one from `nvfp4_global_scale` has. Large values
/// saturate.
template <Device D>
Nvfp4View quantize_nvfp4(const D& device, const Tensor& x, const GlobalScale& scale,
                         Dialect dialect) {
  const Tensor matrix = detail::as_matrix(device, x);
  Nvfp4View view = detail::empty_nvfp4(device, matrix.shape(), scale, dialect);
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(view.rows(), view.columns,
                    detail::nvfp4_quantizer(device, Rows<const T>(matrix), view, dialect));
  });
  return view;
}

/// The rows of `x` as a new matrix on `device`, of the E4M3 codes of x / scale. Large values
/// saturate.
template <Device D>
Matrix quantize_fp8(const D& device, const Tensor& x, const GlobalScale& scale) {
  Matrix matrix = Matrix::fp8(detail::rescale<E4M3>(device, x, scale, ScaleRule::divides), scale);
  detail::require_valid(matrix);
  return matrix;
}

}  // namespace tpkit
