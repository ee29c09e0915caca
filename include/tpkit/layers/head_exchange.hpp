#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/ops/head_groups.hpp"

// How a mixer's heads move between ranks. Tensors are [batch, tokens, heads, width].

namespace tpkit::detail {

/// The features of each of the `shares`, whose query heads are `width` wide.
inline Ranges features_of(const std::vector<HeadShare>& shares, Index width) {
  Ranges features;
  for (const HeadShare share : shares) features.push_back(share.query.scaled(width));
  return features;
}

/// The inputs of a mixer, for some of its heads.
struct HeadTensors {
  HeadShare heads;
  Tensors by_query;  ///< These have the query heads,
  Tensors by_key;    ///< and these the KV heads.
};

/// Returns a tensor that has the query heads.
using HeadMixer = std::function<Tensor(const HeadTensors&)>;

/// The members of `axis` hold the `tokens` of each, and the same heads. They reshard so that each
/// has all those tokens of some heads, call `mix`, and reshard its result back. All must call it.
template <Communicator Comm>
Tensor mix_by_heads(const Mesh<Comm>& mesh, const std::string& axis,
                    const std::vector<Ranges>& tokens, const HeadTensors& in,
                    const HeadMixer& mix) {
  const Comm& comm = mesh.axis(axis);
  if (comm.size() == 1) return mix(in);
  const std::vector<HeadShare> shares = split_heads(in.heads, mesh.plan().weights(axis));
  Ranges queries;
  Ranges keys;
  for (const HeadShare share : shares) {
    queries.push_back(share.query.shifted(-in.heads.query.start));
    keys.push_back(share.query.empty() ? Range{} : share.kv().shifted(-in.heads.kv().start));
  }
  Index total = 0;
  for (const Ranges& own : tokens) total += total_length(own);
  const auto to_heads = [&](const Tensor& x, Index heads, const Ranges& cut) {
    const Shape whole = x.shape().spliced(1, 2, {total, heads});
    return Move{x, Layout(whole).split(1, tokens), Layout(whole).split(2, cut)};
  };
  std::vector<Move> moves;
  for (const Tensor& x : in.by_query) moves.push_back(to_heads(x, x.size(2), queries));
  for (const Tensor& x : in.by_key) moves.push_back(to_heads(x, x.size(2), keys));
  const Tensors own = Pending(comm, moves, Reduction::sum, axis + "_to_heads").wait();

  const auto first_key = own.begin() + std::ssize(in.by_query);
  const Tensor out =
      mix({at(shares, comm.rank()), {own.begin(), first_key}, {first_key, own.end()}});
  Move back = to_heads(out, in.heads.query.size(), queries);
  std::swap(back.from, back.to);
  return redistribute(comm, back, Reduction::sum, "heads_to_" + axis);
}

/// `mix_by_heads` along sp and then the ring, so that `mix` gets whole sequences. `in` and the
/// result have the gathered tokens.
template <Communicator Comm>
Tensor mix_whole_sequences(const Mesh<Comm>& mesh, const TokenShare& tokens, const HeadTensors& in,
                           const HeadMixer& mix) {
  std::vector<Ranges> of_sp;
  for (const Range range : tokens.sp) of_sp.push_back({range});
  return mix_by_heads(mesh, "sp", of_sp, in, [&](const HeadTensors& of_ring) {
    return mix_by_heads(mesh, "ring", tokens.ring, of_ring, mix);
  });
}

/// Repeats the KV heads of `x`, so that each query head has its own. `shares` has the heads of each
/// tp member. On an exact mesh the gradient of a KV head is added in the order of the query heads,
/// and on one tp member. All ranks must call it.
template <Communicator Comm>
Tensor one_for_each_query(const Mesh<Comm>& mesh, const std::vector<HeadShare>& shares,
                          const Tensor& x) {
  const HeadShare own = at(shares, mesh.tp().rank());
  const Index group = own.heads_per_kv;
  if (group == 1) return x;
  const Tensor out = mesh.device().empty(x.shape().with(2, own.query.size()), x.dtype());
  std::vector<Transfer> copies;
  for (Index head = 0; head < out.size(2); ++head)
    copies.push_back(
        {out.select(2, head), {x.detached().select(2, (own.first_in_group() + head) / group)}});
  mesh.device().transfer(copies, Reduction::sum);

  const auto backward = [mesh, shares, own, shape = x.shape(), group](const Tensor& d) {
    const auto& device = mesh.device();
    if (!mesh.options().exact) return Tensors{sum_over_groups(device, d, own)};
    Ranges held;
    Ranges owned;
    for (const HeadShare share : shares) {
      held.push_back(share.query);
      owned.push_back(share.owned_kv().scaled(group));
    }
    const Layout whole(d.shape().with(2, extent_of(held)));
    const Tensor groups =
        held == owned
            ? d
            : redistribute(mesh.tp(),
                           {d, Layout(whole).split(2, held), Layout(whole).split(2, owned)},
                           Reduction::sum, "the exact gradient of the KV heads");
    const Tensor d_x = zeros(device, shape);
    copy(device, d_x.slice(2, own.owned_kv().shifted(-own.kv().start)),
         sum_over_groups(device, groups, {own.owned_kv().scaled(group), group}));
    return Tensors{d_x};
  };
  return record(out, {x}, backward, IfUnused::run);
}

}  // namespace tpkit::detail
