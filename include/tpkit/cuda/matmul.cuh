#pragma once

#include <algorithm>
#include <variant>

#include "tpkit/cuda/blas.hpp"
#include "tpkit/cuda/packed.cuh"
#include "tpkit/cuda/transfer.cuh"

namespace tpkit::cuda::detail {

/// Writes cuBLASLt's alpha and beta: the product of two global scales, and zero.
struct CombineScales {
  float* factors;
  Scale x;
  Scale weight;

  __device__ void operator()(Index /*row*/, Lanes lanes) const {
    lanes.for_each(2, [&](Index i) { factors[i] = i == 0 ? x.apply(weight.apply(1)) : 0.0F; });
  }
};

template <class T>
struct AddBias {
  Rows<T> out;
  Rows<float> sums;
  const float* bias;
  Index columns;

  __device__ void operator()(Index row, Lanes lanes) const {
    lanes.for_each(columns, [&](Index i) {
      out[row][i] = T((sums.data ? sums[row][i] : 0.0F) + (bias ? bias[i] : 0.0F));
    });
  }
};

/// What a GPU's tensor cores are to multiply without decoding it first.
struct NarrowFormats {
  bool fp8;
  bool fp4;
};

/// One call of `matmul`. Global scales are applied to the sums, not to the operands: a code times
/// its block scale is exact in every compute type, so decoding adds no error of its own.
class Product {
 public:
  Product(const Queue& queue, Blas& blas, const Tensor& out, const Matrix& x, const Matrix& weight,
          const Tensor& bias)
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
    // cuBLASLt has every pairing of FP8 types but E5M2 with itself.
    const bool fp8 = formats.fp8 && both<Fp8View>() && !(is_e5m2(x_) && is_e5m2(weight_));
    const bool fp4 = formats.fp4 && both<Nvfp4View>();
    // cuBLASLt takes no f32 bias with a 16-bit output, and writes narrow products in 16-byte runs.
    const Index columns = fp8 || fp4 ? round_up(out_.size(1), 8) : out_.size(1);
    const bool fits = fp8 || fp4 ? columns == out_.size(1) && rows_aligned(out_, 16)
                                 : out_.dtype() == DType::f32 || out_.dtype() == operand_type();
    const bool in_place = fits && (!bias_ || out_.dtype() == DType::f32);
    const Tensor sums = in_place ? out_ : queue_.empty({out_.size(0), columns}, DType::f32);
    const Tensor factors = combined_scales();
    const auto* alpha = reinterpret_cast<const float*>(factors.address());
    if (fp8) {
      multiply_fp8(sums, alpha);
    } else if (fp4) {
      multiply_fp4(sums, alpha);
    } else {
      multiply_decoded(sums, alpha, tile_bytes);
    }
    if (bias_ || !in_place) finish(sums);
  }

 private:
  template <class Format>
  bool both() const {
    return std::holds_alternative<Format>(x_) && std::holds_alternative<Format>(weight_);
  }

  static bool is_e5m2(const Matrix& matrix) { return elements_of(matrix).dtype() == DType::e5m2; }

  cudaStream_t stream() const { return queue_.stream().get(); }

  Tensor combined_scales() const {
    if (both<Tensor>()) return {};
    Tensor factors = queue_.empty({2}, DType::f32);
    const CombineScales kernel{factors.data<float>(), Scale(global_scale_of(x_)),
                               Scale(global_scale_of(weight_))};
    for_rows(1, 2, kernel, stream());
    return factors;
  }

  void finish(const Tensor& sums) const {
    dispatch(out_.dtype(), [&]<class T>(T) {
      const AddBias<T> kernel{Rows<T>(out_), Rows<float>(sums),
                              bias_ ? bias_.data<float>() : nullptr, out_.size(1)};
      for_rows(out_.size(0), out_.size(1), kernel, stream());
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
    return out_.dtype() == DType::f32 ? DType::bf16 : out_.dtype();
  }

  static bool is_dense(const Matrix& matrix, DType type) {
    return std::holds_alternative<Tensor>(matrix) && std::get<Tensor>(matrix).dtype() == type;
  }

  Tensor decoded(const Matrix& matrix, Range rows, DType type) const {
    const Index columns = shape_of(matrix)[1];
    Tensor out = queue_.empty({rows.size(), round_up(columns, 8)}, type).slice(1, {0, columns});
    decode(out, matrix, rows.start, {}, stream());
    return out;
  }

  /// The `rows` of `matrix` as a tensor of `type`, without its global scale. What is stored by
  /// column stays so: it is read along its memory, and cuBLASLt takes it either way.
  Tensor dense(const Matrix& matrix, Range rows, DType type) const {
    const Tensor elements = elements_of(matrix);
    if (is_dense(matrix, type)) return elements.slice(0, rows);
    if (!elements || !is_transposed(elements)) return decoded(matrix, rows, type);
    return decoded(elements.slice(0, rows).transpose(0, 1), {0, depth_}, type).transpose(0, 1);
  }

  /// A weight is decoded a tile of rows at a time, so that no whole copy of it exists.
  void multiply_decoded(const Tensor& sums, const float* alpha, Index tile_bytes) const {
    const DType type = operand_type();
    const Tensor x = dense(x_, {0, sums.size(0)}, type);
    const Index outputs = sums.size(1);
    const Index tiles =
        is_dense(weight_, type) ? 1 : ceil_div(outputs * depth_ * size_of(type), tile_bytes);
    const Index step = round_up(ceil_div(outputs, tiles), 128);
    for (Index first = 0; first < outputs; first += step) {
      const Range rows{first, std::min(first + step, outputs)};
      const Tensor weight = dense(weight_, rows, type);
      blas_.multiply(BlasMatrix(sums.slice(1, rows)), BlasMatrix(x), BlasMatrix(weight), alpha);
    }
  }

  /// `codes` as FP8 products need them, with `rows` contiguous rows of a multiple of 16 aligned
  /// bytes: itself, or a zero-padded copy.
  Tensor padded(const Tensor& codes, Index rows) const {
    const Shape shape{rows, round_up(depth_, 16)};
    if (is_transposed(codes)) {
      const Tensor copy = queue_.empty({rows, round_up(depth_, TransposeCodes::run)}, DType::u8);
      const TransposeCodes kernel{Rows<std::uint8_t>(copy), rows,
                                  StridedCodes<std::uint8_t>(codes.reinterpret(DType::u8)),
                                  codes.size(0), depth_};
      launch(kernel, ceil_div(kernel.tasks(), TransposeCodes::threads), 0, stream());
      return copy.slice(1, {0, shape[1]}).reinterpret(codes.dtype());
    }
    if (codes.shape() == shape && rows_aligned(codes, 16)) return codes;
    Tensor copy = queue_.empty(shape, codes.dtype());
    const Tensor top = copy.slice(0, {0, codes.size(0)});
    const Transfer parts[] = {{top.slice(1, {0, depth_}), {codes}},
                              {top.slice(1, {depth_, shape[1]}), {}},
                              {copy.slice(0, {codes.size(0), rows}), {}}};
    transfer(parts, Reduction::sum, stream());
    return copy;
  }

  void multiply_fp8(const Tensor& sums, const float* alpha) const {
    const Tensor x = padded(std::get<Fp8View>(x_).codes, sums.size(0));
    const Tensor weight = padded(std::get<Fp8View>(weight_).codes, sums.size(1));
    blas_.multiply(BlasMatrix(sums), BlasMatrix(x), BlasMatrix(weight), alpha);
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

  /// Either nibble order gives the same sums, if both operands have it: x takes the weight's.
  void multiply_fp4(const Tensor& sums, const float* alpha) const {
    const NibbleOrder order = std::get<Nvfp4View>(weight_).nibble_order;
    const Nvfp4View x = padded(std::get<Nvfp4View>(x_), sums.size(0), order);
    const Nvfp4View weight = padded(std::get<Nvfp4View>(weight_), sums.size(1), order);
    blas_.multiply(BlasMatrix(sums), BlasMatrix(x.codes, x.scales),
                   BlasMatrix(weight.codes, weight.scales), alpha);
  }

  const Queue& queue_;
  Blas& blas_;
  const Tensor& out_;
  const Matrix& x_;
  const Matrix& weight_;
  const Tensor& bias_;
  Index depth_;
};

}  // namespace tpkit::cuda::detail
