#pragma once

#include "tpkit/core/device.hpp"
#include "tpkit/core/function_ref.hpp"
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

/// A kernel for the host, whose row is a slab of a few groups. Codes that must first be rearranged
/// then never exist whole: large temporaries between the weights would fragment the heap.
struct InterleaveRows {
  static constexpr Index slab_rows = 4 * interleaved_rows;

  FunctionRef<Tensor(Range)> codes_of;
  Rows<std::uint32_t> groups;
  Index rows;

  void operator()(Index slab, auto lanes) const {
    const Range own = intersect(Range{slab, slab + 1}.scaled(slab_rows), {0, rows});
    const Tensor codes = codes_of(own);
    for (Index first = 0; first < own.size(); first += interleaved_rows) {
      interleave(groups[(own.start + first) / interleaved_rows],
                 codes.slice(0, intersect({first, first + interleaved_rows}, {0, own.size()})),
                 lanes);
    }
  }

  static void interleave(std::uint32_t* group, const Tensor& stored, auto lanes) {
    const Rows<const std::uint8_t> codes(stored);
    const Index count = stored.size(0);
    const Index row_bytes = stored.size(1);
    lanes.for_each(ceil_div(row_bytes, 4), [&](Index word) {
      const Index bytes = row_bytes - 4 * word;
      for (Index i = 0; i < interleaved_rows; ++i) {
        std::uint32_t value = 0;
        if (i < count && bytes >= 4) {
          value = load<std::uint32_t>(codes[i] + 4 * word);
        } else if (i < count) {
          for (Index j = 0; j < bytes; ++j) value |= std::uint32_t{codes[i][4 * word + j]} << 8 * j;
        }
        group[word * interleaved_rows + i] = value;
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

/// Codes of that `shape`, interleaved on the device. `codes_of` gives any of their rows, on the
/// host. The result has the stride of the filled rows.
template <Device D>
Tensor upload_interleaved(const D& device, const Shape& shape,
                          FunctionRef<Tensor(Range)> codes_of) {
  constexpr bool on_host = D::memory == Memory::host;
  const Index stride = round_up(shape[1], 4);
  const Shape held{ceil_div(shape[0], interleaved_rows), interleaved_rows * stride / 4};
  Tensor groups = on_host ? device.empty(held, DType::u32) : host_tensor(held, DType::u32);
  const InterleaveRows kernel{codes_of, Rows<std::uint32_t>(groups), shape[0]};
  const Index slabs = ceil_div(shape[0], InterleaveRows::slab_rows);
  if constexpr (on_host) {
    device.for_rows(slabs, InterleaveRows::slab_rows * stride / 4, kernel);
  } else {  // During a `prefetch`, no kernel may read what was uploaded.
    for (Index slab = 0; slab < slabs; ++slab) kernel(slab, OneLane{});
    groups = device.upload(groups, DType::u32);
  }
  return {groups.address(), DType::u8, shape, {stride, 1}, groups.memory(), groups.owner()};
}

}  // namespace tpkit::detail
