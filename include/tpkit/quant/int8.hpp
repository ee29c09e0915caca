#pragma once

#include "tpkit/core/rows.hpp"
#include "tpkit/quant/format.hpp"

// Inputs in 8 bits, for weights in blocks. Each block of inputs has a scale of its own, and since a
// weight is cut only between its blocks, the rounding does not depend on the mesh.

namespace tpkit {

namespace detail {

/// How many inputs share a scale if they are rounded for a weight in `format`. 0 if they cannot be.
constexpr Index int8_block(const Format& format) {
  return format.has_inline_scales() ? run_columns : format == formats::nvfp4 ? nvfp4_block : 0;
}

template <class T>
struct RoundToInt8 {
  Rows<const T> x;
  Rows<T> out;
  Index width;
  Index block;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    lanes.for_each(ceil_div(width, block), [&](Index index) {
      const Index first = index * block;
      const Index stop = first + block < width ? first + block : width;
      std::uint32_t largest = 0;  // Compared as integers, a NaN wins.
      for (Index i = first; i < stop; ++i) {
        const auto size = bit_cast<std::uint32_t>(static_cast<float>(x[row][i])) & ~float_sign_bit;
        largest = size > largest ? size : largest;
      }
      constexpr float least_normal = 0x1p-126F;
      constexpr float rounder = 0x1.8p23F;  // Adding it leaves no bits for a fraction.
      const float exact = bit_cast<float>(largest) / 127;
      const float scale = exact < least_normal ? least_normal : exact;
      for (Index i = first; i < stop; ++i)
        out[row][i] = T((x[row][i] / scale + rounder - rounder) * scale);
    });
  }
};

}  // namespace detail

/// A copy of `x`, in its type, in which each `block` along the last dimension is rounded to
/// whole multiples of 1/127 of the block's largest magnitude.
template <Device D>
Tensor round_to_int8(const D& device, const Tensor& x, Index block = nvfp4_block) {
  detail::require(block >= 1, "a block needs at least one element, got ", block);
  const Tensor rows = detail::as_matrix(device, x);
  const Tensor out = device.empty(rows.shape(), rows.dtype());
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(rows.size(0), rows.size(1),
                    detail::RoundToInt8<T>{Rows<const T>(rows), Rows<T>(out), rows.size(1), block});
  });
  return out.reshape(x.shape());
}

}  // namespace tpkit
