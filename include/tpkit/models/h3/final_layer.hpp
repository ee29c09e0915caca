#pragma once

#include <span>
#include <utility>
#include <vector>

#include "tpkit/layers/norm.hpp"
#include "tpkit/models/h3/time_embedding.hpp"
#include "tpkit/ops/exact_sharing.hpp"
#include "tpkit/partition/segments.hpp"

namespace tpkit {

/// What an `H3FinalLayer` is built from: whole weights on the host.
struct H3FinalWeights {
  H3TimeWeights time{};  ///< Turn timesteps into the input of `modulation`.
  NormWeights norm{};    ///< The norm of each token, before it is modulated.
  Linear modulation{};   ///< [2 * hidden, time width]: gives the norm's shift, then its scale.
  Linear video{};        ///< The video's head, [video width, hidden].
  Linear audio{};        ///< The sound's head, [audio width, hidden].
};

/// The tokens (rows) of the packed sequence that an output is read from, in order, each with the
/// index of its timestep.
struct H3Rows {
  /// From the rows' numbers, and as many indices into the timesteps.
  H3Rows(std::vector<Index> which, std::vector<Index> timestep_indices)
      : rows(std::move(which)), times(std::move(timestep_indices)) {}

  /// All the rows of a `segment`, whose tag is the index of their timestep.
  H3Rows(Segment segment)
      : rows(indices_of(Ranges{{segment.start, segment.stop}})), times(rows.size(), segment.tag) {}

  std::vector<Index> rows;   ///< Positions in the whole sequence.
  std::vector<Index> times;  ///< For each of the `rows`, an index into the timesteps.
};

/// The velocities that H3 predicts, on the device.
struct H3Outputs {
  Tensor video;  ///< f32 [..., video rows, video width]
  Tensor audio;  ///< f32 [..., audio rows, audio width]
};

/// H3's last layer: a norm modulated by time, then a video and an audio head, all in f32.
template <Communicator Comm>
class H3FinalLayer {
 public:
  /// Copies the weights to this rank's device; tp does not cut them. Does not communicate.
  H3FinalLayer(const Mesh<Comm>& mesh, const H3FinalWeights& weights)
      : H3FinalLayer(mesh, weights, H3TimeEmbedding(mesh, weights.time)) {}

  /// Shares a `time` embedding with other layers, and ignores `weights.time`.
  H3FinalLayer(const Mesh<Comm>& mesh, const H3FinalWeights& weights, H3TimeEmbedding<Comm> time)
      : mesh_(mesh),
        time_(std::move(time)),
        norm_(mesh, weights.norm),
        modulation_(mesh, weights.modulation),
        video_(mesh, weights.video),
        audio_(mesh, weights.audio) {}

  /// The weights that can be trained, the time embedding's included.
  Parameters parameters() const { return parameters_of(time_, norm_, modulation_, video_, audio_); }

  /// The outputs for the `video` and `audio` rows of `x` [..., tokens, hidden], which holds every
  /// token that they name. It communicates only to gather weights along an fsdp axis.
  H3Outputs forward(const Tensor& x, std::span<const float> timesteps, const H3Rows& video,
                    const H3Rows& audio) const {
    const Tensor table = modulation_.forward(time_.forward(timesteps, Tape::of(x)));
    require_within(video, x.size(-2), table.size(0));
    require_within(audio, x.size(-2), table.size(0));
    return {project(video_, x, table, video), project(audio_, x, table, audio)};
  }

  /// The outputs for the `video` and `audio` tokens of a sequence, of which `x` [..., own tokens,
  /// hidden] holds this rank's `tokens`. Every rank gets both outputs whole. Only the outputs are
  /// all-gathered, since they are far narrower than the hidden states. All ranks must call it.
  H3Outputs forward_sequence_parallel(const Tensor& x, const TokenShare& tokens,
                                      std::span<const float> timesteps, const H3Rows& video,
                                      const H3Rows& audio) const {
    detail::require_own_rows(x, tokens);
    std::vector<Place> places(detail::to_size(tokens.total));
    int rank = 0;
    for (const Ranges& share : detail::token_owners(mesh_, tokens)) {
      Index row = 0;
      for (const Index position : indices_of(share)) detail::at(places, position) = {rank, row++};
      ++rank;
    }
    const Tensor table =
        shared_by_tokens(mesh_, modulation_.forward(time_.forward(timesteps, Tape::of(x))));
    return {project_and_gather(video_, x, table, video, places),
            project_and_gather(audio_, x, table, audio, places)};
  }

 private:
  /// The rank that holds a token, and the token's local index there.
  struct Place {
    int rank;
    Index row;
  };

  static void require_within(const H3Rows& wanted, Index tokens, Index timesteps) {
    detail::require(wanted.rows.size() == wanted.times.size(), wanted.rows.size(),
                    " output rows have ", wanted.times.size(), " timestep indices");
    for (std::size_t i = 0; i < wanted.rows.size(); ++i) {
      detail::require(Range{0, tokens}.contains(wanted.rows[i]), "there is no row ", wanted.rows[i],
                      " among ", tokens);
      detail::require(Range{0, timesteps}.contains(wanted.times[i]), "there is no timestep ",
                      wanted.times[i], " among ", timesteps);
    }
  }

  Tensor take(const Tensor& x, const std::vector<Index>& rows) const {
    return take_rows(mesh_.device(), x, upload(mesh_.device(), from_values(rows)));
  }

  Tensor project(const ReplicatedLinear<Comm>& head, const Tensor& x, const Tensor& table,
                 const H3Rows& wanted) const {
    const Tensor times = upload(mesh_.device(), from_values(wanted.times));
    const Tensor halves = table.unflatten(1, {2, x.size(-1)});
    const Tensor rows = cast(mesh_.device(), take(x, wanted.rows), DType::f32);
    return head.forward(norm_.forward(
        rows, {TaggedRows{halves.select(1, 0), times}, TaggedRows{halves.select(1, 1), times}}));
  }

  Tensor project_and_gather(const ReplicatedLinear<Comm>& head, const Tensor& x,
                            const Tensor& table, const H3Rows& wanted,
                            const std::vector<Place>& places) const {
    using detail::at;
    require_within(wanted, std::ssize(places), table.size(0));
    const Comm& comm = mesh_.replica();
    H3Rows mine({}, {});
    std::vector<Index> counts(detail::to_size(comm.size()));
    // The rows are projected in the tokens' order, which is the same on every mesh.
    std::vector<Index> by_token = indices_of(Ranges{{0, std::ssize(wanted.rows)}});
    std::ranges::sort(by_token, {}, [&](Index i) { return std::pair(at(wanted.rows, i), i); });
    std::vector<Index> order(
        by_token.size());  // Each output's row among its rank's, and then among all.
    for (const Index i : by_token) {
      const Place place = at(places, at(wanted.rows, i));
      at(order, i) = at(counts, place.rank)++;
      if (place.rank != comm.rank()) continue;
      mine.rows.push_back(place.row);
      mine.times.push_back(at(wanted.times, i));
    }
    const Ranges shares = detail::ranges_of_units(counts, 1, std::ssize(order));
    for (std::size_t i = 0; i < order.size(); ++i)
      order[i] += at(shares, at(places, wanted.rows[i]).rank).start;
    return take(all_gather_along_dim(comm, project(head, x, table, mine), -2, shares), order);
  }

  Mesh<Comm> mesh_;
  H3TimeEmbedding<Comm> time_;
  Norm<Comm> norm_;
  ReplicatedLinear<Comm> modulation_;
  ReplicatedLinear<Comm> video_;
  ReplicatedLinear<Comm> audio_;
};

}  // namespace tpkit
