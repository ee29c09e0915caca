#pragma once

#include "tpkit/cuda/runtime/launch.cuh"

namespace tpkit::cuda::detail {

/// How the four 8x8 quarters of a 16x16 square are dealt to a lane's four registers.
enum class Operand : std::uint8_t {
  a,             ///< The square is an A operand.
  b,             ///< Each eight rows are a B operand: the product runs along the rows, as for K.
  b_transposed,  ///< Each eight columns are a B operand: the product runs down them, as for V.
};

/// A [rows, columns] tile of 16-bit elements in shared memory. The 16-byte chunks of each 128 bytes
/// are permuted by the row, so that the eight rows that ldmatrix reads lie in different banks.
template <int rows, int columns>
class SharedTile {
 public:
  static constexpr std::uint32_t row_bytes = 2 * columns;
  static constexpr std::uint32_t bytes = rows * row_bytes;

  __device__ explicit SharedTile(std::uint32_t address) : address_(address) {}

  /// Starts to copy the tile from global memory, with zeros in each row that is not
  /// `present(row)`. The rows from `split` on lie `jump` elements further, as in another page. All
  /// `threads` of the block call it.
  template <int threads, class T, class Present>
  __device__ void load_async(const T* from, Index row_stride, Present present, int split = 0,
                             Index jump = 0) const {
    constexpr int chunks_in_row = row_bytes / 16;
    constexpr int rows_per_pass = threads / chunks_in_row;
    static_assert(rows % rows_per_pass == 0 && rows_per_pass * row_bytes % period == 0);
    const std::uint32_t row = threadIdx.x / chunks_in_row;
    const std::uint32_t chunk = threadIdx.x % chunks_in_row;
    const std::uint32_t to = address_ + offset(row, chunk);
    from += row * row_stride + chunk * Index{8};
#pragma unroll
    for (std::uint32_t first = 0; first < rows; first += rows_per_pass) {
      const auto own = static_cast<int>(first + row);
      ptx::copy_async(to + first * row_bytes, own < split ? from : from + jump, present(own));
      from += rows_per_pass * row_stride;
    }
  }

  /// The first of the 8 columns that this thread copies in `load_async`.
  __device__ static int column_to_load() { return thread_in_block() % (columns / 8) * 8; }

  /// Loads the square at [16 down, 16 across]. The whole warp calls it.
  template <Operand operand>
  __device__ void load(std::uint32_t (&fragment)[4], int down, int across) const {
    const std::uint32_t lane = threadIdx.x % warp_size;
    const std::uint32_t in_first_square = operand == Operand::b
                                              ? offset(lane % 8 + lane / 16 * 8, lane / 8 % 2)
                                              : offset(lane % 16, lane / 16);
    // Only four of these addresses need a register: the others differ from them by constants.
    const auto column = static_cast<std::uint32_t>(across) * 32;
    const std::uint32_t constant =
        static_cast<std::uint32_t>(down) * 16 * row_bytes + (column & ~127U);
    ptx::load_matrices<operand == Operand::b_transposed>(
        fragment, address_ + (in_first_square ^ (column & 127U)) + constant);
  }

 private:
  static constexpr std::uint32_t line_bytes = row_bytes < 128 ? 128 : row_bytes;
  static constexpr std::uint32_t period = 8 * line_bytes;
  static_assert(16 * row_bytes % period == 0);

  __device__ static std::uint32_t offset(std::uint32_t row, std::uint32_t chunk) {
    const std::uint32_t plain = row * row_bytes + chunk * 16;
    return plain ^ (plain / line_bytes % 8 * 16);
  }

  std::uint32_t address_;
};

}  // namespace tpkit::cuda::detail
