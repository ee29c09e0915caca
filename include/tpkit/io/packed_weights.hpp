#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "tpkit/core/elements.hpp"
#include "tpkit/quant/matrix.hpp"
#include "tpkit/quant/runs.hpp"

// Weights with inline scales, on their way from a file into a `Checkpoint`.

namespace tpkit::detail {

/// The most weights that stacks of experts may be taken apart into, which bounds their memory.
inline constexpr Index most_unstacked = Index{1} << 18;

/// A checkpoint's tensors, and the matrices that some of them stand for.
struct PackedWeights {
  TensorMap tensors{};
  MatrixMap matrices{};
  TensorMap input_orders{};  ///< By the name of a matrix, any `InputTransform::order`.

  /// `stored` is the file's main tensor for it.
  void add(const std::string& name, const Matrix& matrix, const Tensor& stored) {
    tensors[name] = stored;
    if (!matrix.is_dense()) matrices[name] = matrix;
  }
};

/// A matrix whose blocks are made when they are needed, by `fill(bytes, row, block)`. `stored` is
/// what they are made from, and must not be empty.
template <class Fill>
Matrix rearranging(const Format& format, const Shape& shape, const Tensor& stored,
                   const Fill& fill) {
  const Shape held{shape[0], format.blocks(shape[1]) * format.block_bytes};
  Matrix matrix(format, shape[1],
                {stored.address(), DType::u8, held, {0, 0}, Memory::host, stored.owner()});
  matrix.rearrange.rows = {{0, shape[0]}};
  matrix.rearrange.fill = std::make_shared<const Rearranger::Fill>(
      [fill, size = format.block_bytes](const Tensor& codes, Index first_row, Index first_block) {
        // A few rows at a time, which suits a file that holds the matrix by rows or by columns.
        constexpr Index together = 64;
        const Rows<std::uint8_t> out(codes);
        for (Index start = 0; start < codes.size(0); start += together) {
          const Index stop = std::min(start + together, codes.size(0));
          for (Index block = 0, count = codes.size(1) / size; block < count; ++block) {
            for (Index row = start; row < stop; ++row)
              fill(out[row] + block * size, first_row + row, first_block + block);
          }
        }
      });
  return matrix;
}

/// Writes the 32 codes `code(i)` as the nibbles of a run.
void pack_nibbles(std::uint8_t* bytes, auto code) {
  for (Index i = 0; i < 16; ++i) bytes[i] = static_cast<std::uint8_t>(code(i) | code(i + 16) << 4);
}

/// The values of a host `matrix` that is dense or has inline scales. The latter become f32.
inline Tensor host_values(const Matrix& matrix) {
  if (matrix.is_dense()) return matrix.codes;
  const Tensor codes = rearranged(matrix).codes;
  const Index runs = ceil_div(matrix.columns, run_columns);
  const Tensor values = host_tensor({codes.size(0), runs * run_columns});
  const RunDecoder decode(matrix.format);
  for (Index row = 0; row < codes.size(0); ++row) {
    for (Index run = 0; run < runs; ++run)
      decode(Rows<float>(values)[row] + run * run_columns, Rows<const std::uint8_t>(codes)[row],
             run);
  }
  return host_contiguous(values.slice(1, {0, matrix.columns}));
}

/// The host `values` of a weight whose columns are in an `InputTransform::order`, with them in the
/// order of the inputs.
inline Tensor in_input_order(const Tensor& values, const Tensor& order) {
  if (!order) return values;
  const Tensor moved = host_tensor(values.shape(), values.dtype());
  const std::vector<Index> inputs = to_values<Index>(order);
  Ranges places;
  for (const Index input : inputs) append(places, {input, input + 1});
  for_each_range(
      places, [&](Range to, Range from) { host_copy(moved.slice(1, to), values.slice(1, from)); });
  return moved;
}

}  // namespace tpkit::detail
