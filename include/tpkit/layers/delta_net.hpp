#pragma once

#include <array>
#include <utility>
#include <vector>

#include "tpkit/layers/head_exchange.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/layers/norm.hpp"
#include "tpkit/ops/delta_rule.hpp"

namespace tpkit {

/// A whole gated delta net on the host, with its linears in any formats. Its heads are those of the
/// values, which share key heads as attention's query heads share KV heads.
struct DeltaNetWeights {
  LinearPart q{};     ///< [key heads * key_dim, width]
  LinearPart k{};     ///< Shaped like `q`.
  LinearPart v{};     ///< [heads * value_dim, width]
  LinearPart gate{};  ///< Shaped like `v`. Its SiLU multiplies the input of `out`.
  LinearPart a{};     ///< [heads, width]; see `DeltaRuleInputs`.
  LinearPart b{};     ///< [heads, width]
  Linear out{};       ///< [width, heads * value_dim]
  Index key_dim = 0;  ///< The width of one head of q or k.
  /// [channels, 1, taps]: a causal convolution for each output of q, then of k, then of v.
  NamedTensor convolution{};
  Activation activation = Activation::silu;  ///< Follows the convolution.
  NamedTensor a_log{};                       ///< [heads]
  NamedTensor dt_bias{};                     ///< [heads]
  NormWeights norm{};                        ///< [value_dim]: normalises each head's result.
};

/// A gated delta net on any mesh: a mixer that keeps a matrix for each head, in place of keys. tp,
/// sp and the ring all divide the heads, so each head's recurrence runs on one rank, in f32.
template <Communicator Comm>
class DeltaNet {
 public:
  /// Uploads this rank's heads of the whole `weights`, which are on the host. `dtype` is the
  /// activations' type. Does not communicate.
  DeltaNet(const Mesh<Comm>& mesh, const DeltaNetWeights& weights, DType dtype = DType::f32)
      : mesh_(mesh),
        all_(checked_heads(weights)),
        key_dim_(weights.key_dim),
        value_dim_(weights.v.out_features() / all_.query.size()),
        activation_(weights.activation),
        shares_(mesh.plan().tp_heads(all_, value_dim_, weights.out.share_alignment())),
        in_(mesh,
            {{weights.q, share().kv().scaled(key_dim_)},
             {weights.k, share().kv().scaled(key_dim_)},
             {weights.v, share().query.scaled(value_dim_)},
             {weights.a, share().query},
             {weights.b, share().query},
             {weights.gate, share().query.scaled(value_dim_)}},
            dtype),
        convolution_(mesh, weights.convolution.values, weights.convolution.name),
        a_log_(mesh, weights.a_log.values, weights.a_log.name),
        dt_bias_(mesh, weights.dt_bias.values, weights.dt_bias.name),
        norm_(mesh, weights.norm),
        out_(mesh, weights.out, detail::features_of(shares_, value_dim_), dtype) {}

  /// The heads whose recurrence this rank runs.
  HeadShare heads() const {
    const HeadShare of_sp = detail::at(mesh_.plan().sp_heads(share()), mesh_.sp().rank());
    return detail::at(split_heads(of_sp, mesh_.plan().weights("ring")), mesh_.ring().rank());
  }
  /// This rank's parts of the projections, and all of the small tensors.
  Parameters parameters() const {
    return parameters_of(in_, convolution_, a_log_, dt_bias_, norm_, out_);
  }

  /// [batch, own tokens, width] -> [batch, own tokens, width]. `sequences` says where each lies
  /// among all the tokens, with the batch items end to end; by default each item is one. Any `norm`
  /// is applied to `x` first. All ranks must call it.
  ///
  /// With `states`, the sequences continue: it has a list of tensors for each, empty at first. The
  /// lists get new tensors and the old ones stay as they are, so a copy of a list is a saved state.
  Tensor forward(const Tensor& x, const TokenShare& tokens, Ranges sequences = {},
                 std::vector<Tensors>* states = nullptr, const InputNorm* norm = nullptr) const {
    detail::require_dims(x, 3, "a delta net's input", "[batch, tokens, width]");
    if (sequences.empty()) {
      for (Index item = 0; item < x.size(0); ++item)
        sequences.push_back(Range{item, item + 1}.scaled(tokens.total));
    }
    Tensors y = norm ? in_.forward(x, tokens, *norm) : in_.forward(x, tokens);
    Tensor gate = y[5];
    Tensor mixed = mix(std::exchange(y, {}), tokens, sequences, states);
    mixed = norm_.forward(mixed).flatten(-2, -1);
    mixed = activate(mesh_.device(), std::exchange(gate, {}), Activation::silu, mixed);
    return out_.forward(mixed, tokens);
  }

 private:
  /// The sequences' states, as the operations take them.
  struct States {
    std::array<Tensors, 3> histories;  // Of the convolutions of q, k and v.
    std::vector<DeltaState> of_rule;

    explicit States(const std::vector<Tensors>& lists) {
      for (Tensors list : lists) {
        list.resize(6);
        for (std::size_t part = 0; part < 3; ++part) histories[part].push_back(list[part]);
        of_rule.push_back({list[3], list[4], list[5] ? *list[5].data<Index>() : 0});
      }
    }

    Tensors list(std::size_t i) const {
      return {histories[0][i],     histories[1][i], histories[2][i],
              of_rule[i].matrices, of_rule[i].open, from_values(std::vector{of_rule[i].filled})};
    }
  };

  HeadShare share() const { return detail::at(shares_, mesh_.tp().rank()); }

  static HeadShare checked_heads(const DeltaNetWeights& weights) {
    const Index heads = weights.a.out_features();
    const Index keys = weights.k.out_features();
    const Index values = weights.v.out_features();
    detail::require(
        heads >= 1 && weights.key_dim >= 1 && keys % weights.key_dim == 0 && values >= heads &&
            values % heads == 0 && weights.q.out_features() == keys &&
            weights.b.out_features() == heads && weights.gate.out_features() == values &&
            weights.out.in_features() == values,
        "the linears of a delta net do not fit its ", heads, " heads, ", keys,
        " key features in heads of ", weights.key_dim, " and ", values, " value features");
    const Tensor& taps = weights.convolution.values;
    detail::require_dims(taps, 3, "a delta net's convolution", "[channels, 1, taps]");
    detail::require_shape(taps, {2 * keys + values, 1, taps.size(2)}, "a delta net's convolution");
    detail::require_shape(weights.a_log.values, {heads}, "a delta net's a_log");
    detail::require_shape(weights.dt_bias.values, {heads}, "a delta net's dt_bias");
    return all_heads(heads, keys / weights.key_dim);
  }

  /// The convolution's weight, [taps, channels], for `heads` of q, k or v (`part` 0, 1 or 2).
  Tensor taps_of(const Tensor& all, Index part, HeadShare heads) const {
    const auto& device = mesh_.device();
    const Range among = part < 2 ? all_.kv() : all_.query;
    const Index width = part < 2 ? key_dim_ : value_dim_;
    const Range own = part < 2 ? heads.kv() : heads.query;
    std::vector<Index> numbers = indices_of({&own, 1});
    // For an exact gradient, q and k were repeated for each head of v.
    for (Index& number : numbers) number /= part < 2 ? all_.heads_per_kv / heads.heads_per_kv : 1;
    const Tensor by_head =
        all.slice(0, among.scaled(width).shifted(part * all_.kv().size() * key_dim_))
            .reshape({among.size(), width * all.size(2)});
    return take_rows(device, by_head, upload(device, from_values(numbers)))
        .reshape({own.size() * width, all.size(2)})
        .transpose(0, 1);
  }

  /// From the outputs of `in_` to the result of each of this tp member's heads.
  Tensor mix(Tensors y, const TokenShare& tokens, const Ranges& sequences,
             std::vector<Tensors>* states) const {
    const auto in_heads = [&](std::size_t part, Index width) {
      return y[part].unflatten(-1, {y[part].size(-1) / width, width});
    };
    detail::HeadTensors own{share(),
                            {in_heads(2, value_dim_), in_heads(3, 1), in_heads(4, 1)},
                            {in_heads(0, key_dim_), in_heads(1, key_dim_)}};
    if (mesh_.options().exact && detail::recording_of(y[0])) {
      for (Tensor& keys : own.by_key) keys = detail::one_for_each_query(mesh_, shares_, keys);
      own.heads.heads_per_kv = 1;
    }
    return detail::mix_whole_sequences(mesh_, tokens, own, [&](const detail::HeadTensors& in) {
      return recur(in, sequences, states);
    });
  }

  /// The convolutions and the delta rule, for whole sequences of some heads.
  Tensor recur(const detail::HeadTensors& in, const Ranges& sequences,
               std::vector<Tensors>* lists) const {
    const auto& device = mesh_.device();
    const Tensor& v = in.by_query[0];
    if (lists) lists->resize(sequences.size());
    States states(lists ? *lists : std::vector<Tensors>());
    const auto as_rows = [&](const Tensor& x) {
      return contiguous(device, cast(device, x, DType::f32)).flatten(0, 1).flatten(1, 2);
    };
    const auto convolved = [&, taps = convolution_.value(v)](Index part, const Tensor& x) {
      const Tensor sums = causal_convolution(device, as_rows(x), taps_of(taps, part, in.heads),
                                             sequences, detail::at(states.histories, part));
      return activate(device, sums, activation_).unflatten(1, {x.size(2), x.size(3)});
    };
    const DeltaRuleInputs inputs{convolved(0, in.by_key[0]),
                                 convolved(1, in.by_key[1]),
                                 convolved(2, v),
                                 as_rows(in.by_query[1]),
                                 as_rows(in.by_query[2]),
                                 a_log_.value(v).slice(0, in.heads.query),
                                 dt_bias_.value(v).slice(0, in.heads.query),
                                 in.heads};
    const Tensor out = delta_rule(device, inputs, sequences, states.of_rule);
    for (std::size_t i = 0; i < states.of_rule.size(); ++i) (*lists)[i] = states.list(i);
    return cast(device, out, v.dtype()).reshape(v.shape());
  }

  Mesh<Comm> mesh_;
  HeadShare all_;
  Index key_dim_;
  Index value_dim_;
  Activation activation_;
  std::vector<HeadShare> shares_;  // Of each tp member.
  ColumnParallelLinear<Comm> in_;
  Parameter convolution_;
  Parameter a_log_;
  Parameter dt_bias_;
  Norm<Comm> norm_;
  RowParallelLinear<Comm> out_;
};

}  // namespace tpkit
