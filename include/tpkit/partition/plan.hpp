#pragma once

#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/partition/heads.hpp"
#include "tpkit/partition/mesh_shape.hpp"
#include "tpkit/partition/ranges.hpp"

namespace tpkit {

/// How a sequence is split over a ring. In `zigzag` each rank gets an early and a late part, which
/// evens out the work of causal attention.
enum class TokenOrder : std::uint8_t { consecutive, zigzag };

/// Gives the token at a `position` of a pass's batch `item` a number that no other token of the
/// training step has, and that does not depend on the mesh.
using TokenNumbers = std::function<Index(Index item, Index position)>;

/// One rank's view of how a sequence's tokens are split: first into one block per ring member, then
/// each ring block over sp, then each sp block over tp.
struct TokenShare {
  Index total = 0;                             ///< The length of the whole sequence.
  TokenOrder order = TokenOrder::consecutive;  ///< How the ring's blocks were assigned.
  std::vector<Ranges> ring;                    ///< The positions in each ring member's block.
  Ranges sp;                ///< Each sp member's tokens, as indices into this rank's ring block.
  Ranges tp;                ///< Each tp member's tokens, as indices into this rank's sp block.
  Ranges gathered;          ///< The positions in this rank's sp block: its tokens inside a layer.
  Ranges own;               ///< The positions of the tokens that this rank holds between layers.
  TokenNumbers training{};  ///< Set in a training pass. Dropout draws by these numbers.
  /// Whether every tp member holds all the `gathered` tokens between layers too. Half a block then
  /// takes one all-reduce, instead of an all-gather and a reduce-scatter.
  bool replicated = false;

  /// A copy that is `replicated`, as suits a few tokens.
  TokenShare replicated_over_tp() const {
    TokenShare all = *this;
    all.own = gathered;
    all.replicated = true;
    return all;
  }
};

/// Which rank gets which heads, features and tokens. Plain data: it needs no running ranks, and is
/// the same on all of them.
class Plan {
 public:
  /// A plan for `mesh`. `shares` holds one weight per rank, such as its speed; none means all
  /// equal. Ranks with the same coordinate on an axis must get the same slice, so a coordinate's
  /// weight is the sum of those ranks' shares.
  Plan(MeshShape mesh = {}, std::vector<double> shares = {})
      : mesh_(std::move(mesh)), shares_(std::move(shares)) {
    if (shares_.empty()) shares_.assign(detail::to_size(mesh_.ranks()), 1.0);
    detail::require(std::ssize(shares_) == mesh_.ranks(), shares_.size(), " shares were given for ",
                    mesh_.ranks(), " ranks");
    weighted_ranges(0, shares_);  // Checks the values.
    tp_ = weights("tp");
    sp_ = weights("sp");
    ring_ = weights("ring");
    replicas_.resize(detail::to_size(replica_of(mesh_.ranks() - 1) + 1));
    for (int rank = 0; rank < mesh_.ranks(); ++rank)
      detail::at(replicas_, replica_of(rank)) += detail::at(shares_, rank);
  }

  /// How the ranks are arranged along axes.
  const MeshShape& mesh() const { return mesh_; }
  /// One weight for each rank of the mesh; all ones if none were given.
  const std::vector<double>& shares() const { return shares_; }

  /// The weight of each coordinate along `axis`: the sum of the shares of the ranks there.
  std::vector<double> weights(std::string_view axis) const {
    std::vector<double> sums(detail::to_size(mesh_.size(axis)));
    for (int rank = 0; rank < mesh_.ranks(); ++rank) {
      detail::at(sums, mesh_.coordinate(rank, axis)) += detail::at(shares_, rank);
    }
    return sums;
  }

  /// Each tp member's range of a layer's `width` features. Boundaries are multiples of `alignment`.
  /// They are also multiples of 32, which suits GPU tensor cores, if that leaves every member at
  /// least one aligned unit.
  Ranges features(Index width, Index alignment = 1) const {
    return weighted_ranges(width, tp_, unit(width, alignment));
  }

  /// Each tp member's share of the heads `all`, each of which has `head_dim` features. Counted in
  /// features, cuts fall on multiples of `alignment`. If `alignment` is above one they also fall on
  /// multiples of 32, where there are heads enough.
  std::vector<HeadShare> tp_heads(HeadShare all, Index head_dim, Index alignment = 1) const {
    detail::require(head_dim >= 1, "head_dim must be positive, got ", head_dim);
    const Index features = alignment == 1
                               ? head_dim
                               : unit(all.query.size() * head_dim, std::lcm(head_dim, alignment));
    return split_heads(all, tp_, features / head_dim);
  }

  /// The heads that each sp member attends with, out of its tp coordinate's `share`.
  std::vector<HeadShare> sp_heads(HeadShare share) const { return split_heads(share, sp_); }

  /// How a sequence of `total` tokens is divided, as `rank` sees it.
  TokenShare tokens(int rank, Index total, TokenOrder order = TokenOrder::consecutive) const {
    TokenShare share{total, order, ring_blocks(total, order), {}, {}, {}, {}};
    const Ranges& block = detail::at(share.ring, mesh_.coordinate(rank, "ring"));
    share.sp = weighted_ranges(total_length(block), sp_);
    share.gathered = detail::subranges(block, detail::at(share.sp, mesh_.coordinate(rank, "sp")));
    share.tp = weighted_ranges(total_length(share.gathered), tp_);
    share.own =
        detail::subranges(share.gathered, detail::at(share.tp, mesh_.coordinate(rank, "tp")));
    return share;
  }

  /// For each rank of a replica, the positions that it holds between layers:
  /// `tokens(rank, total, order).own`. It takes time in proportion to the number of ranks.
  std::vector<Ranges> token_owners(Index total, TokenOrder order = TokenOrder::consecutive) const {
    std::vector<Ranges> owners;
    for (const Ranges& block : ring_blocks(total, order)) {
      for (const Range of_sp : weighted_ranges(total_length(block), sp_)) {
        for (const Range of_tp : weighted_ranges(of_sp.size(), tp_))
          owners.push_back(detail::subranges(block, of_tp.shifted(of_sp.start)));
      }
    }
    return owners;
  }

  /// The number of the replica that `rank` is in. A replica is the ranks that differ only along tp,
  /// sp, ring and pp.
  int replica_of(int rank) const {
    mesh_.coordinate(rank, "pp");  // Checks the rank.
    const int stage = mesh_.ranks() / mesh_.size("pp");
    return rank % stage / (mesh_.size("tp") * mesh_.size("sp") * mesh_.size("ring"));
  }

  /// The weight of each replica: the sum of the shares of its ranks.
  const std::vector<double>& replica_weights() const { return replicas_; }

  /// The batch items that the replica of `rank` takes, out of a batch of `total`.
  Range rows(int rank, Index total) const {
    return detail::at(weighted_ranges(total, replicas_), replica_of(rank));
  }

 private:
  Index unit(Index width, Index alignment) const {
    const Index preferred = std::lcm(alignment, Index{32});
    return detail::ceil_div(width, preferred) >= std::ssize(tp_) ? preferred : alignment;
  }

  std::vector<Ranges> ring_blocks(Index total, TokenOrder order) const {
    std::vector<Ranges> blocks;
    Range left{0, total};
    for (const Index length : range_lengths(weighted_ranges(total, ring_))) {
      const Index late = order == TokenOrder::zigzag ? length / 2 : 0;
      const Range rest{left.start + length - late, left.stop - late};
      detail::append(blocks.emplace_back(), {left.start, rest.start});
      detail::append(blocks.back(), {rest.stop, left.stop});
      left = rest;
    }
    return blocks;
  }

  MeshShape mesh_;
  std::vector<double> shares_;
  std::vector<double> tp_;
  std::vector<double> sp_;
  std::vector<double> ring_;
  std::vector<double> replicas_;
};

}  // namespace tpkit
