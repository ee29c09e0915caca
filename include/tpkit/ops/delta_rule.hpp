#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/ops/convolution.hpp"
#include "tpkit/ops/delta_gradient.hpp"
#include "tpkit/ops/head_groups.hpp"

namespace tpkit {

/// What the gated delta rule reads: f32 tensors on the device.
struct DeltaRuleInputs {
  Tensor q{};  ///< [tokens, key heads, key_dim]
  Tensor k{};  ///< Shaped like `q`.
  Tensor v{};  ///< [tokens, heads, value_dim]
  Tensor a{};  ///< [tokens, heads]. A token's decay is exp(-exp(a_log) softplus(a + dt_bias)).
  Tensor b{};  ///< [tokens, heads]. Its sigmoid is beta, the strength with which a token writes.
  Tensor a_log{};    ///< [heads]
  Tensor dt_bias{};  ///< [heads]
  /// Which of a layer's heads v holds. They share key heads as query heads share KV heads. Needed
  /// only if they start or end inside such a group.
  std::optional<HeadShare> heads{};
};

/// What the gated delta rule remembers of one sequence. By default that is nothing. No call writes
/// to these tensors, so copying the struct saves the state.
struct DeltaState {
  Tensor matrices{};  ///< Each head's state after the last whole chunk of tokens.
  Tensor open{};      ///< What each head keeps of the tokens since.
  Index filled = 0;   ///< How many tokens those are.
};

namespace detail {

/// Checks the inputs, and returns them as matrices with a row for each token, then the two vectors.
template <Device D>
Tensors delta_operands(const D& device, const DeltaRuleInputs& in, HeadShare heads) {
  const Shape values{in.v.size(0), heads.query.size()};
  require_shape(in.v, values.spliced(1, 1, {values[1], in.v.size(2)}), "the delta rule's v");
  require_shape(in.q, {values[0], heads.kv().size(), in.q.size(2)}, "the delta rule's q");
  require_shape(in.k, in.q.shape(), "the delta rule's k");
  require_shape(in.a, values, "the delta rule's a");
  require_shape(in.b, values, "the delta rule's b");
  Tensors all;
  for (const Tensor& x : {in.q, in.k, in.v, in.a, in.b})
    all.push_back(as_matrix(device, contiguous(device, x).flatten(1, -1)));
  all.insert(all.end(), {in.a_log, in.dt_bias});
  return all;
}

/// Where a kernel finds the `DeltaSequence`s that `table` holds.
inline const DeltaSequence* sequences_in(const Tensor& table) {
  return reinterpret_cast<const DeltaSequence*>(table.address());
}

/// The gradients of the `operands`.
template <Device D>
Tensors delta_rule_backward(const D& device, const DeltaTokens& in, const Tensors& operands,
                            HeadShare heads, const Tensor& table, Index longest,
                            const Tensor& d_out) {
  const Index tokens = d_out.size(0);
  const Index count = heads.query.size();
  Tensors d;
  for (const Index width : {in.key_dim, in.key_dim, in.value_dim, Index{1}, Index{1}, Index{1}})
    d.push_back(device.empty({tokens, count * width}, DType::f32));
  const Tensor scratch =
      device.empty({count, DeltaRuleBackward::scratch_size(in, longest)}, DType::f32);
  const DeltaGradients gradients{Rows<const float>(d_out), Rows<float>(d[0]), Rows<float>(d[1]),
                                 Rows<float>(d[2]),        Rows<float>(d[3]), Rows<float>(d[4]),
                                 Rows<float>(d[5])};
  device.for_rows(
      count, tokens * in.state_size(),
      DeltaRuleBackward{in, gradients, sequences_in(table), table.size(0), Rows<float>(scratch)});
  for (Tensor& x : std::span(d).first(2))
    x = sum_over_groups(device, x.unflatten(1, {count, in.key_dim}), heads).flatten(1, 2);
  d[5] = sum_of_rows(device, d[5], exact_total_of(operands[5]));
  d.push_back(sum_of_rows(device, d[3], exact_total_of(operands[6])));
  return d;
}

}  // namespace detail

/// The gated delta rule along each of the `sequences`, which lie end to end. q and k are brought to
/// unit length, and q is also divided by sqrt(key_dim). Each head's state S then follows
///
///     S = decay S;   S += k (beta (v - k S))^T;   out = q S
///
/// Returns a new f32 [tokens, heads, value_dim]. Tokens go in chunks through matrix products, and
/// their bits do not depend on how a sequence is cut into calls.
///
/// S starts as zero, unless there are `states`, one for each sequence. Each is then replaced by the
/// state after the sequence's tokens, and there is no gradient.
template <Device D>
Tensor delta_rule(const D& device, const DeltaRuleInputs& inputs, std::span<const Range> sequences,
                  std::span<DeltaState> states = {}) {
  using namespace detail;
  require_dims(inputs.q, 3, "the delta rule's q", "[tokens, key heads, key_dim]");
  require_dims(inputs.v, 3, "the delta rule's v", "[tokens, heads, value_dim]");
  require_sequences(sequences, inputs.v.size(0));
  const Index count = inputs.v.size(1);
  const HeadShare heads = inputs.heads ? *inputs.heads : all_heads(count, inputs.q.size(1));
  const Tensors x = delta_operands(device, inputs, heads);
  require(states.empty() ||
              (states.size() == sequences.size() && std::ranges::none_of(x, needs_gradient)),
          "the delta rule needs a state for each sequence or for none, and none for a gradient");
  using In = Rows<const float>;
  const DeltaTokens in{In(x[0]),
                       In(x[1]),
                       In(x[2]),
                       In(x[3]),
                       In(x[4]),
                       parameter_data(device, x[5], {count}, "the delta rule's a_log"),
                       parameter_data(device, x[6], {count}, "the delta rule's dt_bias"),
                       inputs.q.size(2),
                       inputs.v.size(2),
                       heads.heads_per_kv,
                       heads.first_in_group()};

  std::vector<DeltaSequence> entries;
  std::vector<DeltaState> after;
  Index longest = 0;
  for (const Range tokens : sequences) {
    const DeltaState before = states.empty() ? DeltaState{} : states[after.size()];
    const bool closes = before.filled + tokens.size() >= delta_chunk;
    const Shape matrices{count, in.key_dim, in.value_dim};
    const Shape open{count, in.open_size()};
    const DeltaState& next = after.emplace_back(
        DeltaState{closes ? device.empty(matrices, DType::f32) : before.matrices,
                   device.empty(open, DType::f32), (before.filled + tokens.size()) % delta_chunk});
    entries.push_back({tokens, before.filled,
                       const_cast<float*>(parameter_data(device, before.matrices, matrices,
                                                         "a delta rule's state")),
                       parameter_data(device, before.open, open, "a delta rule's state"),
                       closes ? next.matrices.data<float>() : nullptr, next.open.data<float>()});
    longest = std::max(longest, tokens.size());
  }
  const Tensor table =
      upload(device, Tensor::borrow(reinterpret_cast<const std::uint8_t*>(entries.data()),
                                    {std::ssize(entries), Index{sizeof(DeltaSequence)}}));
  const Index most = std::min(longest, delta_chunk);
  const Tensor scratch = device.empty({count * table.size(0), in.scratch_size(most)}, DType::f32);
  const Tensor out = device.empty(x[2].shape(), DType::f32);
  device.for_rows(scratch.size(0), longest * in.state_size(),
                  DeltaRule{in, sequences_in(table), table.size(0), most, Rows<float>(scratch),
                            Rows<float>(out)});
  if (!states.empty()) std::ranges::move(after, states.begin());

  const auto backward = [=](const Tensors& d) {
    return delta_rule_backward(device, in, x, heads, table, longest, d[0]);
  };
  return record(Tensors{out}, x, backward)[0].reshape(inputs.v.shape());
}

}  // namespace tpkit
