#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "tpkit/layers/linear_share.hpp"
#include "tpkit/layers/overlap.hpp"
#include "tpkit/ops/input_norm.hpp"

// Like every layer, these are built from whole weights on the host, in any format, and upload only
// the rank's own part. `dtype` is the activations' type. Building does not communicate; all ranks
// of the mesh must call `forward`, which returns new tensors. If its input is on a tape, that
// tape's backward adds to the gradients of the layer's `parameters`.

namespace tpkit {

/// A linear that every rank holds whole and applies to its own tokens.
template <Communicator Comm>
class ReplicatedLinear {
 public:
  /// Uploads `whole`, which is on the host. `dtype` is the activations' type. Does not communicate.
  ReplicatedLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : device_(mesh.device()),
        shape_(whole.weight.shape()),
        layer_(detail::LinearShare<Comm>::replicated(mesh, whole, dtype)),
        dtype_(dtype) {}

  /// The width of an input row.
  Index in_features() const { return shape_[1]; }
  /// The width of an output row.
  Index out_features() const { return shape_[0]; }
  /// The weight unless it is quantised, the bias and any adapters.
  Parameters parameters() const { return layer_.parameters(); }

  /// [..., in_features] -> [..., out_features], after converting `x` to the layer's type.
  Tensor forward(const Tensor& x) const { return layer_.forward(cast(device_, x, dtype_), dtype_); }

  /// `forward` of this rank's own `tokens`, whose places an adapter's dropout needs.
  Tensor forward(const Tensor& x, const TokenShare& tokens) const {
    const TokenShare own{.ring = {},
                         .sp = {},
                         .tp = {},
                         .gathered = tokens.own,
                         .own = {},
                         .training = tokens.training};
    return layer_.forward(cast(device_, x, dtype_), dtype_, &own);
  }

 private:
  typename Comm::Device device_;
  Shape shape_;
  detail::LinearShare<Comm> layer_;
  DType dtype_;
};

/// Linears that read one input, such as q, k and v, with each one's outputs sharded over tp.
template <Communicator Comm>
class ColumnParallelLinear {
 public:
  /// One of the linears, and this rank's share of it.
  struct Part {
    LinearPart whole;  ///< On the host, in any format.
    Range outputs;     ///< The output features of `whole` that this rank computes.
  };

  /// Uploads this rank's outputs of each of `parts`. `dtype` is the activations' type. Does not
  /// communicate.
  ColumnParallelLinear(const Mesh<Comm>& mesh, const std::vector<Part>& parts,
                       DType dtype = DType::f32)
      : ColumnParallelLinear(mesh, parts, dtype, Tensors(parts.size())) {}

  /// Like the first constructor, but a GPU multiplies a few tokens by all the parts at once. The
  /// results are then columns of one tensor, and so not contiguous.
  static ColumnParallelLinear fused(const Mesh<Comm>& mesh, const std::vector<Part>& parts,
                                    DType dtype) {
    return {mesh, parts, dtype, adjacent_weights(mesh, parts, dtype)};
  }

  /// One linear, whose outputs are cut by the plan's `features`.
  ColumnParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : ColumnParallelLinear(
            mesh,
            {{whole, detail::at(mesh.plan().features(whole.out_features()), mesh.tp().rank())}},
            dtype) {}

  /// One linear in f32 for inputs of only a few rows. A 16-bit weight stays in 16 bits.
  static ColumnParallelLinear for_few_rows(const Mesh<Comm>& mesh, const Linear& whole) {
    std::optional<DType> stored;
    if (is_compute_type(whole.weight.codes.dtype())) stored = whole.weight.codes.dtype();
    const Range own = detail::at(mesh.plan().features(whole.out_features()), mesh.tp().rank());
    ColumnParallelLinear layer(mesh, std::vector<Part>{});
    layer.parts_ = {detail::LinearShare<Comm>::outputs(mesh, whole, own, DType::f32, stored)};
    return layer;
  }

  /// This rank's share of each part's weight unless it is quantised, bias and adapters.
  Parameters parameters() const { return parameters_of(parts_); }

  /// [batch, own tokens, in_features] -> per part, [batch, gathered tokens, own outputs]. All ranks
  /// must call it.
  Tensors forward(const Tensor& x, const TokenShare& tokens) const {
    const bool may_cut = std::ranges::all_of(
        parts_, [&](const auto& part) { return part.may_cut(x) && !part.drops(&tokens); });
    return detail::gather_and_apply(mesh_, x, tokens, may_cut, ready_for(x, &tokens));
  }

  /// Returns `forward(x, tokens)` of `x` after `norm`. Without tp, a device with
  /// `Capabilities::fused_norm` normalises and quantises in one pass. All ranks must call it.
  Tensors forward(const Tensor& x, const TokenShare& tokens, const InputNorm& norm) const {
    if constexpr (detail::capabilities_of<typename Comm::Device>.fused_norm) {
      if (mesh_.tp().size() == 1 && !detail::recording_of(x) &&
          std::ranges::all_of(parts_, &detail::LinearShare<Comm>::accepts_quantized_input)) {
        detail::require_own_rows(x, tokens);
        Tensors outputs = detail::apply_normed(mesh_.device(), x, norm, local_parts(x));
        if (!outputs.empty()) return outputs;
      }
    }
    return forward(normalize(mesh_.device(), x, norm.weights, norm.modulation), tokens);
  }

  /// [..., in_features] -> per part, [..., own outputs], for an input that every tp member already
  /// has. Dropout needs to know which `tokens` the input holds. All ranks must call it.
  Tensors forward_gathered(const Tensor& x, const TokenShare* tokens = nullptr) const {
    return ready_for(x, tokens)(x);
  }

  /// Whether the `local_parts` may be applied to `x` a few outputs at a time, with the same result
  /// and no repeated work on `x`.
  bool may_slice(const Tensor& x) const {
    return std::ranges::all_of(parts_, [&](const auto& part) { return part.may_slice(x); });
  }

  /// This rank's share of every part, on the device and on the tape of `x`. All ranks along fsdp
  /// must call it.
  std::vector<Linear> local_parts(const Tensor& x) const {
    std::vector<Linear> layers;
    layers.reserve(parts_.size());
    for (const auto& part : parts_) layers.push_back(part.value(x));
    return layers;
  }

 private:
  /// Each of the `uploaded` weights that is present is that part's.
  ColumnParallelLinear(const Mesh<Comm>& mesh, const std::vector<Part>& parts, DType dtype,
                       const Tensors& uploaded)
      : mesh_(mesh) {
    for (const Part& part : parts) {
      parts_.push_back(detail::LinearShare<Comm>::outputs(mesh, part.whole, part.outputs, dtype, {},
                                                          uploaded[parts_.size()]));
      if (detail::same_input_scale(part.whole.whole(), parts[0].whole.whole()))
        parts_.back().share_input_scale(parts_[0]);
    }
  }

  /// This rank's rows of each part, one after another in the device's memory. They are absent if
  /// that would gain nothing.
  static Tensors adjacent_weights(const Mesh<Comm>& mesh, const std::vector<Part>& parts,
                                  [[maybe_unused]] DType dtype) {
    if constexpr (detail::capabilities_of<typename Comm::Device>.adjacent_weights) {
      const auto fits = [&](const Part& part) {
        return part.whole.whole().weight.is_dense() &&
               part.whole.in_features() == parts[0].whole.in_features();
      };
      if (mesh.axis("fsdp").size() == 1 && std::ranges::all_of(parts, fits)) {
        Tensors weights;
        for (const Part& part : parts)
          weights.push_back(part.whole.select(part.outputs).weight.codes);
        return mesh.device().upload_adjacent(weights, dtype);
      }
    }
    return Tensors(parts.size());
  }

  std::function<Tensors(const Tensor&)> ready_for(const Tensor& x, const TokenShare* tokens) const {
    return [this, tokens, layers = local_parts(x)](const Tensor& rows) {
      const auto goes_alone = [&](const auto& part) {
        return part.trains_in_fp8() || part.drops(tokens);
      };
      if (detail::share_input(rows, layers) && std::ranges::none_of(parts_, goes_alone))
        return detail::apply_together(mesh_.device(), rows, layers,
                                      detail::agree_over(mesh_.replica()));
      Tensors outputs;
      for (std::size_t i = 0; i < layers.size(); ++i)
        outputs.push_back(parts_[i].apply(layers[i], rows, rows.dtype(), tokens));
      return outputs;
    };
  }

  Mesh<Comm> mesh_;
  std::vector<detail::LinearShare<Comm>> parts_;
};

/// A linear with its inputs sharded over tp. Partial sums are reduce-scattered in f32; the bias is
/// added once, after their sum, and the result is rounded once.
///
/// On an exact mesh there are no partial sums. The weight is sharded by outputs instead: the
/// members all-gather their inputs, and an all-to-all gives each its own tokens' outputs. The
/// same goes for a weight that `Linear::is_cut_by_outputs`, or whose blocks the shares would split.
template <Communicator Comm>
class RowParallelLinear {
 public:
  /// Uploads this rank's share of `whole`, which is on the host. `inputs` has the input features of
  /// each tp member. `dtype` is the activations' type. Does not communicate.
  RowParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, const Ranges& inputs,
                    DType dtype = DType::f32)
      : mesh_(mesh),
        inputs_(inputs),
        outputs_(goes_by_outputs(mesh, whole, inputs) ? mesh.plan().features(whole.out_features())
                                                      : Ranges{}),
        layer_(is_by_outputs()
                   ? detail::LinearShare<Comm>::outputs(mesh, whole, own(outputs_), dtype)
                   : detail::LinearShare<Comm>::inputs(mesh, whole, own(inputs), dtype)),
        bias_(mesh, is_by_outputs() ? Tensor{} : whole.bias,
              detail::member_name(whole.name, "bias")) {}

  /// From this rank's `inputs` alone. Throws InvalidArgument if tp would shard the weight by
  /// outputs, which needs every member's.
  RowParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, Range inputs,
                    DType dtype = DType::f32)
      : RowParallelLinear(mesh, whole, Ranges(detail::to_size(mesh.tp().size()), inputs), dtype) {
    detail::require(!is_by_outputs() || mesh.tp().size() == 1,
                    "on an exact mesh a RowParallelLinear needs the inputs of every tp member, as "
                    "it does for a weight that is cut by outputs");
  }

  /// Cuts the inputs by the plan's `features`, at places that the weight's format allows.
  RowParallelLinear(const Mesh<Comm>& mesh, const Linear& whole, DType dtype = DType::f32)
      : RowParallelLinear(mesh, whole,
                          mesh.plan().features(whole.in_features(), whole.share_alignment()),
                          dtype) {}

  /// The input features that this rank passes to `forward`.
  Range inputs() const { return own(inputs_); }
  /// This rank's share of the weight unless it is quantised, of any adapters, and the bias.
  Parameters parameters() const { return parameters_of(layer_, bias_); }

  /// [batch, gathered tokens, own inputs] -> [batch, own tokens, out_features]. All ranks must call
  /// it.
  Tensor forward(const Tensor& x, const TokenShare& tokens) const {
    if (is_by_outputs()) return by_outputs(x, tokens);
    detail::require_gathered_rows(x, tokens);
    if (overlaps(x, tokens))
      return forward_by_rows(x, tokens, Agreement::checked,
                             [&](Range rows) { return x.slice(-2, rows); });
    const bool one_term = mesh_.tp().size() == 1 && !bias_ && !layer_.has_adapters();
    const Tensor term = layer_.forward(x, one_term ? x.dtype() : DType::f32, &tokens);
    return with_bias(detail::sum_over_tp(mesh_, term, tokens), x.dtype());
  }

  /// Whether the reduce-scatter over tp for this `x` is cut into chunks of tokens, which overlap
  /// with the matmuls of other chunks.
  bool overlaps(const Tensor& x, const TokenShare& tokens) const {
    return !is_by_outputs() && layer_.may_cut(x) && !layer_.drops(&tokens) &&
           detail::RowCuts::of(mesh_, x, tokens).sum > 0;
  }

  /// `forward` of an input that `input_of(rows)` computes for a range of tokens on demand, so that
  /// the reduce-scatter overlaps with that work too. The input has the batch, type and tape of
  /// `like`, for which `overlaps` must be true. All ranks must call it.
  Tensor forward_by_rows(const Tensor& like, const TokenShare& tokens, Agreement agreement,
                         const std::function<Tensor(Range)>& input_of) const {
    detail::require(overlaps(like, tokens), "this linear does not sum such an input in portions");
    const Linear layer = layer_.value(like);
    const auto term_of = [&](Range rows) {
      return layer_.apply(layer, input_of(rows), DType::f32);
    };
    const Index cuts = detail::RowCuts::of(mesh_, like, tokens).sum;
    return with_bias(detail::sum_in_portions(mesh_, tokens, cuts, agreement, term_of),
                     like.dtype());
  }

  /// Whether the `local_part` may be applied to `x` in slices of its inputs, cut at multiples of
  /// `unit`.
  bool may_slice(const Tensor& x, Index unit) const {
    return !is_by_outputs() && layer_.may_slice(x) && unit % layer_.input_alignment() == 0;
  }

  /// This rank's share without the bias, on the device and on the tape of `x`. All ranks along fsdp
  /// must call it.
  Linear local_part(const Tensor& x) const { return layer_.value(x); }

  /// Adds the bias to the f32 `sum` of the local parts' products, and rounds it to `dtype`.
  Tensor with_bias(const Tensor& sum, DType dtype) const {
    return detail::affine(mesh_.device(), sum, {}, bias_.value(sum), dtype);
  }

 private:
  static bool goes_by_outputs(const Mesh<Comm>& mesh, const Linear& whole, const Ranges& inputs) {
    const auto splits_a_block = [&](Range share) {
      return share.start % whole.weight.format.block_columns != 0 &&
             share.start != whole.in_features();
    };
    return mesh.fixed_order() || whole.is_cut_by_outputs() ||
           (whole.weight.format.has_inline_scales() && std::ranges::any_of(inputs, splits_a_block));
  }

  bool is_by_outputs() const { return !outputs_.empty(); }

  Range own(const Ranges& shares) const {
    detail::require(std::ssize(shares) == mesh_.tp().size(), shares.size(),
                    " shares of a linear were given for ", mesh_.tp().size(), " tp members");
    return detail::at(shares, mesh_.tp().rank());
  }

  Tensor by_outputs(const Tensor& x, const TokenShare& tokens) const {
    const Comm& tp = mesh_.tp();
    detail::require_gathered_rows(x, tokens);
    if (tp.size() == 1) return layer_.forward(x, x.dtype(), &tokens);
    const Tensor y = layer_.forward(all_gather_along_dim(tp, x, -1, inputs_), x.dtype(), &tokens);
    return tokens.replicated ? all_gather_along_dim(tp, y, -1, outputs_)
                             : all_to_all(tp, y, -1, outputs_, -2, tokens.tp);
  }

  Mesh<Comm> mesh_;
  Ranges inputs_;
  Ranges outputs_;  // Empty unless the weight is sharded by outputs.
  detail::LinearShare<Comm> layer_;
  Parameter bias_;
};

}  // namespace tpkit
