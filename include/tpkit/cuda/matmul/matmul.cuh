#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "tpkit/cuda/matmul/blas.hpp"
#include "tpkit/cuda/matmul/few_rows.cuh"
#include "tpkit/cuda/matmul/product_kernels.cuh"
#include "tpkit/cuda/matmul/tiled_product.cuh"
#include "tpkit/cuda/rows/transfer.cuh"
#include "tpkit/quant/matmul.hpp"

namespace tpkit::cuda::detail {

/// What a GPU's tensor cores are to multiply without decoding it first.
struct NarrowFormats {
  bool int8;
  bool fp8;
  bool fp4;
};

inline void require_valid(const Matrix& x, const MatmulOutput& output) {
  const auto& [out, weight, bias] = output;
  require_on_gpu(x, "the input of a product");
  require_on_gpu(weight, "the weight of a product");
  require_on_gpu(out, "the output of a product");
  require(weight.columns == x.columns, "cannot multiply ", x.shape(), " by the transpose of ",
          weight.shape());
  require_shape(out, {x.shape()[0], weight.shape()[0]}, "the output of a product");
  require(out.empty() || !is_transposed(out),
          "the output of a product needs contiguous rows, got strides ", out.strides());
  require(is_compute_type(out.dtype()), "a product gives f32, bf16 or f16, not ", out.dtype());
  if (!bias) return;
  require_on_gpu(bias, "the bias");
  require_shape(bias, {out.size(1)}, "the bias");
  require(bias.is_contiguous(), "the bias must be contiguous");
}

/// `first` and `second` as one matrix, if they are neighbours along `dim` in one allocation.
inline Tensor joined(const Tensor& first, const Tensor& second, int dim) {
  const Index offset = first.size(dim) * first.stride(dim) * size_of(first.dtype());
  const bool follows = first.owner() && first.owner() == second.owner() &&
                       first.dtype() == second.dtype() && first.strides() == second.strides() &&
                       first.address() + offset == second.address();
  if (!follows) return {};
  return {
      first.address(), first.dtype(),  first.shape().with(dim, first.size(dim) + second.size(dim)),
      first.strides(), first.memory(), first.owner()};
}

/// The `outputs`, in which dense weights that follow one another are one, if their results are too.
inline std::vector<MatmulOutput> merged(std::span<const MatmulOutput> outputs) {
  std::vector<MatmulOutput> fewer;
  const auto is_plain = [](const MatmulOutput& one) { return one.weight.is_dense() && !one.bias; };
  for (const MatmulOutput& output : outputs) {
    if (!fewer.empty() && is_plain(fewer.back()) && is_plain(output)) {
      const Tensor out = joined(fewer.back().out, output.out, 1);
      const Tensor weight = joined(fewer.back().weight.codes, output.weight.codes, 0);
      if (out && weight) {
        fewer.back() = {out, weight};
        continue;
      }
    }
    fewer.push_back(output);
  }
  return fewer;
}

/// One valid product of `matmul`. Global scales are applied to the sums, not to the operands: a
/// code times its block scale is exact in every compute type, so decoding adds no error of its own.
/// A grid of scales is the exception: if such a matrix is decoded, its elements are rounded.
///
/// Without `blas`, every product is decoded and goes to `multiply_by_tiles`, whose order is fixed.
class Product {
 public:
  Product(const Queue& queue, Blas* blas, const MatmulProblem& problem, const MatmulOutput& output)
      : queue_(queue),
        blas_(blas),
        out_(output.out),
        x_(problem.x),
        weight_(output.weight),
        bias_(output.bias),
        activations_(problem.activations),
        depth_(problem.x.columns) {}

  void run(NarrowFormats narrow, Index tile_bytes) const {
    if (out_.empty()) return;
    if (depth_ == 0) return finish({});
    const Tensor factors = combined_scales();
    const auto* alpha = reinterpret_cast<const float*>(factors.address());
    if (blas_ && has_tensor_cores(narrow) && multiply_narrow(alpha)) return;
    multiply_decoded(alpha, tile_bytes);
  }

 private:
  bool has_tensor_cores(NarrowFormats narrow) const {
    if (x_.is_dense() || weight_.is_dense() || x_.format.scales != weight_.format.scales)
      return false;
    if (weight_.format == formats::nvfp4) return narrow.fp4;
    const DType x = x_.codes.dtype();
    const DType weight = weight_.codes.dtype();
    if (!ScaleGrid(x_).has_one_scale_a_row() || !ScaleGrid(weight_).has_one_scale_a_row())
      return false;
    constexpr Index most_int8_terms = (Index{1} << 17) - 1;  // Whose sum fits 32 bits.
    if (x == DType::i8 || weight == DType::i8)
      return narrow.int8 && x == weight && depth_ <= most_int8_terms;
    // cuBLASLt has every pairing of FP8 types but E5M2 with itself.
    return narrow.fp8 && (x == DType::e4m3 || weight == DType::e4m3);
  }

  cudaStream_t stream() const { return queue_.stream().get(); }

  Tensor combined_scales() const {
    if (!x_.global_scale && !weight_.global_scale) return {};
    Tensor factors = queue_.empty({2}, DType::f32);
    const CombineScales kernel{factors.data<float>(), Scale(x_.global_scale),
                               Scale(weight_.global_scale)};
    for_rows(1, 2, kernel, stream());
    return factors;
  }

  /// `out_` if cuBLASLt `can_write` it, or else room for f32 sums. It takes no f32 bias with a
  /// 16-bit output.
  Tensor sums_for(bool can_write, Index columns) const {
    if (can_write && (!bias_ || out_.dtype() == DType::f32)) return out_;
    return queue_.empty({out_.size(0), columns}, DType::f32);
  }

  /// Turns f32 or i32 `sums` into the output, with the scales of both operands' rows if `scaled`.
  void finish(const Tensor& sums, bool scaled = false) const {
    if (sums && sums.address() == out_.address() && !bias_ && !scaled) return;
    const Index outputs = out_.size(1);
    const Tensor scales = scaled ? queue_.empty({outputs}, DType::f32) : Tensor{};
    if (scaled)
      for_rows(1, outputs, ListRowScales{scales.data<float>(), ScaleGrid(weight_), outputs},
               stream());
    dispatch(out_.dtype(), [&]<class T>(T) {
      const FinishSums<T> kernel{Rows<T>(out_),
                                 Rows<const float>(sums ? sums.reinterpret(DType::f32) : sums),
                                 sums && sums.dtype() == DType::i32,
                                 scaled ? ScaleGrid(x_) : ScaleGrid(),
                                 scaled ? scales.data<float>() : nullptr,
                                 bias_ ? bias_.data<float>() : nullptr,
                                 outputs};
      for_rows(out_.size(0), outputs, kernel, stream());
    });
  }

  /// cuBLASLt multiplies operands of one type: that of the dense ones, or f32 if theirs differ.
  DType operand_type() const {
    for (const Matrix* operand : {&x_, &weight_}) {
      require(!operand->is_dense() || is_compute_type(operand->codes.dtype()),
              "a dense operand of a product must be f32, bf16 or f16, got ",
              operand->codes.dtype());
    }
    const DType x = x_.codes.dtype();
    const DType weight = weight_.codes.dtype();
    if (x_.is_dense()) return weight_.is_dense() && weight != x ? DType::f32 : x;
    if (weight_.is_dense()) return weight;
    if (x_.has_scale_grid()) return activations_;
    if (weight_.has_scale_grid()) return DType::f32;
    return out_.dtype() == DType::f32 ? DType::bf16 : out_.dtype();
  }

  static bool is_dense(const Matrix& matrix, DType type) {
    return matrix.is_dense() && matrix.codes.dtype() == type;
  }

  Tensor decoded(const Matrix& matrix, Range rows, DType type) const {
    const Index columns = matrix.columns;
    Tensor out = queue_.empty({rows.size(), round_up(columns, 8)}, type).slice(1, {0, columns});
    decode(out, matrix, rows.start, {}, stream());
    return out;
  }

  /// The `rows` of `matrix` as a tensor of `type`, without its global scale. What is stored by
  /// column stays so: it is read along its memory, and cuBLASLt takes it either way.
  Tensor dense(Matrix matrix, Range rows, DType type) const {
    if (is_dense(matrix, type)) return matrix.codes.slice(0, rows);
    if (matrix.scales.values || !is_transposed(matrix.codes)) return decoded(matrix, rows, type);
    matrix.codes = matrix.codes.slice(0, rows);
    return decoded(transposed(matrix), {0, depth_}, type).transpose(0, 1);
  }

  /// A weight is decoded a tile of rows at a time, so that no whole copy of it exists.
  void multiply_decoded(const float* alpha, Index tile_bytes) const {
    const DType type = operand_type();
    const Tensor sums = sums_for(out_.dtype() == DType::f32 || out_.dtype() == type, out_.size(1));
    Tensor x = dense(x_, {0, sums.size(0)}, type);
    if (!blas_) x = for_tiles(x);  // Once, not for each tile.
    const Index outputs = sums.size(1);
    const Index tiles =
        is_dense(weight_, type) ? 1 : ceil_div(outputs * depth_ * size_of(type), tile_bytes);
    const Index step = round_up(ceil_div(outputs, tiles), 128);
    for (Index first = 0; first < outputs; first += step) {
      const Range rows{first, std::min(first + step, outputs)};
      const Tensor weight = dense(weight_, rows, type);
      const Tensor part = sums.slice(1, rows);
      if (!blas_ || !blas_->multiply(BlasMatrix(part), BlasMatrix(x), BlasMatrix(weight), alpha))
        multiply_by_tiles(part, for_tiles(x), for_tiles(weight), alpha, stream());
    }
    finish(sums);
  }

  Tensor for_tiles(const Tensor& operand) const {
    return operand.dtype() == DType::f32 ? operand : padded(operand, operand.size(0));
  }

  /// `codes` as tensor cores need them, with `rows` contiguous rows of a multiple of 16 aligned
  /// bytes: itself, or a zero-padded copy.
  Tensor padded(const Tensor& codes, Index rows) const {
    const Index size = size_of(codes.dtype());
    const Shape shape{rows, round_up(codes.size(1), 16 / size)};
    if (is_transposed(codes) && size == 1) {
      const Tensor copy = queue_.empty({rows, round_up(depth_, TransposeCodes::run)}, DType::u8);
      const TransposeCodes kernel{Rows<std::uint8_t>(copy), rows,
                                  StridedCodes<std::uint8_t>(codes.reinterpret(DType::u8)),
                                  codes.size(0), depth_};
      launch(kernel, ceil_div(kernel.tasks(), TransposeCodes::threads), 0, stream());
      return copy.slice(1, {0, shape[1]}).reinterpret(codes.dtype());
    }
    if (codes.shape() == shape && !is_transposed(codes) && rows_aligned(codes, 16)) return codes;
    Tensor copy = queue_.empty(shape, codes.dtype());
    const Tensor top = copy.slice(0, {0, codes.size(0)});
    const Transfer parts[] = {{top.slice(1, {0, depth_}), {codes}},
                              {top.slice(1, {depth_, shape[1]}), {}},
                              {copy.slice(0, {codes.size(0), rows}), {}}};
    transfer(parts, Reduction::sum, stream());
    return copy;
  }

  /// `view` with `rows` rows of a multiple of 32 codes in `order`, and tiled scales.
  Nvfp4View padded(const Nvfp4View& view, Index rows, NibbleOrder order) const {
    Nvfp4View copy = view;
    if (view.scale_layout != ScaleLayout::tiled || !rows_aligned(view.scales.flatten(0, 1), 16)) {
      copy.scales =
          queue_.empty(nvfp4_scale_shape(rows, view.blocks(), ScaleLayout::tiled), DType::e4m3);
      arrange_scales(copy.scales, ScaleLayout::tiled, view, stream());
    }
    if (rows != view.rows() || depth_ % 32 != 0 || order != view.nibble_order ||
        !rows_aligned(view.codes, 16)) {
      const Index bytes = round_up(depth_, 32) / 2;
      copy.codes = queue_.empty({rows, bytes}, DType::u8);
      const RepackCodes kernel{Rows<std::uint8_t>(copy.codes),
                               bytes,
                               order == NibbleOrder::high_first,
                               Nvfp4Codes(view),
                               view.rows(),
                               depth_};
      for_rows(rows, bytes, kernel, stream());
    }
    return copy;
  }

  /// Returns false, having written nothing, if cuBLASLt has no algorithm for it.
  bool multiply_narrow(const float* alpha) const {
    const Index columns = round_up(out_.size(1), 8);  // It writes runs of 16 bytes.
    const bool scaled = weight_.has_scale_grid();
    Tensor sums = sums_for(!scaled && columns == out_.size(1) && rows_aligned(out_, 16), columns);
    if (scaled && x_.codes.dtype() == DType::i8) sums = sums.reinterpret(DType::i32);
    bool done = false;
    if (weight_.format == formats::nvfp4) {
      // Either nibble order gives the same sums, if both operands have it: x takes the weight's.
      const Nvfp4View x = padded(x_.as_nvfp4(), sums.size(0), weight_.nibble_order);
      const Nvfp4View weight = padded(weight_.as_nvfp4(), columns, weight_.nibble_order);
      done = blas_->multiply(BlasMatrix(sums), BlasMatrix(x.codes, x.scales),
                             BlasMatrix(weight.codes, weight.scales), alpha);
    } else {
      const Tensor x = padded(x_.codes, sums.size(0));
      const Tensor weight = padded(weight_.codes, columns);
      done = blas_->multiply(BlasMatrix(sums), BlasMatrix(x), BlasMatrix(weight), alpha);
    }
    if (done) finish(sums, scaled);
    return done;
  }

  const Queue& queue_;
  Blas* blas_;
  const Tensor& out_;
  const Matrix& x_;
  const Matrix& weight_;
  const Tensor& bias_;
  DType activations_;
  Index depth_;
};

}  // namespace tpkit::cuda::detail
