#pragma once

#include <algorithm>

#include "tpkit/cpu/simd/kernels.hpp"
#include "tpkit/cpu/workers.hpp"

namespace tpkit::cpu {

/// Another library's out [M, N] = x [M, K] weight [N, K]^T, in f32 and on the calling thread alone.
/// None is empty. `out` is contiguous, and the others have contiguous rows or columns.
using LibraryProduct = void (*)(const Tensor& out, const Tensor& x, const Tensor& weight);

namespace detail {

/// Cuts out = x weight^T + bias into cache-sized pieces and deals them to the threads. Weights are
/// decoded a piece at a time, so a whole decoded copy never exists.
class Product {
 public:
  Product(const Workers& workers, const Kernels& kernels, const Tensor& out, const Matrix& x,
          const Matrix& weight, const Tensor& bias)
      : workers_(workers),
        kernels_(kernels),
        x_(x),
        weight_(weight),
        target_{out.address(), format_of(out.dtype()), out.stride(0) * size_of(out.dtype()),
                bias ? bias.data<float>() : nullptr},
        team_(workers.threads_for(weight_.rows * weight_.columns * ceil_div(x_.rows, 16))) {
    require(x_.columns == weight_.columns, "cannot multiply ", x_.columns,
            " inputs by a weight of shape ", Shape{weight_.rows, weight_.columns});
    require_shape(out, {x_.rows, weight_.rows}, "a product's output");
    require(out.stride(1) == 1 || out.size(1) <= 1, "a product's output needs contiguous rows");
    if (bias) {
      require_shape(bias, {weight_.rows}, "a product's bias");
      require(bias.is_contiguous(), "a product's bias must be contiguous");
    }
  }

  /// Whether a library would take both operands as they are, and has enough work to pay for a call.
  bool suits_library() const {
    return x_.format == Format::f32 && weight_.format == Format::f32 &&
           std::min({x_.rows, x_.columns, weight_.rows}) >= 256;
  }

  /// With no `library`, all goes to the built-in kernels.
  void run(LibraryProduct library) const {
    if (x_.rows == 0 || weight_.rows == 0) return;
    const bool in_rows = !x_.transposed && !weight_.transposed;
    if ((x_.rows <= few_rows && in_rows) || x_.columns == 0) return by_dot_products();
    const Index block = round_up(ceil_div(x_.rows, ceil_div(x_.rows, token_block)), kernels_.panel);
    for (Index start = 0; start < x_.rows; start += block) {
      const Range tokens{start, std::min(start + block, x_.rows)};
      library ? by_library(library, tokens) : by_tiles(tokens);
    }
  }

 private:
  /// Up to here, decoding the weights again for each row costs less than idle vector lanes.
  static constexpr Index few_rows = 4;
  static constexpr Index token_block = 512;
  static constexpr Index output_block = 1920;

  /// Calls `task(outputs)` on blocks of at most `most` outputs, the same number for each thread.
  void for_output_blocks(Index most, const std::function<void(Range)>& task) const {
    const Index count = round_up(ceil_div(weight_.rows, most), team_);
    const Index block = round_up(ceil_div(weight_.rows, count), kernels_.tile_rows);
    Workers::run(ceil_div(weight_.rows, block), team_, [&](Index index) {
      task({index * block, std::min((index + 1) * block, weight_.rows)});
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
    if (matrix.format == Format::f32 && address % alignof(float) == 0 &&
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

  void by_dot_products() const {
    const Tensor floats = as_floats(x_, {0, x_.rows});
    const Rows<const float> x(floats);
    for_output_blocks(weight_.rows, [&](Range outputs) {
      constexpr Index step = 16;  // So few weights stay cached from one row of x to the next.
      float sums[step];
      for (Index first = outputs.start; first < outputs.stop; first += step) {
        const Range some{first, std::min(first + step, outputs.stop)};
        for (Index row = 0; row < x_.rows; ++row) {
          kernels_.dot_rows(x[row], weight_, some, sums);
          kernels_.encode(target_, row, first, some.size(), sums);
        }
      }
    });
  }

  void by_tiles(Range tokens) const {
    const Index panels = ceil_div(tokens.size(), kernels_.panel);
    const Tensor storage = workers_.allocate({panels, kernels_.panel, round_up(x_.columns, 16)});
    auto* packed = storage.data<float>();
    Workers::run(panels, team_,
                 [&](Index index) { kernels_.pack_panel(x_, tokens, index, packed); });
    for_output_blocks(output_block, [&](Range outputs) {
      const Tensor scratch =
          workers_.allocate({panels + 1, kernels_.panel, round_up(outputs.size(), 48)});
      kernels_.multiply(packed, tokens, weight_, outputs, target_, scratch.data<float>());
    });
  }

  void by_library(LibraryProduct library, Range tokens) const {
    const Tensor x = as_floats(x_, tokens);
    constexpr Index panel_floats = Index{1} << 19;
    const Index most = weight_.format == Format::f32
                           ? output_block
                           : std::max<Index>(panel_floats / x_.columns, 48);
    for_output_blocks(most, [&](Range outputs) {
      const Tensor storage = workers_.allocate({tokens.size(), outputs.size()});
      library(storage, x, as_floats(weight_, outputs));
      const auto* sums = storage.data<float>();
      for (Index i = 0; i < tokens.size(); ++i) {
        kernels_.encode(target_, tokens.start + i, outputs.start, outputs.size(),
                        sums + i * outputs.size());
      }
    });
  }

  const Workers& workers_;
  const Kernels& kernels_;
  Operand x_;
  Operand weight_;
  Target target_;
  int team_;
};

}  // namespace detail
}  // namespace tpkit::cpu
