#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/tokens.hpp"
#include "tpkit/ops/linear.hpp"

// Like every layer, these are built from whole weights on the host, in any format, and upload only
// the rank's own part. `dtype` is the activations' type. Building does not communicate; all ranks
// of the mesh must call `forward`, which returns new tensors.

namespace tpkit {

/// A linear that every rank holds whole and applies to its own rows.
template <Communicator Comm>
class ReplicatedLinear {
 public:
  ReplicatedLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : mesh_(mesh), layer_(upload(mesh.device(), whole, dtype)), dtype_(dtype) {}

  Index in_features() const { return layer_.in_features(); }
  Index out_features() const { return layer_.out_features(); }

  /// [..., in_features] -> [..., out_features], after converting `x` to the layer's type.
  Tensor forward(const Tensor& x) const {
    return linear(mesh_.replica(), cast(mesh_.device(), x, dtype_), layer_);
  }

 private:
  Mesh<Comm> mesh_;
  Linear layer_;
  DType dtype_;
};

/// Linears that read one input, such as q, k and v, with each one's outputs cut over tp.
template <Communicator Comm>
class ColumnParallelLinear {
 public:
  struct Part {
    LinearPart whole;
    Range outputs;  ///< This rank's.
  };

  ColumnParallelLinear(const Mesh<Comm>& mesh, const std::vector<Part>& parts,
                       DType dtype = DType::f32)
      : mesh_(mesh) {
    for (const Part& part : parts) {
      parts_.push_back(upload(mesh.device(), part.whole.select(part.outputs), dtype));
    }
  }

  /// One linear, cut by the plan's `features`.
  ColumnParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : ColumnParallelLinear(
            mesh,
            {{whole, detail::at(mesh.plan().features(whole.out_features()), mesh.tp().rank())}},
            dtype) {}

  /// This rank's share of each part, on the device.
  const std::vector<Linear>& parts() const { return parts_; }

  /// [batch, own tokens, in_features] -> per part, [batch, gathered tokens, own outputs].
  std::vector<Tensor> forward(const Tensor& x, const TokenShare& tokens) const {
    return forward_gathered(detail::gather_over_tp(mesh_, x, tokens));
  }

  /// The same for rows that every tp member already has.
  std::vector<Tensor> forward_gathered(const Tensor& x) const {
    std::vector<Tensor> outputs;
    outputs.reserve(parts_.size());
    for (const Linear& part : parts_) outputs.push_back(linear(mesh_.replica(), x, part));
    return outputs;
  }

 private:
  Mesh<Comm> mesh_;
  std::vector<Linear> parts_;
};

/// A linear with its inputs cut over tp. Partial sums travel in f32; the bias is added once, after
/// their sum, and the result is rounded once.
template <Communicator Comm>
class RowParallelLinear {
 public:
  /// `inputs` are this rank's.
  RowParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, Range inputs,
                    DType dtype = DType::f32)
      : mesh_(mesh), inputs_(inputs) {
    const InputSlice<Matrix> slice = slice_inputs(whole, inputs);
    layer_ = upload(mesh.device(), slice.linear, dtype);
    bias_ = upload(mesh.device(), slice.bias, DType::f32);
  }

  /// Cut by the plan's `features`, where the weight's format allows.
  RowParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : RowParallelLinear(
            mesh, whole,
            detail::at(mesh.plan().features(whole.in_features(), whole.input_alignment()),
                       mesh.tp().rank()),
            dtype) {}

  Range inputs() const { return inputs_; }

  /// [batch, gathered tokens, own inputs] -> [batch, own tokens, out_features]
  Tensor forward(const Tensor& x, const TokenShare& tokens) const {
    const Tensor partial = linear(mesh_.replica(), x, layer_, DType::f32);
    return detail::affine(mesh_.device(), detail::sum_over_tp(mesh_, partial, tokens), {}, bias_,
                          x.dtype());
  }

 private:
  Mesh<Comm> mesh_;
  Range inputs_;
  Linear layer_;
  Tensor bias_;
};

}  // namespace tpkit
