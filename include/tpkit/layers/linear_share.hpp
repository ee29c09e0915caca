#pragma once

#include <vector>

#include "tpkit/core/fingerprint.hpp"
#include "tpkit/ops/linear.hpp"
#include "tpkit/ops/parameter.hpp"

namespace tpkit::detail {

/// Whether two layers on the host store the same scale for their inputs.
inline bool same_input_scale(const Linear& a, const Linear& b) {
  return a.input.scale.rule == b.input.scale.rule &&
         to_values<float>(a.input.scale.value) == to_values<float>(b.input.scale.value);
}

/// `exact_products` for a share that starts at output `first`, if the mesh is exact.
template <Communicator Comm>
ExactBackward exact_backward(const Mesh<Comm>& mesh, const Comm& outputs, const Comm& tokens,
                             Index first = 0) {
  return {mesh.options().exact ? exact_products(mesh.device(), outputs, tokens) : nullptr, first};
}

/// What one rank holds of a linear. A dense weight and adapters are parameters; a quantised weight
/// stays as it is.
template <Communicator Comm>
class LinearShare {
 public:
  /// The outputs `range` of `part`, with their bias. A dense weight is held as `stored`, if given,
  /// and may have been `uploaded` already.
  static LinearShare outputs(const Mesh<Comm>& mesh, const LinearPart& part, Range range,
                             DType dtype, std::optional<DType> stored = {},
                             const Tensor& uploaded = {}) {
    const Linear whole = with_own_adapters(part);
    const Ranges held = part.places(range);
    Linear own = select_outputs(whole, held);
    if (uploaded) own.weight = uploaded;
    LinearShare share(mesh, whole, std::move(own), 0, held, dtype, stored);
    share.exact_ = exact_backward(mesh, mesh.tp(), mesh.token_group(), range.start);
    return share;
  }

  /// All of `whole`, for a rank's own tokens.
  static LinearShare replicated(const Mesh<Comm>& mesh, const Linear& whole, DType dtype) {
    LinearShare share = outputs(mesh, whole, {0, whole.out_features()}, dtype);
    share.exact_ = exact_backward(mesh, mesh.alone(), mesh.replica());
    return share;
  }

  /// The inputs `range` of `whole`, with no bias.
  static LinearShare inputs(const Mesh<Comm>& mesh, const Linear& linear, Range range,
                            DType dtype) {
    const Linear whole = with_own_adapters(linear);
    return {mesh, whole, slice_inputs(whole, range).linear, 1, {range}, dtype};
  }

  /// An empty share of `part`, for a rank that never applies it. It lists the same parameters.
  static LinearShare nothing(const Mesh<Comm>& mesh, const LinearPart& part, DType dtype) {
    const Linear whole = with_own_adapters(part);
    return {mesh, whole, select_outputs(whole, {}), 0, {}, dtype, {}, true};
  }

  /// The outputs from number `first` on of a linear whose weight another layer holds too. That is
  /// `weight` if it is present, and else that of the uploaded `fixed`.
  LinearShare(const Mesh<Comm>& mesh, Parameter weight, Linear fixed, Index first)
      : mesh_(mesh),
        weight_(std::move(weight)),
        fixed_(std::move(fixed)),
        exact_(exact_backward(mesh, mesh.tp(), mesh.token_group(), first)) {
    if (weight_) weight_.state().of_linear = true;
  }

  Parameters parameters() const { return parameters_of(weight_, bias_, adapters_); }

  /// The share as a linear on the device, and on the tape of `x`. All ranks along fsdp must call
  /// it.
  Linear value(const Tensor& x = {}) const {
    Linear layer = fixed_;
    if (weight_) layer.weight = weight_.value(x);
    layer.bias = bias_.value(x);
    for (const Adapter& adapter : adapters_) {
      const Tensor up = adapter.up.value(x);
      const Ranges all{{0, up.size(0)}};
      layer.adapters.push_back(
          {adapter.down.value(x), up, adapter.scale, all, all, {}, adapter.dropout});
    }
    return layer;
  }

  /// Whether it may be applied to a few tokens at a time: not if ranks must agree on a scale.
  bool treats_rows_alone() const {
    return fixed_.input.rounding != InputRounding::per_tensor && !splits_token_scales(fixed_);
  }

  /// Whether it may be applied to `x` in several matmuls. Not on a tape if each matmul's backward
  /// would gather the weight again, advance its delayed FP8 scales, or split an exact sum.
  bool may_cut(const Tensor& x) const {
    return treats_rows_alone() && !(recording_of(x) && (mesh_.axis("fsdp").size() > 1 ||
                                                        trains_in_fp8() || mesh_.options().exact));
  }

  /// Whether its `value` may be applied to `x` in slices of the weight, without each slice
  /// repeating some work on `x`, such as quantising it.
  bool may_slice(const Tensor& x) const {
    return may_cut(x) && !fixed_.weight.interleaved &&
           fixed_.input.rounding == InputRounding::none && fixed_.input.rotation == 0 &&
           !fixed_.input.pre_quant_scale && !fixed_.input.order && !has_adapters() &&
           !trains_in_fp8();
  }

  Index input_alignment() const { return fixed_.input_alignment(); }

  /// Reuses the input scale tensor of `other`, which has the `same_input_scale`, so that their
  /// shared input is quantised once.
  void share_input_scale(const LinearShare& other) {
    fixed_.input.scale = other.fixed_.input.scale;
  }

  bool has_adapters() const { return !adapters_.empty(); }
  /// Whether dropout applies in the pass over `tokens`. If so, the tokens cannot be chunked.
  bool drops(const TokenShare* tokens) const { return has_dropout() && tokens && tokens->training; }

  /// Throws if dropout would apply to `x`. For callers that do not know its tokens' positions.
  void refuse_dropout(const Tensor& x) const {
    if (!has_dropout() || !recording_of(x)) return;
    fail("tpkit cannot apply dropout to the adapter of ", adapters_.back().down.state().adapts,
         ", since its inputs are not in the order of a sequence's tokens; train with ",
         "--lora-dropout 0 (Adapter::dropout)");
  }

  /// Whether its weight is quantised, and nothing but the product reads its input.
  bool accepts_quantized_input() const {
    return !weight_ && !has_adapters() && fixed_.input.rotation == 0 && !fixed_.input.order;
  }
  bool trains_in_fp8() const { return fp8_scales() != nullptr; }
  std::shared_ptr<const Fp8Scales> fp8_scales() const {
    return weight_ ? weight_.state().fp8 : nullptr;
  }

  /// Applies `layer`, the result of `value`, to `rows`, and returns `dtype`. If `tokens` is given,
  /// `rows` holds its gathered tokens. All ranks must call it.
  Tensor apply(const Linear& layer, const Tensor& rows, DType dtype,
               const TokenShare* tokens = nullptr) const {
    const bool over_tp = splits_token_scales(layer);
    return apply_linear(mesh_.device(), rows, layer, dtype,
                        agree_over(over_tp ? mesh_.tp() : mesh_.replica()), fp8_scales(),
                        dropout_mask(rows, tokens), exact_);
  }

  Tensor forward(const Tensor& x, DType dtype, const TokenShare* tokens = nullptr) const {
    return apply(value(x), x, dtype, tokens);
  }

 private:
  struct Adapter {
    Parameter down;
    Parameter up;
    float scale;
    float dropout;

    Parameters parameters() const { return {down, up}; }
  };

  /// Only the last adapter is trained, so only it can have dropout.
  bool has_dropout() const { return has_adapters() && adapters_.back().dropout > 0; }

  DropoutMask dropout_mask(const Tensor& x, const TokenShare* tokens) const {
    if (!drops(tokens)) {
      refuse_dropout(x);
      return {};
    }
    const std::vector<Index> positions = indices_of(tokens->gathered);
    std::vector<Index> numbers;
    for (Index row = 0; row < x.shape().spliced(-2, 2, {}).count(); ++row) {
      for (const Index position : positions) numbers.push_back(tokens->training(row, position));
    }
    const ParameterState& down = adapters_.back().down.state();
    Fingerprint seed;
    seed.add(down.share.name);
    seed.add(down.steps);
    return {.seed = seed.value,
            .rows = upload(mesh_.device(), from_values(numbers)),
            .first_column = down.share.held[0].start};
  }

  /// The linear that holds `part`, with only the adapters that add to some of the part's outputs,
  /// each widened to cover them all. Every rank lists the same adapters, whatever its share.
  static Linear with_own_adapters(const LinearPart& part) {
    Linear whole = part.whole();
    require_valid(whole);
    const Ranges outputs = part.places({0, part.out_features()});
    for (const LowRank& adapter : std::exchange(whole.adapters, {})) {
      const Index covered = total_length(select_outputs(adapter, outputs).outputs);
      if (covered == 0) continue;
      whole.adapters.push_back(
          covered == total_length(outputs) ? adapter : spread(adapter, whole.out_features()));
    }
    return whole;
  }

  LinearShare(const Mesh<Comm>& mesh, const Linear& whole, Linear share, int dim,
              const Ranges& held, DType dtype, std::optional<DType> stored = {},
              bool unused = false)
      : mesh_(mesh) {
    if (const Tensor bias = std::exchange(share.bias, {})) {
      bias_ = {
          mesh, bias, {member_name(whole.name, "bias"), whole.bias.shape(), 0, held}, DType::f32};
    }
    const auto matrix = [&](const Tensor& part, ParameterShare place,
                            std::optional<DType> type = {}) {
      return Parameter(mesh, part, std::move(place), dtype,
                       type.value_or(mesh.device().weight_dtype(part.dtype(), dtype)));
    };
    for (const LowRank& adapter : whole.adapters) {
      const Ranges rows = dim == 0 ? select_outputs(adapter, held).rows : adapter.rows;
      const Range columns = dim == 0 ? Range{0, unused ? 0 : whole.in_features()} : held[0];
      adapters_.push_back(
          {matrix(adapter.down.slice(1, columns),
                  {member_name(adapter.name, "lora_A.weight"), adapter.down.shape(), 1, {columns}}),
           matrix(select_rows(adapter.up, rows),
                  {member_name(adapter.name, "lora_B.weight"), adapter.up.shape(), 0, rows}),
           adapter.scale, adapter.dropout});
      for (const Parameter& own : adapters_.back().parameters()) {
        own.state().adapts = member_name(whole.name, "weight");
        own.state().scale = adapter.scale;
      }
    }
    share.adapters = {};
    // One scale for all tokens would make a token's bits depend on the others.
    if (mesh.options().exact && share.input.rounding == InputRounding::per_tensor)
      share.input.rounding = InputRounding::per_token;
    if (share.weight.is_dense()) {
      Tensor& dense = share.weight.codes;
      weight_ = matrix(dense, {member_name(whole.name, "weight"), whole.weight.shape(), dim, held},
                       stored);
      weight_.state().of_linear = true;
      dense =
          host_tensor(dense.shape().with(0, 0), dense.dtype());  // Leaves nothing to upload below.
    }
    fixed_ = upload(mesh.device(), share, dtype);
  }

  Mesh<Comm> mesh_;
  Parameter weight_;
  Parameter bias_;
  std::vector<Adapter> adapters_;
  Linear fixed_;
  ExactBackward exact_;
};

}  // namespace tpkit::detail
