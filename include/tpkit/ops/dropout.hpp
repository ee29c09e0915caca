#pragma once

#include <cstdint>

#include "tpkit/ops/elementwise.hpp"

namespace tpkit::detail {

/// SplitMix64's output for a state.
TPKIT_HOST_DEVICE inline std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// Which elements dropout zeroes. That follows from a hash of the seed and of each element's place
/// in the whole input, so it is the same however ranks divide the input.
struct DropoutMask {
  float rate = 0;
  std::uint64_t seed = 0;
  Tensor rows{};           ///< i64 [rows] on the device: a unique id for each row of the input.
  Index first_column = 0;  ///< Where this rank's columns start among all.
};

template <class T>
struct Drop {
  Rows<const T> x;
  Rows<T> out;
  const Index* numbers;
  std::uint64_t seed;
  Index first_column;
  float rate;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const std::uint64_t key = scramble(seed + scramble(static_cast<std::uint64_t>(numbers[row])));
    const float boost = 1 / (1 - rate);
    lanes.for_each(width, [&](Index i) {
      const std::uint64_t bits = scramble(key + static_cast<std::uint64_t>(first_column + i));
      const float uniform = static_cast<float>(static_cast<std::int32_t>(bits >> 40)) * 0x1p-24F;
      out[row][i] = T(uniform < rate ? 0.F : x[row][i] * boost);
    });
  }
};

/// The matrix `x` with the elements of `mask` zeroed, and the others divided by 1 - its rate.
template <Device D>
Tensor dropout(const D& device, const Tensor& x, const DropoutMask& mask) {
  if (mask.rate == 0) return x;
  const Tensor out = device.empty(x.shape(), x.dtype());
  const auto* numbers = parameter_data<Index>(device, mask.rows, {x.size(0)}, "dropout's rows");
  dispatch(x.dtype(), [&]<class T>(T) {
    device.for_rows(x.size(0), x.size(1),
                    Drop<T>{Rows<const T>(x), Rows<T>(out), numbers, mask.seed, mask.first_column,
                            mask.rate, x.size(1)});
  });
  return record(out, {x}, [device, mask](const Tensor& d) {
    return Tensors{dropout(device, as_matrix(device, d), mask)};
  });
}

}  // namespace tpkit::detail
