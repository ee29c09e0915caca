#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "tpkit/core/band.hpp"
#include "tpkit/cuda/matmul/few_rows.cuh"
#include "tpkit/quant/linear.hpp"

// Groups of rows, each times a weight of its own, where only the GPU knows the groups' sizes: the
// experts of a decoding step.

namespace tpkit::cuda::detail {

/// Cuts the groups into `RowChunk`s. The spare chunks get no rows.
struct ListChunks {
  const Index* counts;
  Index groups;
  RowChunk* chunks;
  Index chunk_count;

  __device__ void operator()(Index /*only_row*/, Lanes lanes) const {
    lanes.for_each(chunk_count, [&](Index i) { chunks[i] = {}; });
    lanes.for_each(groups, [&](Index group) {
      const Index count = counts[group];
      Index row = 0;
      Index chunk = 0;
      for (Index before = 0; before < group && count > 0; ++before) {
        row += counts[before];
        chunk += ceil_div(counts[before], few_rows);
      }
      for (Index done = 0; done < count; done += few_rows) {
        chunks[chunk++] = {static_cast<int>(group), static_cast<int>(row + done),
                           static_cast<int>(clamped(count - done, 0, few_rows))};
      }
    });
  }
};

/// See `Device::multiplies_groups`.
inline bool fits_groups(DType dtype, const Linear& layer, const Linear& other) {
  const InputTransform& input = layer.input;
  const ReaderKind kind = reader_of(layer.weight, dtype);
  return layer.adapters.empty() && !input.quantizes() && !input.pre_quant_scale && !input.order &&
         input.rotation == 0 && input.rounding == other.input.rounding &&
         kind != ReaderKind::none && kind == reader_of(other.weight, dtype);
}

/// [rows, inputs] -> [rows, outputs]. Group i has `counts[i]` rows, which are none if `layers[i]`
/// is null. `fits_groups` holds for the others. The rows after the
/// last group's are not written.
template <class D>
Tensor multiply_groups(const D& device, Tensor x, const Tensor& counts,
                       std::span<const Linear* const> layers, Index outputs) {
  Tensor out = device.empty({x.size(0), outputs}, x.dtype());
  const auto present = std::ranges::find_if(layers, std::identity{});
  if (present == layers.end() || out.empty()) return out;
  const Linear& first = **present;
  if (first.input.rounding == InputRounding::int8_blocks)
    x = round_to_int8(device, x, int8_block(first.weight.format));
  x = contiguous(device, x);

  const Index groups = std::ssize(layers);
  const Index held = std::ranges::count_if(layers, std::identity{});
  const Index chunk_count = std::min(x.size(0), held + x.size(0) / few_rows);
  const Tensor chunks = device.empty({chunk_count, sizeof(RowChunk)}, DType::u8);
  auto* const listed = reinterpret_cast<RowChunk*>(chunks.address());
  device.for_rows(1, groups * groups,
                  ListChunks{counts.data<Index>(), groups, listed, chunk_count});

  dispatch_reader(x.dtype(), reader_of(first.weight, x.dtype()),
                  [&]<class T, class Reader>(T, std::type_identity<Reader>) {
                    using Kernel = FewRows<T, Reader>;
                    using Weight = WeightAndOutput<Reader>;
                    std::vector<Weight> weights;
                    for (const Linear* layer : layers) {
                      const Linear& given = layer ? *layer : first;
                      weights.emplace_back(MatmulOutput{out, given.weight, given.bias});
                    }
                    const Tensor table = upload(
                        device, Tensor::borrow(reinterpret_cast<std::uint8_t*>(weights.data()),
                                               {groups, sizeof(Weight)}));
                    Kernel kernel(x, weights[0]);
                    kernel.table = reinterpret_cast<const Weight*>(table.address());
                    kernel.chunks = listed;
                    kernel.chunk_count = static_cast<unsigned>(chunk_count);
                    launch(kernel, chunk_count * ceil_div(outputs, Kernel::per_block),
                           Kernel::shared_bytes, device.stream());
                  });
  return out;
}

}  // namespace tpkit::cuda::detail
