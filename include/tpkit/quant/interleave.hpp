#pragma once

#include "tpkit/core/device.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/core/scalars.hpp"

// On a device, the rows of a weight with inline scales are interleaved in groups, a 32-bit word at
// a time. One load then gives a vector the same word of each row, whatever the format.

namespace tpkit::detail {

/// The rows of a group. The last group, and the last word of each row, are filled with zeros.
inline constexpr Index interleaved_rows = 16;

/// Where the first word of a row is, if the groups start `interleaved_rows` * `stride` bytes apart.
TPKIT_HOST_DEVICE inline Index interleaved_start(Index row, Index stride) {
  return (row - row % interleaved_rows) * stride + row % interleaved_rows * 4;
}

/// A kernel for the host, whose row is one group.
struct InterleaveRows {
  Rows<const std::uint8_t> codes;
  Rows<std::uint32_t> groups;
  Index rows;
  Index row_bytes;

  void operator()(Index group, auto lanes) const {
    const Index first = group * interleaved_rows;
    lanes.for_each(ceil_div(row_bytes, 4), [&](Index word) {
      const Index bytes = row_bytes - 4 * word;
      for (Index i = 0; i < interleaved_rows; ++i) {
        std::uint32_t value = 0;
        if (first + i < rows && bytes >= 4) {
          value = load<std::uint32_t>(codes[first + i] + 4 * word);
        } else if (first + i < rows) {
          for (Index j = 0; j < bytes; ++j)
            value |= std::uint32_t{codes[first + i][4 * word + j]} << 8 * j;
        }
        groups[group][word * interleaved_rows + i] = value;
      }
    });
  }
};

/// The lanes of a row kernel that the host runs by itself.
struct OneLane {
  static void for_each(Index count, auto body) {
    for (Index i = 0; i < count; ++i) body(i);
  }
};

/// The host `codes`, interleaved on the device. The result has their shape, and the stride of the
/// filled rows.
template <Device D>
Tensor upload_interleaved(const D& device, const Tensor& codes) {
  constexpr bool on_host = D::memory == Memory::host;
  const Index stride = round_up(codes.size(1), 4);
  const Shape shape{ceil_div(codes.size(0), interleaved_rows), interleaved_rows * stride / 4};
  Tensor groups = on_host ? device.empty(shape, DType::u32) : host_tensor(shape, DType::u32);
  const InterleaveRows kernel{Rows<const std::uint8_t>(codes), Rows<std::uint32_t>(groups),
                              codes.size(0), codes.size(1)};
  if constexpr (on_host) {
    device.for_rows(shape[0], shape[1], kernel);
  } else {  // During a `prefetch`, no kernel may read what was uploaded.
    for (Index group = 0; group < shape[0]; ++group) kernel(group, OneLane{});
    groups = device.upload(groups, DType::u32);
  }
  return {groups.address(), DType::u8, codes.shape(), {stride, 1}, groups.memory(), groups.owner()};
}

}  // namespace tpkit::detail
