#pragma once

#include <algorithm>
#include <span>

#include "tpkit/cuda/matmul/weight_readers.cuh"
#include "tpkit/quant/matmul.hpp"

// A few rows times some weights, as in decoding. That waits for the weights to come from memory, so
// one kernel reads each of their bytes once, and decodes them in registers.

namespace tpkit::cuda::detail {

inline constexpr int few_rows = 8;

/// A `MatmulOutput` as `FewRows` sees it.
template <class Reader>
struct WeightAndOutput {
  Reader weight;
  const float* bias;
  void* out;  ///< Of floats if `wide`, and else of the input's type.
  Index out_stride;
  Index outputs;
  bool wide;

  explicit WeightAndOutput(const MatmulOutput& given)
      : weight(given.weight),
        bias(given.bias ? given.bias.data<float>() : nullptr),
        out(given.out.address()),
        out_stride(given.out.stride(0)),
        outputs(given.out.size(1)),
        wide(given.out.dtype() == DType::f32) {}
};

/// Up to `few_rows` of the input, and the number of the weight that they are for.
struct RowChunk {
  int weight;
  int first;
  int rows;
};

/// A block makes 16 outputs for a chunk of rows, with the depth dealt out to 32 lanes. Either all
/// the rows go through each of the `own` weights, or each of the `chunks` through one in the
/// `table`.
template <class T, class Reader>
struct FewRows {
  static constexpr int per_block = 16;
  static constexpr int per_thread = Reader::per_thread;
  static constexpr int lanes = warp_size;
  static constexpr int threads = lanes * per_block / per_thread;
  static constexpr int most_own = 4;
  static constexpr int lane_floats = few_rows * per_block + 1;  // Odd, to spread over the banks.
  static constexpr Index shared_bytes = Index{lanes} * lane_floats * sizeof(float);

  using Weight = WeightAndOutput<Reader>;
  using Row = typename Reader::Row;
  using Sums = float[few_rows][per_thread];

  Rows<const T> x;
  int depth;
  bool x_in_packets;
  int rows;
  Weight own[most_own];
  const Weight* table = nullptr;
  const RowChunk* chunks = nullptr;
  unsigned chunk_count = 1;

  FewRows(const Tensor& input, const Weight& first)
      : x(input),
        depth(static_cast<int>(input.size(1))),
        x_in_packets(depth % Reader::columns == 0 && rows_aligned(input, 8 * sizeof(T))),
        rows(static_cast<int>(input.size(0))),
        own{first, first, first, first} {}

  __device__ void operator()() const {
    // Blocks that run together share their tile of a weight, so the cache serves all but one.
    int first = static_cast<int>(blockIdx.x / chunk_count) * per_block;
    const RowChunk chunk = chunks ? chunks[blockIdx.x % chunk_count] : RowChunk{0, 0, rows};
    if (chunk.rows == 0) return;
    const Weight* weight = table ? table + chunk.weight : own;
    for (; first >= weight->outputs; ++weight)
      first -= static_cast<int>(round_up(weight->outputs, per_block));

    const int thread = thread_in_block();
    const int lane = per_thread == 1 ? thread / per_block : thread % lanes;
    const int place = per_thread == 1 ? thread % per_block : thread / lanes * per_thread;
    const int count = chunk.rows;
    const Reader reader = weight->weight;
    Row starts[per_thread];
#pragma unroll
    for (int i = 0; i < per_thread; ++i)
      starts[i] = reader.row(first + place + i < weight->outputs ? first + place + i : first);
    Sums sums = {};
    for (int column = lane * Reader::columns; column < depth; column += lanes * Reader::columns)
      add_pieces(sums, reader, starts, x[chunk.first], count, column);

    auto* const terms = ptx::shared_memory<float>();
#pragma unroll
    for (int row = 0; row < few_rows; ++row) {
#pragma unroll
      for (int i = 0; i < per_thread; ++i) {
        if (row < count) terms[lane * lane_floats + row * per_block + place + i] = sums[row][i];
      }
    }
    ptx::sync_block();
    const int output = first + thread % per_block;
    if (thread >= count * per_block || output >= weight->outputs) return;
    float sum = 0;
#pragma unroll 8
    for (int from = 0; from < lanes; ++from) sum += terms[from * lane_floats + thread];
    write(*weight, chunk.first + thread / per_block, output, weight->weight.whole(sum));
  }

  __device__ __forceinline__ void add_pieces(Sums& sums, const Reader& reader,
                                             const Row (&starts)[per_thread], const T* inputs,
                                             int count, int column) const {
    typename Reader::Piece pieces[per_thread];
#pragma unroll
    for (int i = 0; i < per_thread; ++i) pieces[i] = reader.load(starts[i], column);
#pragma unroll
    for (int part = 0; part < Reader::columns / 8; ++part) {
      float values[per_thread][8];
#pragma unroll
      for (int i = 0; i < per_thread; ++i) reader.values(values[i], pieces[i], part);
      const T* from = inputs + column;
#pragma unroll
      for (int row = 0; row < few_rows; ++row) {
        if (row > 0 && row == count) break;
        const Packet<T, 8> eight =
            load_eight(from, 1, 8 * part, depth - column, !Reader::ragged || x_in_packets);
        from += x.stride;
#pragma unroll
        for (int i = 0; i < per_thread; ++i) {
          float dot = 0;
#pragma unroll
          for (int j = 0; j < 8; ++j) dot += values[i][j] * eight.elements[j];
          sums[row][i] += dot * Reader::step(pieces[i], part);
        }
      }
    }
  }

  __device__ static void write(const Weight& to, Index row, Index output, float sum) {
    const float value = sum + (to.bias ? to.bias[output] : 0.0F);
    if (to.wide) {
      static_cast<float*>(to.out)[row * to.out_stride + output] = value;
    } else {
      static_cast<T*>(to.out)[row * to.out_stride + output] = T(value);
    }
  }
};

// For Blackwell, the assembler needs more registers than three blocks leave it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
inline constexpr int few_rows_blocks = 2;
#else
inline constexpr int few_rows_blocks = 3;
#endif

template <class T, class Reader>
inline constexpr int resident_blocks<FewRows<T, Reader>> =
    Reader::per_thread == 1 ? 1 : few_rows_blocks;

/// Queues the products of `x` and returns true, if they are all for one kernel of `FewRows`. Dense
/// weights are left to cuBLASLt, unless a bias would then cost more launches.
inline bool multiply_few_rows(const Matrix& x, std::span<const MatmulOutput> outputs,
                              cudaStream_t stream) {
  const Tensor& input = x.codes;
  const DType dtype = input.dtype();
  if (!x.is_dense() || outputs.empty() || input.empty() || input.size(0) > few_rows ||
      !is_compute_type(dtype) || input.stride(1) != 1)
    return false;
  const ReaderKind kind = reader_of(outputs[0].weight, dtype);
  const auto fits = [&](const MatmulOutput& output) {
    return reader_of(output.weight, dtype) == kind && (!output.weight.is_dense() || output.bias) &&
           (output.out.dtype() == DType::f32 || output.out.dtype() == dtype);
  };
  if (kind == ReaderKind::none || !std::ranges::all_of(outputs, fits)) return false;
  bool done = false;
  dispatch_reader(dtype, kind, [&]<class T, class Reader>(T, std::type_identity<Reader>) {
    using Kernel = FewRows<T, Reader>;
    Kernel kernel(input, WeightAndOutput<Reader>(outputs[0]));
    done = Reader::ragged || kernel.x_in_packets;
    for (std::size_t next = 0; done && next < outputs.size();) {
      Index blocks = 0;
      for (int i = 0; i < Kernel::most_own && next < outputs.size(); ++i) {
        kernel.own[i] = WeightAndOutput<Reader>(outputs[next++]);
        blocks += ceil_div(kernel.own[i].outputs, Kernel::per_block);
      }
      launch(kernel, blocks, Kernel::shared_bytes, stream);
    }
  });
  return done;
}

}  // namespace tpkit::cuda::detail
