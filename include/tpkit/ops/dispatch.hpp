#pragma once

#include <numeric>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/ops/indexing.hpp"
#include "tpkit/ops/sorted_choices.hpp"
#include "tpkit/ops/tape.hpp"
#include "tpkit/ops/top_k.hpp"
#include "tpkit/partition/expert_traffic.hpp"

// Tokens go to the ranks of the experts that they chose, and the results come back. Nothing is
// padded or dropped. An expert may get no tokens, and a rank may have no tokens or no experts.

namespace tpkit {

/// How the results of a `dispatch` come back. The same on all ranks.
struct DispatchOptions {
  /// Whether `combine`, and the gradient of `dispatch`, give the same bits for every placement and
  /// number of ranks. Each expert's result then comes back by itself; otherwise a rank sends one
  /// f32 sum for each token.
  bool exact = false;
};

namespace detail {

/// What `combine` needs to undo a `dispatch`.
template <Communicator Comm>
struct WayBack {
  Comm comm;
  Tape tape;
  Shape shape;  ///< The shape of the dispatched input.
  bool sums_at_home;
  RowTraffic traffic;       ///< Counts choices if `sums_at_home`, else tokens.
  SortedChoices by_expert;  ///< The choices on the rank that weights and sums the results.
  Tensor weights;           ///< The weights of the choices in `by_expert`.
  SortedChoices by_rank;    ///< This rank's own tokens, sorted by destination rank.
};

/// A rank's choices, counted and sorted on the device, and all ranks' counts on the host.
template <Communicator Comm>
class ChoiceCounter {
 public:
  ChoiceCounter(const Comm& comm, const ExpertPlacement& placement, const Tensor& choices)
      : comm_(comm), experts_(placement.experts()), table_(table(placement, choices.count())) {
    by_expert = sort_choices(comm.device(), choices, {column(0), experts_, experts_, false});
    by_rank = comm.size() == 1
                  ? SortedChoices{{}, {}, zeros(comm.device(), {1}, DType::i64)}
                  : sort_choices(comm.device(), choices, {column(1), experts_, comm.size(), true});
  }

  /// Sorts the choices of the tokens that have arrived, skipping other ranks' experts.
  SortedChoices by_own_expert(const Tensor& arrived) const {
    return sort_choices(comm_.device(), arrived, {column(2), experts_, experts_, false});
  }

  /// All-gathers the counts for `ExpertTraffic`. All ranks must call it; all throw the same errors.
  std::vector<std::vector<Index>> exchange() const {
    const Tensor checks = table_.slice(0, {3 * experts_, table_.size(0)});
    const Tensor own = concatenate(comm_.device(), {by_expert.counts, by_rank.counts, checks}, 0);
    const Layout whole({comm_.size(), own.size(0)});
    const Move move{own.with_batch(), Layout(whole).split(0, even_shares(comm_, comm_.size())),
                    whole};
    const Tensor all =
        comm_.device().download(redistribute(comm_, move, Reduction::sum, "dispatch's counts"));

    std::vector<std::vector<Index>> counts;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      const std::vector<Index>& row = counts.emplace_back(to_values<Index>(all.select(0, rank)));
      require<MismatchError>(row.back() == counts[0].back(), "ranks disagree: rank 0 and rank ",
                             rank, " called dispatch with different placements");
      const Index made = row[row.size() - 2];
      const Index valid = std::accumulate(row.begin(), row.begin() + experts_, Index{0});
      require(valid == made, made - valid, " of the ", made, " choices on rank ", rank,
              " are not among the ", experts_, " experts");
    }
    return counts;
  }

  SortedChoices by_expert;
  SortedChoices by_rank;

 private:
  /// Three lookup tables by expert: its own number, its rank, and its number if it is local (else
  /// -1). Then follow the number of choices and a fingerprint of the placement.
  Tensor table(const ExpertPlacement& placement, Index choices) const {
    std::vector<Index> numbers = indices_of(Ranges{{0, experts_}});
    numbers.insert(numbers.end(), placement.ranks.begin(), placement.ranks.end());
    Fingerprint fingerprint;
    for (Index expert = 0; expert < experts_; ++expert) {
      numbers.push_back(at(placement.ranks, expert) == comm_.rank() ? expert : -1);
      fingerprint.add(at(placement.ranks, expert));
    }
    numbers.push_back(choices);
    numbers.push_back(static_cast<Index>(fingerprint.value));
    return upload(comm_.device(), from_values(numbers));
  }

  const Index* column(Index number) const { return table_.data<Index>() + number * experts_; }

  Comm comm_;
  Index experts_;
  Tensor table_;
};

}  // namespace detail

/// The tokens that have come to one rank's experts.
template <Communicator Comm>
struct Dispatched {
  /// [choices, width]: a token for each choice of one of the rank's experts, sorted by expert, then
  /// by source rank, then by the token's order on that rank.
  Tensor rows;
  Ranges rows_of_experts;    ///< Each expert's range of `rows`; empty for those of other ranks.
  std::vector<Index> loads;  ///< How many `rows` each rank has.
  detail::WayBack<Comm> way_back;  ///< For `combine` alone.
};

/// Sends each token of `x` [..., width] to the experts that it has `chosen`: their numbers are the
/// i64 `indices` [..., k], and the f32 `values` weigh their results. All are on the device. A token
/// goes to a rank once, however many of its experts are there. Both `x` and the weights pass
/// gradients.
///
/// All ranks must call it, with the same placement. It makes two exchanges: one of counts, for
/// which the host waits, and one of tokens.
template <Communicator Comm>
Dispatched<Comm> dispatch(const Comm& comm, const ExpertPlacement& placement, const Tensor& x,
                          const TopK& chosen, const DispatchOptions& options = {}) {
  const auto& device = comm.device();
  detail::require_valid(placement, comm.size());
  Tensor tokens = detail::as_matrix(device, x);
  Tensor weights = detail::as_matrix(device, chosen.values);
  detail::require_shape(chosen.values, x.shape().with(-1, weights.size(1)), "the experts' weights");
  detail::require_shape(chosen.indices, chosen.values.shape(), "the chosen experts");
  detail::require(chosen.indices.dtype() == DType::i64 && weights.dtype() == DType::f32,
                  "dispatch needs i64 choices and f32 weights, got ", chosen.indices.dtype(),
                  " and ", weights.dtype());
  const Tensor choices = contiguous(device, detail::as_matrix(device, chosen.indices.detached()));
  const Tape tape = Tape::of(x) ? Tape::of(x) : Tape::of(weights);

  const detail::ChoiceCounter<Comm> counter(comm, placement, choices);
  const detail::ExpertTraffic traffic(placement, counter.exchange(), comm.rank());
  const bool sums_at_home = options.exact || comm.size() == 1;
  detail::SortedChoices order = counter.by_expert;
  // The gradients of a token's choices must then be added at home too, so each choice travels.
  const bool by_choice = options.exact && needs_gradient(x) && comm.size() > 1;
  if (by_choice) {
    const Index width = tokens.size(1);
    const Move move{detail::copy_to_places(device, tokens, order, choices.count()),
                    traffic.choices.at_home(width), traffic.choices.away(width)};
    tokens = Pending<Comm>(comm, {&move, 1}, Reduction::sum, "dispatch").wait()[0];
  } else if (comm.size() > 1) {
    Tensors parts{tokens, choices};
    if (!sums_at_home) parts.push_back(weights);
    const Index count = traffic.tokens.rows_at_home(comm.rank());
    std::vector<Move> moves;
    for (const Tensor& part : parts) {
      moves.push_back({detail::copy_to_places(device, part, counter.by_rank, count),
                       traffic.tokens.at_home(part.size(1)), traffic.tokens.away(part.size(1))});
    }
    const Tensors arrived = Pending<Comm>(comm, moves, Reduction::sum, "dispatch").wait();
    tokens = arrived[0];
    order = counter.by_own_expert(arrived[1]);
    if (!sums_at_home) weights = arrived[2];
  }

  std::vector<Index> loads;
  for (int rank = 0; rank < comm.size(); ++rank) loads.push_back(traffic.choices.rows_away(rank));
  return {by_choice ? tokens
                    : detail::copy_to_places(device, tokens, order, detail::at(loads, comm.rank())),
          traffic.rows_of_experts, loads,
          detail::WayBack<Comm>{
              comm, tape, x.shape(), sums_at_home, sums_at_home ? traffic.choices : traffic.tokens,
              sums_at_home ? counter.by_expert : order, weights, counter.by_rank}};
}

/// Brings the experts' `results` back, which have a row for each of `dispatched.rows`. Returns for
/// each token the weighted sum of its results, [..., their width], summed in f32 and rounded once
/// to their type. With weights of one, `combine` and `dispatch` are each other's gradient.
///
/// All ranks must call it. It makes one exchange, and reads nothing from the device.
template <Communicator Comm>
Tensor combine(const Dispatched<Comm>& dispatched, const Tensor& results) {
  const detail::WayBack<Comm>& way = dispatched.way_back;
  const auto& device = way.comm.device();
  detail::require_dims(results, 2, "the experts' results", "[choices, width]");
  const Index width = results.size(1);
  detail::require_shape(results, {detail::at(dispatched.loads, way.comm.rank()), width},
                        "the experts' results");
  Tensor y = detail::as_matrix(device, results);
  // A rank whose experts had no work must still take part in the backward.
  if (way.tape && !needs_gradient(y)) y = way.tape.watch(contiguous(device, y.detached()));

  const auto home = [&](const Tensor& rows) {
    if (way.comm.size() == 1) return rows;
    const Move move{rows, way.traffic.away(width), way.traffic.at_home(width)};
    return Pending<Comm>(way.comm, {&move, 1}, Reduction::sum, "combine").wait()[0];
  };
  if (way.sums_at_home) {
    y = detail::sum_by_row(device, home(y), way.by_expert, way.weights);
  } else {
    y = home(detail::sum_by_row(device, y, way.by_expert, way.weights));
    y = detail::sum_by_row(device, y, way.by_rank);
  }
  return cast(device, y, results.dtype()).reshape(way.shape.with(-1, width));
}

}  // namespace tpkit
