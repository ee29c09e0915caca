#pragma once

#include <vector>

#include "tpkit/layers/key_access.hpp"
#include "tpkit/layers/tokens.hpp"

// Attention over a cache of latents: one key for each token, which all heads share, and whose first
// channels are also the value. Heads cannot divide such a cache, so its pages are divided instead.

namespace tpkit::detail {

/// All the ranks of a replica divide the pages. In a fixed order no results may be merged, and each
/// rank keeps them all.
template <Communicator Comm>
PageHolders latent_holders(const Mesh<Comm>& mesh) {
  const int ranks = mesh.replica().size();
  if (mesh.fixed_order() || ranks == 1) return {};
  PageHolders holders{std::vector<double>(to_size(ranks)), mesh.replica().rank()};
  const std::vector<double>& shares = mesh.plan().shares();
  for (std::size_t rank = 0; rank < shares.size(); ++rank)
    holders.weights[rank % holders.weights.size()] += shares[rank];
  return holders;
}

/// A copy of the pages of the pass's sequences, from all the ranks of `comm`.
template <Communicator Comm>
CachedKeys with_all_pages(const Comm& comm, CachedKeys keys) {
  const Tensor own = take_rows(comm.device(), keys.k.flatten(1, 3), keys.pages.numbers);
  keys.k = all_reduce(comm, own).reshape(keys.k.shape().with(0, own.size(0)));
  keys.pages.numbers = upload(comm.device(), from_values(indices_of(Ranges{{0, own.size(0)}})));
  return keys;
}

/// Every rank attends from all the queries to its own pages, and the results are merged.
template <Communicator Comm>
Tensor attend_to_own_pages(const Mesh<Comm>& mesh, const std::vector<HeadShare>& shares,
                           const Tensor& q, const CachedKeys& keys, const TokenShare& tokens,
                           const AttentionOptions& options) {
  const Index count = shares[0].heads_per_kv;
  std::vector<Ranges> queries;
  Ranges heads;
  for (int rank = 0; rank < mesh.replica().size(); ++rank) {
    queries.push_back(mesh.plan().tokens(rank, tokens.total, tokens.order).gathered);
    heads.push_back(at(shares, rank % mesh.tp().size()).query);
  }
  const Layout whole(q.shape().spliced(1, 2, {tokens.total, count}));
  const Tensor all =
      redistribute(mesh.replica(), {q, Layout(whole).split(1, queries).split(2, heads), whole},
                   Reduction::sum, "gather_queries");
  const PartialAttention own =
      keys.attend(mesh.device(), all, options.with(all_heads(count, 1)), DType::f32);
  return cast(mesh.device(), merge_over_ranks(mesh.replica(), own, queries, heads).out, q.dtype());
}

/// Appends the `latents` [batch, gathered tokens, 1, width] to the cache, and attends to it from q,
/// which has this rank's heads of the tp members' `shares`. The values are `rank` wide. All ranks
/// must call it.
template <Communicator Comm>
Tensor attend_to_latents(const Mesh<Comm>& mesh, const std::vector<HeadShare>& shares,
                         const Tensor& q, Tensor latents, Index rank, const TokenShare& tokens,
                         const AttentionOptions& options, KvCache& cache) {
  if (mesh.replica().size() > mesh.tp().size()) {
    const Tensor own = latents.select(2, 0).slice(1, at(tokens.tp, mesh.tp().rank()));
    latents = all_tokens(mesh, own, tokens).unflatten(2, {1, own.size(2)});
  }
  const PageHolders holders = latent_holders(mesh);
  const auto read = [&](CachedKeys keys) {
    // Send whichever is less: the queries in decoding, and the pages for a prompt.
    const bool divided = holders.weights.size() > 1;
    const bool merges = divided && latents.size(0) * tokens.total * shares[0].heads_per_kv <
                                       keys.pages.numbers.count() * page_tokens;
    if (divided && !merges) keys = with_all_pages(mesh.replica(), keys);
    keys.v = keys.k.slice(3, {0, rank});
    if (merges) return attend_to_own_pages(mesh, shares, q, keys, tokens, options);
    return mix_whole_sequences(
        mesh, tokens, {at(shares, mesh.tp().rank()), {q}, {}}, [&](const HeadTensors& in) {
          return keys.attend(mesh.device(), in.by_query[0], options.with(in.heads), q.dtype()).out;
        });
  };
  return cache.append(mesh.device(), holders, latents, latents.slice(3, {}), options.mask, read);
}

}  // namespace tpkit::detail
