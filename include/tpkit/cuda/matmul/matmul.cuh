#pragma once

#include <algorithm>
#include <variant>

#include "tpkit/cuda/matmul/blas.hpp"
#include "tpkit/cuda/matmul/few_rows.cuh"
#include "tpkit/cuda/matmul/product_kernels.cuh"
#include "tpkit/cuda/matmul/tiled_product.cuh"
#include "tpkit/cuda/rows/transfer.cuh"

namespace tpkit::cuda::detail {

/// What a GPU's tensor cores are to multiply without decoding it first.
struct NarrowFormats {
  bool int8;
  bool fp8;
  bool fp4;
};

/// One call of `matmul`. Global scales are applied to the sums, not to the operands: a code times
/// its block scale is exact in every compute type, so decoding adds no error of its own. The scales
/// of a `ScaledView` are the exception: if it is decoded, its elements are rounded.
///
/// Without `blas`, every product is decoded and goes to `multiply_by_tiles`, whose order is fixed.
class Product {
 public:
  Product(const Queue& queue, Blas* blas, const Tensor& out, const AnyMatrix& x,
          const AnyMatrix& weight, const Tensor& bias)
      : queue_(queue), blas_(blas), out_(out), x_(x), weight_(weight), bias_(bias) {
    require_on_gpu(x, "the input of a product");
    require_on_gpu(weight, "the weight of a product");
    require_on_gpu(out, "the output of a product");
    depth_ = shape_of(x)[1];
    require(shape_of(weight)[1] == depth_, "cannot multiply ", shape_of(x), " by the transpose of ",
            shape_of(weight));
    require_shape(out, {shape_of(x)[0], shape_of(weight)[0]}, "the output of a product");
    require(out.empty() || !is_transposed(out),
            "the output of a product needs contiguous rows, got strides ", out.strides());
    require(is_compute_type(out.dtype()), "a product gives f32, bf16 or f16, not ", out.dtype());
    if (bias) {
      require_on_gpu(bias, "the bias");
      require_shape(bias, {out.size(1)}, "the bias");
      require(bias.is_contiguous(), "the bias must be contiguous");
    }
  }

  void run(NarrowFormats formats, Index tile_bytes) const {
    if (out_.empty()) return;
    if (depth_ == 0) return finish({});
    const auto* rows = std::get_if<Tensor>(&x_);
    if (blas_ && rows && multiply_few_rows(out_, *rows, weight_, bias_, stream())) return;
    const Tensor factors = combined_scales();
    const auto* alpha = reinterpret_cast<const float*>(factors.address());
    if (blas_ && has_tensor_cores(formats) && multiply_narrow(alpha)) return;
    multiply_decoded(alpha, tile_bytes);
  }

 private:
  template <class Format>
  bool both() const {
    return std::holds_alternative<Format>(x_) && std::holds_alternative<Format>(weight_);
  }

  bool has_tensor_cores(NarrowFormats formats) const {
    if (both<Nvfp4View>()) return formats.fp4;
    if (!both<Fp8View>() && !both<ScaledView>()) return false;
    const DType x = elements_of(x_).dtype();
    const DType weight = elements_of(weight_).dtype();
    if (!grid_of(x_).has_one_scale_a_row() || !grid_of(weight_).has_one_scale_a_row()) return false;
    constexpr Index most_int8_terms = (Index{1} << 17) - 1;  // Whose sum fits 32 bits.
    if (x == DType::i8 || weight == DType::i8)
      return formats.int8 && x == weight && depth_ <= most_int8_terms;
    // cuBLASLt has every pairing of FP8 types but E5M2 with itself.
    return formats.fp8 && (x == DType::e4m3 || weight == DType::e4m3);
  }

  cudaStream_t stream() const { return queue_.stream().get(); }

  Tensor combined_scales() const {
    if (!global_scale_of(x_) && !global_scale_of(weight_)) return {};
    Tensor factors = queue_.empty({2}, DType::f32);
    const CombineScales kernel{factors.data<float>(), Scale(global_scale_of(x_)),
                               Scale(global_scale_of(weight_))};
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
      for_rows(1, outputs, ListRowScales{scales.data<float>(), grid_of(weight_), outputs},
               stream());
    dispatch(out_.dtype(), [&]<class T>(T) {
      const FinishSums<T> kernel{Rows<T>(out_),
                                 Rows<const float>(sums ? sums.reinterpret(DType::f32) : sums),
                                 sums && sums.dtype() == DType::i32,
                                 scaled ? grid_of(x_) : ScaleGrid(),
                                 scaled ? scales.data<float>() : nullptr,
                                 bias_ ? bias_.data<float>() : nullptr,
                                 outputs};
      for_rows(out_.size(0), outputs, kernel, stream());
    });
  }

  /// cuBLASLt multiplies operands of one type: that of the dense ones, or f32 if theirs differ.
  DType operand_type() const {
    const auto* x = std::get_if<Tensor>(&x_);
    const auto* weight = std::get_if<Tensor>(&weight_);
    for (const Tensor* dense : {x, weight}) {
      if (dense == nullptr || is_compute_type(dense->dtype())) continue;
      fail("a dense operand of a product must be f32, bf16 or f16, got ", dense->dtype());
    }
    if (x && weight) return x->dtype() == weight->dtype() ? x->dtype() : DType::f32;
    if (x || weight) return (x ? x : weight)->dtype();
    if (const auto* scaled = std::get_if<ScaledView>(&x_)) return scaled->source;
    if (std::holds_alternative<ScaledView>(weight_)) return DType::f32;
    return out_.dtype() == DType::f32 ? DType::bf16 : out_.dtype();
  }

  static bool is_dense(const AnyMatrix& matrix, DType type) {
    return std::holds_alternative<Tensor>(matrix) && std::get<Tensor>(matrix).dtype() == type;
  }

  Tensor decoded(const AnyMatrix& matrix, Range rows, DType type) const {
    const Index columns = shape_of(matrix)[1];
    Tensor out = queue_.empty({rows.size(), round_up(columns, 8)}, type).slice(1, {0, columns});
    decode(out, matrix, rows.start, {}, stream());
    return out;
  }

  /// The `rows` of `matrix` as a tensor of `type`, without its global scale. What is stored by
  /// column stays so: it is read along its memory, and cuBLASLt takes it either way.
  Tensor dense(const AnyMatrix& matrix, Range rows, DType type) const {
    const Tensor elements = elements_of(matrix);
    if (is_dense(matrix, type)) return elements.slice(0, rows);
    if (!elements || !is_transposed(elements)) return decoded(matrix, rows, type);
    return decoded(elements.slice(0, rows).transpose(0, 1), {0, depth_}, type).transpose(0, 1);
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
    const bool scaled = both<ScaledView>();
    Tensor sums = sums_for(!scaled && columns == out_.size(1) && rows_aligned(out_, 16), columns);
    if (scaled && elements_of(x_).dtype() == DType::i8) sums = sums.reinterpret(DType::i32);
    bool done = false;
    if (const auto* nvfp4 = std::get_if<Nvfp4View>(&weight_)) {
      // Either nibble order gives the same sums, if both operands have it: x takes the weight's.
      const Nvfp4View x = padded(std::get<Nvfp4View>(x_), sums.size(0), nvfp4->nibble_order);
      const Nvfp4View weight = padded(*nvfp4, columns, nvfp4->nibble_order);
      done = blas_->multiply(BlasMatrix(sums), BlasMatrix(x.codes, x.scales),
                             BlasMatrix(weight.codes, weight.scales), alpha);
    } else {
      const Tensor x = padded(elements_of(x_), sums.size(0));
      const Tensor weight = padded(elements_of(weight_), columns);
      done = blas_->multiply(BlasMatrix(sums), BlasMatrix(x), BlasMatrix(weight), alpha);
    }
    if (done) finish(sums, scaled);
    return done;
  }

  const Queue& queue_;
  Blas* blas_;
  const Tensor& out_;
  const AnyMatrix& x_;
  const AnyMatrix& weight_;
  const Tensor& bias_;
  Index depth_;
};

}  // namespace tpkit::cuda::detail
