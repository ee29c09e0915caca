#pragma once

#include "tpkit/cuda/matmul/packed.cuh"
#include "tpkit/cuda/tiles/tile_products.cuh"

// Dense products without cuBLASLt. Each output is one running sum along the depth, whichever tile
// it falls in, so its bits depend only on its row of each operand.

namespace tpkit::cuda::detail {

/// The [rows, outputs] result of a product, of which each block writes one tile.
template <class T>
struct ProductResult {
  Rows<T> out;           ///< Absent if the result is f32.
  Rows<float> wide_out;  ///< In place of `out`, for an f32 result.
  const float* factor;   ///< Optional.
  Index rows;
  Index outputs;

  ProductResult(const Tensor& to, const float* times)
      : out(to.dtype() == DType::f32 ? Tensor{} : to),
        wide_out(to.dtype() == DType::f32 ? to : Tensor{}),
        factor(times),
        rows(to.size(0)),
        outputs(to.size(1)) {}

  struct Corner {
    Index row;
    Index output;
  };

  /// Where this block's tile starts. Blocks that run together take a patch of tiles, not a line of
  /// them, so that their operands fit in the cache.
  __device__ Corner corner(Index tile_rows, Index tile_outputs) const {
    constexpr Index band = 16;
    const Index in_band = band * ceil_div(outputs, tile_outputs);
    const Index first = blockIdx.x / in_band * band;
    const Index left = ceil_div(rows, tile_rows) - first;
    const Index height = left < band ? left : band;
    const Index place = blockIdx.x % in_band;
    return {(first + place % height) * tile_rows, place / height * tile_outputs};
  }

  __device__ void write(Index row, Index output, float sum) const {
    if (row >= rows || output >= outputs) return;
    if (factor) sum *= *factor;
    if (wide_out.data) {
      wide_out[row][output] = sum;
    } else {
      out[row][output] = T(sum);
    }
  }
};

/// For 16-bit operands whose rows are aligned to 16 bytes and a multiple of 8 long. A warp takes
/// `strips` strips of 16 outputs. The next step's tiles arrive while this one's are multiplied.
template <class T, int strips, int rows, int step>
struct TensorCoreProduct {
  static constexpr int threads = 128;
  static constexpr int tile_rows = rows;
  static constexpr int tile_outputs = 16 * strips * threads / warp_size;

  using WeightTile = SharedTile<tile_outputs, step>;
  using InputTile = SharedTile<tile_rows, step>;
  static constexpr std::uint32_t step_bytes = WeightTile::bytes + InputTile::bytes;
  static constexpr Index shared_bytes = Index{2} * step_bytes;

  ProductResult<T> result;
  Rows<const T> x;
  Rows<const T> weight;
  Index depth;

  __device__ void operator()() const {
    const auto corner = result.corner(tile_rows, tile_outputs);
    const auto address = [](Index column) {
      return ptx::shared_address() + (column / step % 2 == 0 ? 0 : step_bytes);
    };
    const auto fetch = [&](Index column) {
      const bool inside = column + InputTile::column_to_load() < depth;
      WeightTile(address(column))
          .template load_async<threads>(weight[corner.output] + column, weight.stride, [&](int i) {
            return inside && corner.output + i < result.outputs;
          });
      InputTile(address(column) + WeightTile::bytes)
          .template load_async<threads>(x[corner.row] + column, x.stride, [&](int i) {
            return inside && corner.row + i < result.rows;
          });
    };

    float sums[strips][tile_rows / 8][4] = {};
    fetch(0);
    for (Index column = 0; column < depth; column += step) {
      ptx::wait_for_copies();
      ptx::sync_block();  // This step's tiles are here, and every warp is done with the last.
      if (column + step < depth) fetch(column + step);
      multiply_by_rows<T>(sums, WeightTile(address(column)),
                          InputTile(address(column) + WeightTile::bytes));
    }

    const Index row = corner.row + lane_in_warp() % 4 * Index{2};
    const Index output = corner.output + warp_in_block() * Index{16} * strips + lane_in_warp() / 4;
#pragma unroll
    for (Index strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (Index i = 0; i < tile_rows / 2; ++i) {
        result.write(row + i / 4 * 8 + i % 2, output + 16 * strip + i / 2 % 2 * 8,
                     sums[strip][i / 4][i % 4]);
      }
    }
  }
};

template <class T, int strips, int rows, int step>
inline constexpr int resident_blocks<TensorCoreProduct<T, strips, rows, step>> = 2;

/// For f32 operands with any strides. A thread takes 4 x 4 outputs, spread over the tile.
struct FloatProduct {
  static constexpr int side = 16;
  static constexpr int threads = side * side;
  static constexpr int tile_rows = 4 * side;
  static constexpr int tile_outputs = tile_rows;
  static constexpr int step = 32;
  using Tile = float[tile_rows][step + 1];  // The odd length puts each row in another bank.
  static constexpr Index shared_bytes = 2 * sizeof(Tile);

  ProductResult<float> result;
  StridedCodes<float> x;
  StridedCodes<float> weight;
  Index depth;

  __device__ void operator()() const {
    const auto corner = result.corner(tile_rows, tile_outputs);
    Tile& inputs = ptx::shared_memory<Tile>()[0];
    Tile& weights = ptx::shared_memory<Tile>()[1];
    const int row = thread_in_block() / side;
    const int output = thread_in_block() % side;
    float sums[4][4] = {};
    for (Index column = 0; column < depth; column += step) {
      load(inputs, x, {corner.row, result.rows}, column);
      load(weights, weight, {corner.output, result.outputs}, column);
      ptx::sync_block();
      if (corner.row + row < result.rows) add(sums, inputs + row, weights + output);
      ptx::sync_block();
    }
#pragma unroll
    for (Index i = 0; i < 16; ++i) {
      result.write(corner.row + row + i / 4 * side, corner.output + output + i % 4 * side,
                   sums[i / 4][i % 4]);
    }
  }

 private:
  using Line = float[step + 1];

  __device__ static void add(float (&sums)[4][4], const Line* inputs, const Line* weights) {
#pragma unroll 4
    for (int k = 0; k < step; ++k) {
#pragma unroll
      for (Index i = 0; i < 16; ++i) {
        float& sum = sums[i / 4][i % 4];
        sum = fmaf(inputs[i / 4 * side][k], weights[i % 4 * side][k], sum);
      }
    }
  }

  /// The first of the `rows` of `from`, from `column` on, with zeros beyond the matrix.
  __device__ void load(Tile& to, const StridedCodes<float>& from, Range rows, Index column) const {
    const int k = thread_in_block() % step;
#pragma unroll
    for (int first = 0; first < tile_rows; first += threads / step) {
      const int i = first + thread_in_block() / step;
      const bool inside = rows.start + i < rows.stop && column + k < depth;
      to[i][k] = inside ? from(rows.start + i, column + k) : 0.0F;
    }
  }
};

/// Queues out = factor x weight^T. The operands have one type and are not empty; if that has 16
/// bits, they are as `TensorCoreProduct` needs them. `out` has that type or f32.
inline void multiply_by_tiles(const Tensor& out, const Tensor& x, const Tensor& weight,
                              const float* factor, cudaStream_t stream) {
  const auto start = [&]<class Kernel>(const Kernel& kernel) {
    launch(kernel,
           ceil_div(out.size(0), Kernel::tile_rows) * ceil_div(out.size(1), Kernel::tile_outputs),
           Kernel::shared_bytes, stream);
  };
  if (x.dtype() == DType::f32) {
    return start(FloatProduct{
        {out, factor}, StridedCodes<float>(x), StridedCodes<float>(weight), x.size(1)});
  }
  dispatch_among<BFloat16, Float16>(x.dtype(), [&]<class T>(T) {
    const ProductResult<T> result(out, factor);
    Rows<const T> inputs(x);
    Rows<const T> weights(weight);
    // A lone row's stride need not be aligned, but the addresses of a tile's absent rows must be.
    if (x.size(0) == 1) inputs.stride = 0;
    if (weight.size(0) == 1) weights.stride = 0;
    // Few rows wait for the weight, and more blocks read it faster.
    if (x.size(0) <= 64)
      return start(TensorCoreProduct<T, 1, 16, 128>{result, inputs, weights, x.size(1)});
    start(TensorCoreProduct<T, 2, 64, 64>{result, inputs, weights, x.size(1)});
  });
}

}  // namespace tpkit::cuda::detail
