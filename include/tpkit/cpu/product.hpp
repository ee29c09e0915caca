#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/cpu/simd/kernels.hpp"
#include "tpkit/cpu/workers.hpp"

namespace tpkit::cpu {

/// Another library's out [M, N] = x [M, K] weight [N, K]^T, in f32 and on the calling thread alone.
/// None is empty. `out` is contiguous, and the others have contiguous rows or columns.
using LibraryProduct = void (*)(const Tensor& out, const Tensor& x, const Tensor& weight);

namespace detail {

/// Cuts products of one x into cache-sized chunks and deals them to the threads. Weights are
/// decoded a chunk at a time, so a whole decoded copy never exists. `Later` puts off compiling it
/// until it is used.
template <class Later>
class Product {
 public:
  Product(const Workers& workers, const Kernels& kernels, const Matrix& x)
      : workers_(workers), kernels_(kernels), x_(x) {}

  /// Adds out = x weight^T + bias to the work.
  void add(const Tensor& out, const Matrix& weight, const Tensor& bias) {
    Operand operand(weight);
    require(x_.columns == operand.columns, "cannot multiply ", x_.columns,
            " inputs by a weight of shape ", Shape{operand.rows, operand.columns});
    require_shape(out, {x_.rows, operand.rows}, "a product's output");
    require(out.stride(1) == 1 || out.size(1) <= 1, "a product's output needs contiguous rows");
    if (bias) {
      require_shape(bias, {operand.rows}, "a product's bias");
      require(bias.is_contiguous(), "a product's bias must be contiguous");
    }
    parts_.push_back({std::move(operand),
                      {out.address(), encoding_of(out.dtype()),
                       out.stride(0) * size_of(out.dtype()), bias ? bias.data<float>() : nullptr}});
  }

  /// Whether one kernel serves all the weights, with x prepared once. What follows needs that.
  bool is_uniform() const {
    return std::ranges::all_of(parts_, [&](const Part& part) {
      return part.weight.format == first().format && part.weight.transposed == first().transposed &&
             part.weight.can_stream() == first().can_stream() &&
             part.weight.nibble_order == first().nibble_order &&
             part.weight.runs.packing == first().runs.packing;
    });
  }

  /// Whether it is too small for another library to be worth a call.
  bool is_thin() const { return (x_.rows <= 4 && in_rows()) || x_.columns == 0; }
  bool has_runs() const { return first().format == Encoding::runs; }
  bool is_all_bf16() const {
    return x_.format == Encoding::bf16 && first().format == Encoding::bf16 && in_rows();
  }

  void run(const ProductKernel& kernel) const {
    // The chunks set the order of the sums, so they follow from nothing but the length of a row.
    const Index steps = std::max<Index>(ceil_div(x_.columns, kernel.step), 1);
    const Index chunks = ceil_div(steps, kernel.longest_chunk);
    const bool streams =
        (x_.rows <= most_streamed(kernel) && first().can_stream()) || x_.columns == 0;
    const ProductLoops& loops = streams ? kernel.streaming : kernel.blocked;
    for_token_blocks(loops.tile_tokens, [&](Range tokens) {
      by_loops(loops, tokens, chunks, ceil_div(steps, chunks));
    });
  }

  void run(const RunKernel& kernel) const {
    for_token_blocks(1, [&](Range tokens) { by_runs(kernel, tokens); });
  }

  void run(LibraryProduct library) const {
    for_token_blocks(1, [&](Range tokens) { by_library(library, tokens); });
  }

 private:
  struct Part {
    Operand weight;
    Target target;
  };

  const Operand& first() const { return parts_.front().weight; }
  bool in_rows() const { return !x_.transposed && !first().transposed; }

  /// Streaming decodes a weight again for every few tokens, which is cheap unless it is packed and
  /// becomes floats.
  Index most_streamed(const ProductKernel& kernel) const {
    const bool costly = &kernel == &kernels_.floats && first().format >= Encoding::e4m3;
    return most_streamed_tokens / (costly ? 2 : 1);
  }

  /// Most of the L2 cache. Beside a small one, as on Zen 3, the L3 cache is fast enough to feed the
  /// arithmetic, and reading x less often gains more.
  Index decoded_bytes_at_once() const {
    constexpr Index megabyte = Index{1} << 20;
    return workers_.l2_bytes < megabyte ? megabyte : workers_.l2_bytes * 5 / 8;
  }

  /// So many tokens share the work of decoding a weight, which is more for one that no cache holds.
  Index token_block() const { return first().rows * x_.columns > workers_.l2_bytes ? 1024 : 512; }

  template <class Work>
  void for_token_blocks(Index tile, const Work& work) const {
    if (x_.rows == 0) return;
    const Index block = round_up(ceil_div(x_.rows, ceil_div(x_.rows, token_block())), tile);
    for (Index start = 0; start < x_.rows; start += block)
      work(Range{start, std::min(start + block, x_.rows)});
  }

  /// The outputs of all the weights, laid end to end in whole tiles and cut into equal blocks.
  struct OutputBlocks {
    Index tile;
    Index tiles;
    Index count;
    int team;

    Index widest() const { return count == 0 ? 0 : ceil_div(tiles, count) * tile; }
    Range operator[](Index index) const {
      return Range{tiles * index / count, tiles * (index + 1) / count}.scaled(tile);
    }
  };

  /// Blocks of about `most` outputs, the same number for each thread.
  OutputBlocks output_blocks(Index most, Index tile) const {
    Index tiles = 0;
    for (const Part& part : parts_) tiles += ceil_div(part.weight.rows, tile);
    const int team = workers_.threads_for(tiles * tile * x_.columns * ceil_div(x_.rows, 16));
    const Index count = round_up(ceil_div(tiles, std::max<Index>(most / tile, 1)), team);
    return {tile, tiles, std::min(count, tiles), team};
  }

  /// Calls `work(part, outputs, thread)` for each weight's share of each block.
  template <class Work>
  void for_each_share(const OutputBlocks& blocks, const Work& work) const {
    workers_.run(blocks.count, blocks.team, [&](Index index, int thread) {
      Range block = blocks[index];
      for (const Part& part : parts_) {
        const Range outputs = intersect(block, {0, part.weight.rows});
        if (!outputs.empty()) work(part, outputs, thread);
        block = block.shifted(-round_up(part.weight.rows, blocks.tile));
      }
    });
  }

  void by_loops(const ProductLoops& loops, Range tokens, Index chunks, Index chunk) const {
    const Index tiles = ceil_div(tokens.size(), loops.tile_tokens);
    const Index stride = round_up(chunks * (chunk * loops.input_bytes + loops.input_gap), 64);
    const Tensor prepared = workers_.allocate({tiles, stride}, DType::u8);
    workers_.split(tiles, loops.tile_tokens * x_.columns, [&](Range own) {
      loops.prepare(x_, intersect(own.scaled(loops.tile_tokens).shifted(tokens.start), tokens),
                    first(), {prepared.address() + own.start * stride, stride, chunk});
    });

    const Index row_bytes = (chunk + 1) * loops.weight_bytes;
    const Index most =
        row_bytes == 0 ? 4096 : std::min<Index>(decoded_bytes_at_once() / row_bytes, 512);
    const OutputBlocks blocks = output_blocks(most, loops.tile_outputs);
    const Index decoded_bytes = round_up(blocks.widest() * row_bytes, 64);
    const Index open_tiles = chunks == 1 && loops.tile_tokens > 1 ? 1 : tiles;
    const Index sums_bytes = round_up(4 * blocks.widest() * open_tiles * loops.tile_tokens, 64);
    const Tensor scratch = workers_.allocate({blocks.team, decoded_bytes + sums_bytes}, DType::u8);
    for_each_share(blocks, [&](const Part& part, Range outputs, int thread) {
      std::byte* own = scratch.address() + thread * scratch.stride(0);
      loops.multiply({{prepared.address(), stride, chunk},
                      tokens,
                      part.weight,
                      outputs,
                      outputs.start + blocks.team * blocks.widest(),
                      part.target,
                      reinterpret_cast<float*>(own + decoded_bytes),
                      own});
    });
  }

  void by_runs(const RunKernel& kernel, Range tokens) const {
    const Index stride = tokens.size() * kernel.input_bytes;
    const Tensor prepared =
        workers_.allocate({ceil_div(x_.columns, chunk_runs * run_columns), stride}, DType::u8);
    workers_.split(tokens.size(), x_.columns, [&](Range own) {
      if (prepared.empty()) return;
      kernel.prepare(x_, own.shifted(tokens.start), first(),
                     {prepared.address() + own.start * kernel.input_bytes, stride, chunk_runs});
    });
    // Few tokens need long streams of weights, and many need blocks enough to keep all threads
    // busy.
    const OutputBlocks blocks = output_blocks(4096 / tokens.size(), kernel.strip);
    const Tensor sums = workers_.allocate({blocks.team, tokens.size() * kernel.strip});
    for_each_share(blocks, [&](const Part& part, Range outputs, int thread) {
      kernel.multiply({{prepared.address(), stride, chunk_runs},
                       tokens,
                       part.weight,
                       outputs,
                       std::min(outputs.start + blocks.team * blocks.widest(), part.weight.rows),
                       part.target,
                       Rows<float>(sums)[thread],
                       nullptr});
    });
  }

  /// `rows` of `matrix` as floats: in place if they are already, else decoded.
  Tensor as_floats(const Operand& matrix, Range rows) const {
    const Range across{0, matrix.columns};
    const Range lines = matrix.transposed ? across : rows;
    const Range along = matrix.transposed ? rows : across;
    const Shape shape{lines.size(), along.size()};
    const auto turned = [&](const Tensor& floats) {
      return matrix.transposed ? floats.transpose(0, 1) : floats;
    };
    const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
    if (matrix.format == Encoding::f32 && address % alignof(float) == 0 &&
        matrix.row_bytes >= bytes_for(matrix.format, along.size())) {
      auto* first = const_cast<std::byte*>(matrix.row(lines.start)) + 4 * along.start;
      return turned({first, DType::f32, shape, {matrix.row_bytes / 4, 1}});
    }
    const Tensor storage = workers_.allocate(shape);
    auto* decoded = storage.data<float>();
    for (Index i = 0; i < lines.size(); ++i) {
      kernels_.decode(matrix, lines.start + i, along.start, along.size(),
                      decoded + i * along.size());
    }
    return turned(storage);
  }

  void by_library(LibraryProduct library, Range tokens) const {
    const Tensor x = as_floats(x_, tokens);
    constexpr Index panel_floats = Index{1} << 19;
    const Index most =
        first().format == Encoding::f32 ? 1920 : std::max<Index>(panel_floats / x_.columns, 48);
    for_each_share(output_blocks(most, 4), [&](const Part& part, Range outputs, int /*thread*/) {
      const Tensor storage = workers_.allocate({tokens.size(), outputs.size()});
      library(storage, x, as_floats(part.weight, outputs));
      const auto* sums = storage.data<float>();
      for (Index i = 0; i < tokens.size(); ++i) {
        kernels_.encode(part.target, tokens.start + i, outputs.start, outputs.size(),
                        sums + i * outputs.size());
      }
    });
  }

  const Workers& workers_;
  const Kernels& kernels_;
  Operand x_;
  std::vector<Part> parts_;
};

}  // namespace detail
}  // namespace tpkit::cpu
