#pragma once

#include <functional>

#include "tpkit/ops/linear.hpp"
#include "tpkit/ops/parameter.hpp"

namespace tpkit::detail {

/// What one rank holds of a linear. A dense weight is a parameter; a quantised one stays as it is.
template <Communicator Comm>
class LinearShare {
 public:
  /// The outputs `range` of `part`, with their bias.
  static LinearShare outputs(const Mesh<Comm>& mesh, const LinearPart& part, Range range,
                             DType dtype) {
    return {mesh, part.whole(), part.select(range), 0, part.places(range), dtype};
  }

  /// The inputs `range` of `whole`, with no bias.
  static LinearShare inputs(const Mesh<Comm>& mesh, const Linear& whole, Range range, DType dtype) {
    return {mesh, whole, slice_inputs(whole, range).linear, 1, {range}, dtype};
  }

  /// With a weight that another layer holds too.
  LinearShare(const Mesh<Comm>& mesh, Parameter weight) : mesh_(mesh), weight_(std::move(weight)) {
    weight_.state().of_linear = true;
  }

  Parameters parameters() const { return parameters_of(weight_, bias_); }

  /// On the device, and on the tape of `x`. All ranks along fsdp must call it.
  Linear value(const Tensor& x = {}) const {
    Linear layer = fixed_;
    if (weight_) layer.weight = weight_.value(x);
    layer.bias = bias_.value(x);
    return layer;
  }

  /// Whether it may be applied to a few rows at a time: not if it scales its input by the largest.
  bool treats_rows_alone() const {
    return weight_ || fixed_.full_precision_matrix_mult || fixed_.input_scale ||
           rounds_to_int8(fixed_);
  }

  bool trains_in_fp8() const { return weight_ && weight_.state().fp8; }

  /// The outputs of `rows` in `dtype`, where `layer` is the `value`. All ranks must call it.
  Tensor apply(const Linear& layer, const Tensor& rows, DType dtype) const {
    return apply_linear(mesh_.device(), rows, layer, dtype, agree_over(mesh_.replica()),
                        weight_ ? weight_.state().fp8 : nullptr);
  }

  /// A function from rows of `x` to their outputs in `dtype`. All ranks must call both.
  std::function<Tensor(const Tensor&)> ready_for(const Tensor& x, DType dtype) const {
    return
        [this, layer = value(x), dtype](const Tensor& rows) { return apply(layer, rows, dtype); };
  }

  Tensor forward(const Tensor& x, DType dtype) const { return apply(value(x), x, dtype); }

 private:
  LinearShare(const Mesh<Comm>& mesh, const Linear& whole, Linear share, int dim,
              const Ranges& held, DType dtype)
      : mesh_(mesh) {
    if (const Tensor bias = std::exchange(share.bias, {})) {
      bias_ = {
          mesh, bias, {member_name(whole.name, "bias"), whole.bias.shape(), 0, held}, DType::f32};
    }
    if (auto* dense = std::get_if<Tensor>(&share.weight)) {
      weight_ = {mesh,
                 *dense,
                 {member_name(whole.name, "weight"), shape_of(whole.weight), dim, held},
                 dtype,
                 mesh.device().weight_dtype(dense->dtype(), dtype)};
      weight_.state().of_linear = true;
      *dense = dense->slice(0, {});  // Leaves no weight to upload below.
    }
    fixed_ = upload(mesh.device(), share, dtype);
  }

  Mesh<Comm> mesh_;
  Parameter weight_;
  Parameter bias_;
  Linear fixed_;
};

}  // namespace tpkit::detail
