#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/decoder/sampling_kernels.hpp"
#include "tpkit/ops/top_k.hpp"

// Sampling the next token from logits whose vocabulary may be split over ranks, by the Gumbel-max
// trick: each scaled logit gets Gumbel noise from a hash, and the largest sum wins. That is an
// exact draw from the softmax, whatever the split. A row is one sequence's logits, with
// settings of its own, and ranks exchange only a few numbers per row.

namespace tpkit {

/// How the next token is chosen from its logits. The settings apply in transformers' order: the
/// repetition penalty, the temperature, top-k, top-p, then min-p. `read_sampling` gives a model's
/// own settings.
struct Sampling {
  /// Divides the logits. Zero is greedy: the most likely token, with ties going to the lowest id.
  double temperature = 0;
  Index top_k = 0;         ///< Keeps the k most likely tokens, and any ties. Zero keeps all.
  double top_p = 1;        ///< Keeps the fewest top tokens whose total probability reaches this.
  std::uint64_t seed = 0;  ///< With `stream` and the token's position, determines the draw.
  double min_p = 0;        ///< Keeps tokens with at least this fraction of the top probability.
  /// Divides the positive logits, and multiplies the negative ones, of each id that the sequence
  /// holds already, its prompt included. It applies to a greedy choice too.
  double repetition_penalty = 1;
  /// Sequences with one seed but different streams draw independently. The calls that take a batch
  /// of rows add the row's index to it.
  std::uint64_t stream = 0;
};

namespace detail {

/// What the choice of one row's token depends on, besides its logits.
struct Draw {
  Sampling sampling;
  Index position;
  std::span<const Index> earlier{};  ///< The sequence's ids, for a repetition penalty.

  /// For row number `row` of a batch that shares one `sampling`.
  static Draw of_row(Sampling sampling, Index row, Index position, std::span<const Index> earlier) {
    sampling.stream += to_size(row);
    return {sampling, position, earlier};
  }
};

/// Chooses one token id for each row of logits.
template <Device D>
class IdChooser {
 public:
  /// All-gathers a matrix by columns; the ranges say which columns each rank contributes.
  using Gather = std::function<Tensor(const Tensor&, const Ranges&, Agreement)>;

  struct Winners {
    Tensor candidates;  ///< Each row's `Candidate`, whose id is the one in `ids`.
    Tensor ids;         ///< i64 [rows]: each row's token id, or -1 if its logits are not finite.
  };

  /// For logits over the whole vocabulary.
  IdChooser(const D& device, const Tensor& logits)
      : IdChooser(device, logits, {{0, logits.size(-1)}}, 0,
                  [](const Tensor& own, const Ranges&, Agreement) { return own; }) {}

  /// For logits whose vocabulary is split over `comm` as in `shares`. All ranks must call `choose`.
  template <Communicator Comm>
  IdChooser(const Comm& comm, const Tensor& logits, const Ranges& shares)
      : IdChooser(
            comm.device(), logits, shares, comm.rank(),
            [comm](const Tensor& own, const Ranges& places, Agreement agreement) {
              const Layout whole(own.shape().with(1, places.back().stop));
              const std::array move{Move{own, Layout(whole).split(1, places), whole}};
              return Pending(comm, move, Reduction::sum, "choosing tokens", agreement).wait()[0];
            }) {}

  /// Takes one of the `draws` for each row. The results are on the device, and it does not wait for
  /// them. No row's result depends on another row.
  Winners choose(std::span<const Draw> draws) {
    std::vector<RowSettings> rows;
    for (const Draw& draw : draws) rows.push_back(settings_of(draw));
    const auto any = [&](auto holds) { return std::ranges::any_of(rows, holds); };
    const bool samples = any([](const RowSettings& row) { return row.sharpness > 0; });
    const bool penalizes = any([](const RowSettings& row) { return row.penalty != 1; });
    if (samples || penalizes) {
      const auto* words = reinterpret_cast<const Index*>(rows.data());
      settings_ = upload(
          device_, Tensor::borrow(words, {this->rows(), sizeof(RowSettings) / sizeof(Index)}));
    }
    if (penalizes) penalize(draws);
    Winners greedy = best({});
    if (!samples) return greedy;

    likeliest_ = greedy.candidates;
    const Tensor least = top_k_bound(std::ranges::max(rows, {}, &RowSettings::top_k).top_k);
    if (any([](const RowSettings& row) { return row.top_p < 1; })) raise_to_top_p(least);
    return best(least);
  }

 private:
  IdChooser(const D& device, const Tensor& logits, const Ranges& shares, int rank, Gather gather)
      : device_(device),
        logits_(as_matrix(device, logits)),
        shares_(shares),
        first_id_(at(shares, rank).start),
        gather_(std::move(gather)) {
    require(total_length(shares) <= 1 << 24, "cannot choose among more than 2^24 tokens");
  }

  RowSettings settings_of(const Draw& draw) const {
    const Sampling& given = draw.sampling;
    RowSettings row{.penalty = static_cast<float>(given.repetition_penalty)};
    if (given.temperature == 0) return row;
    row.key = scramble(scramble(scramble(given.seed) + given.stream) + to_size(draw.position));
    row.top_k = given.top_k < total_length(shares_) ? given.top_k : 0;
    row.top_p = given.top_p;
    row.sharpness = static_cast<float>(1 / std::clamp(given.temperature, 1e-30, 1e30));
    row.least_score = static_cast<float>(std::log(given.min_p));
    return row;
  }

  const RowSettings* settings() const {
    return settings_ ? reinterpret_cast<const RowSettings*>(settings_.address()) : nullptr;
  }

  /// All-gathers `own` by columns. All ranks have equal widths or, given `most`, the smaller of
  /// `most` and their vocabulary share. Exchanging the widths instead would make the host wait.
  Tensor gathered(const Tensor& own, std::optional<Index> most = {},
                  Agreement agreement = Agreement::checked) const {
    Ranges places;
    for (const Range share : shares_) {
      const Index width = most ? std::min(*most, share.size()) : own.size(1);
      places.push_back(Range{0, width}.shifted(places.empty() ? 0 : places.back().stop));
    }
    return gather_(own, places, agreement);
  }

  Index rows() const { return logits_.size(0); }

  /// As many on every rank.
  LogitSlabs slabs() const {
    const Index widest = std::ranges::max(range_lengths(shares_));
    return {std::clamp<Index>(widest / 4096, 1, 32), logits_.size(1)};
  }

  void penalize(std::span<const Draw> draws) {
    const Range own{0, logits_.size(1)};
    Index longest = 0;
    for (const Draw& draw : draws) {
      if (draw.sampling.repetition_penalty != 1)
        longest = std::max(longest, std::ssize(draw.earlier));
    }
    const Index width = std::min(longest, own.size());
    std::vector<Index> distinct(to_size(rows() * width), -1);
    for (Index row = 0; row < rows(); ++row) {
      if (at(draws, row).sampling.repetition_penalty == 1) continue;
      std::vector<bool> seen(to_size(own.size()));
      Index next = row * width;
      for (const Index id : at(draws, row).earlier) {
        const Index column = id - first_id_;
        if (!own.contains(column) || seen[to_size(column)]) continue;
        seen[to_size(column)] = true;
        at(distinct, next++) = column;
      }
    }
    const Tensor ids = upload(device_, from_values(distinct, {rows(), width}));
    const Tensor changed = device_.empty(logits_.shape(), DType::f32);
    copy(device_, changed, logits_);
    device_.for_rows(rows(), width,
                     Penalize{Rows<float>(changed), Rows<const Index>(ids), settings(), width});
    logits_ = changed;
  }

  DrawLimits limits(const Tensor& least) const {
    return {settings(), Rows<const float>(likeliest_), Rows<const float>(least)};
  }

  /// Raises each row's `least` logit to the smallest that top-p keeps among those that reach it.
  void raise_to_top_p(const Tensor& least) const {
    const LogitSlabs cut = slabs();
    const Index parts = rows() * cut.count;
    const Tensor weights = device_.empty(logits_.shape(), DType::f32);
    device_.for_rows(
        parts, cut.length(),
        WeighTokens{Rows<const float>(logits_), limits(least), Rows<float>(weights), cut});
    const Index strips =
        std::clamp<Index>(cut.length() / 64, 1, D::memory == Memory::host ? 1 : 256);
    const Tensor tallies = device_.empty({parts, strips * digit_values}, DType::i64);
    const Tensor histograms = device_.empty({parts, digit_values}, DType::i64);
    const Tensor searches = zeros(device_, {rows(), 2}, DType::i64);
    for (int shift = 32 - digit_bits; shift >= 0; shift -= digit_bits) {
      device_.for_rows(parts, cut.length(),
                       WeighDigits{Rows<const float>(logits_), Rows<const float>(weights),
                                   Rows<const Index>(searches), Rows<Index>(tallies),
                                   Rows<Index>(histograms), settings(), cut, strips, shift});
      const Tensor own = device_.empty({rows(), digit_values}, DType::i64);
      device_.for_rows(rows(), digit_values,
                       AddHistograms{Rows<const Index>(histograms), Rows<Index>(own), cut.count});
      const Tensor all =
          gathered(own, {}, shift + digit_bits == 32 ? Agreement::checked : Agreement::assumed);
      device_.for_rows(rows(), all.size(1),
                       ChooseDigit{Rows<const Index>(all), all.size(1), Rows<Index>(searches),
                                   settings(), shift, least.data<float>()});
    }
  }

  /// [rows, 1]: the smallest logit that each row's top-k keeps. `k` is the largest of any row.
  Tensor top_k_bound(Index k) const {
    Tensor largest;
    if (k > 0) {
      const Tensor own = top_k(device_, logits_, std::min(k, logits_.size(1))).values;
      largest = top_k(device_, gathered(own, k), k).values;
    }
    Tensor least = device_.empty({rows(), 1}, DType::f32);
    device_.for_rows(rows(), 1,
                     KthLargest{Rows<const float>(largest), settings(), least.data<float>()});
    return least;
  }

  Winners best(const Tensor& least) const {
    const Tensor scores = device_.empty(logits_.shape(), DType::f32);
    const LogitSlabs cut = slabs();
    const Tensor own = device_.empty({rows() * cut.count, 3}, DType::f32);
    device_.for_rows(own.size(0), cut.length(),
                     BestCandidate{Rows<const float>(logits_), Rows<float>(scores), limits(least),
                                   first_id_, Rows<float>(own), cut});
    const Tensor all = gathered(own.reshape({rows(), 3 * cut.count}));
    const Tensor candidates = device_.empty({rows(), 3}, DType::f32);
    const Tensor ids = device_.empty({rows()}, DType::i64);
    device_.for_rows(
        rows(), all.size(1),
        BestOffer{Rows<const float>(all), all.size(1), Rows<float>(candidates), ids.data<Index>()});
    return {candidates, ids};
  }

  D device_;
  Tensor logits_;
  Ranges shares_;
  Index first_id_;
  Gather gather_;
  Tensor settings_;   ///< Each row's `RowSettings`. Absent if all rows are plainly greedy.
  Tensor likeliest_;  ///< Absent until a draw begins.
};

inline void require_valid(const Sampling& sampling) {
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
          "the temperature must be finite and not negative, got ", sampling.temperature);
  require(sampling.top_k >= 0, "top_k cannot be negative, got ", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must be from 0 to 1, got ",
          sampling.top_p);
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min_p must be from 0 to 1, got ",
          sampling.min_p);
  require(sampling.repetition_penalty >= 1e-6 && sampling.repetition_penalty <= 1e6,
          "the repetition penalty must be from 1e-6 to 1e6, got ", sampling.repetition_penalty);
}

/// The token ids as i64 [rows, 1]. Throws an Error if any is -1. `dtype` is the model's.
inline Tensor checked_ids(const std::vector<Index>& ids, DType dtype) {
  const auto failed = std::ranges::find(ids, -1);
  require<Error>(failed == ids.end(), "the logits of row ", failed - ids.begin(), " are not finite",
                 dtype == DType::f16 ? "; f16 overflows easily, try bf16 or f32" : "");
  return from_values(ids, {std::ssize(ids), 1});
}

}  // namespace detail

/// Chooses a token id for each row of f32 `logits` [batch, vocabulary] on `device`, and returns i64
/// [batch, 1] on the host. `positions` are those that the new tokens will have, one for each row. A
/// logit of -infinity rules a token out. NaN or +infinity is an Error, whose advice depends on the
/// `model_dtype`. A repetition penalty needs each row's `earlier` ids, from
/// `DecoderCache::token_ids`. Does not communicate.
template <Device D>
Tensor choose_words(const D& device, const Tensor& logits, const Sampling& sampling,
                    const std::vector<Index>& positions, DType model_dtype = DType::f32,
                    const std::vector<std::vector<Index>>& earlier = {}) {
  detail::require_valid(sampling);
  detail::require_dims(logits, 2, "the logits", "[rows, vocabulary]");
  const Index rows = logits.size(0);
  detail::require(std::ssize(positions) == rows, positions.size(), " positions were given for ",
                  rows, " rows of logits");
  const bool penalizes = sampling.repetition_penalty != 1;
  detail::require(!penalizes || std::ssize(earlier) == rows,
                  "a repetition penalty needs the earlier ids of all ", rows,
                  " rows, as DecoderCache::token_ids gives them; got ", earlier.size());
  std::vector<detail::Draw> draws;
  for (Index row = 0; row < rows; ++row) {
    draws.push_back(detail::Draw::of_row(sampling, row, detail::at(positions, row), {}));
    if (penalizes) draws.back().earlier = detail::at(earlier, row);
  }
  const Tensor ids = detail::IdChooser<D>(device, logits).choose(draws).ids;
  return detail::checked_ids(to_values<Index>(device.download(ids)), model_dtype);
}

}  // namespace tpkit
