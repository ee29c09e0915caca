#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/math.hpp"
#include "tpkit/ops/top_k.hpp"

// Choosing the next word from logits that may be cut over ranks. Each word's scaled logit gets
// Gumbel noise from a hash, and the largest sum wins. That is an exact draw from the softmax, and
// it is the same however the words are cut. Only a few numbers for each row cross ranks.

namespace tpkit {

/// The filters apply in transformers' order: the temperature, then top-k, then top-p.
struct Sampling {
  double temperature = 0;  ///< Zero takes the most likely word, the lowest of equals.
  Index top_k = 0;         ///< Keeps so many most likely words, and their equals. Zero keeps all.
  double top_p = 1;        ///< Keeps the fewest most likely words whose probability reaches this.
  std::uint64_t seed = 0;  ///< With a token's row and position, it decides the draw.
};

namespace detail {

/// SplitMix64's output for a state.
TPKIT_HOST_DEVICE inline std::uint64_t scramble(std::uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// Writes a row's best score, with that word's place and logit. NaN scores as infinity.
struct BestWord {
  Rows<const float> logits;
  Rows<float> scores;
  Rows<const float> bounds;  // The largest logit and the least that takes part. None: no noise.
  const Index* keys;
  float sharpness;
  Index first_word;
  Rows<float> out;
  Index width;

  TPKIT_HOST_DEVICE float noise(Index row, Index i) const {
    const std::uint64_t bits = scramble(static_cast<std::uint64_t>(keys[row]) ^
                                        scramble(static_cast<std::uint64_t>(first_word + i)));
    // Large noise comes from values near zero, where floats are finest.
    const float uniform = fminf(static_cast<float>((bits >> 1) | 1) * 0x1p-63F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
  }

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = logits[row];
    float* score = scores[row];
    const float none = negative_infinity();
    if (bounds.data) {
      lanes.for_each(width, [&](Index i) {
        score[i] =
            in[i] < bounds[row][1] ? none : (in[i] - bounds[row][0]) * sharpness + noise(row, i);
      });
    } else {
      lanes.for_each(width, [&](Index i) { score[i] = in[i] == in[i] ? in[i] : -none; });
    }
    const float best = lanes.max(width, [&](Index i) { return score[i]; });
    const float place = -lanes.max(width, [&](Index i) {
      return score[i] == best ? -static_cast<float>(static_cast<std::int32_t>(i)) : none;
    });
    lanes.for_each(1, [&](Index) {
      out[row][0] = best;
      out[row][1] = width == 0 ? 0 : static_cast<float>(first_word) + place;
      out[row][2] = width == 0 ? none : in[static_cast<Index>(place)];
    });
  }
};

/// Writes the unnormalised probability of a row's words that have at least a given logit.
struct MassFrom {
  Rows<const float> logits;
  Rows<const float> bounds;  // The largest logit, and the least that counts.
  float sharpness;
  float* out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const float* in = logits[row];
    const float largest = bounds[row][0];
    const float least = bounds[row][1];
    const float mass = lanes.sum(width, [&](Index i) {
      return in[i] < least ? 0 : exponential((in[i] - largest) * sharpness);
    });
    lanes.for_each(1, [&](Index) { out[row] = mass; });
  }
};

/// One choice for each row of some logits.
template <Device D>
class WordChooser {
 public:
  /// Joins the ranks' f32 [rows, n] into [rows, ranks * n], in the order of their words.
  using Gather = std::function<Tensor(const Tensor&)>;

  WordChooser(const D& device, const Tensor& logits, Index first_word, const Sampling& sampling,
              Gather gather)
      : device_(device),
        logits_(as_matrix(device, logits)),
        first_word_(first_word),
        sampling_(sampling),
        sharpness_(static_cast<float>(1 / std::clamp(sampling.temperature, 1e-30, 1e30))),
        gather_(std::move(gather)) {
    require(first_word + logits_.size(1) <= 1 << 24, "cannot choose among more than 2^24 words");
  }

  /// Each row's word, or -1 if the row's logits are not finite.
  std::vector<Index> choose(const std::vector<Index>& positions) {
    require(std::ssize(positions) == rows(), positions.size(), " positions were given for ", rows(),
            " rows of logits");
    std::vector<Candidate> winners = best({}, {});
    const auto is_finite = [](const Candidate& word) { return std::isfinite(word.score); };
    if (sampling_.temperature > 0 && std::ranges::all_of(winners, is_finite))
      winners = draw(winners, positions);
    std::vector<Index> words;
    words.reserve(winners.size());
    for (const Candidate& word : winners) words.push_back(is_finite(word) ? word.id : -1);
    return words;
  }

 private:
  struct Candidate {
    float score;
    Index id;
    float logit;
  };

  Index rows() const { return logits_.size(0); }

  /// A winner outside top-p's words loses its place, along with all that are no more likely, and
  /// the rest compete again with the same noise. Each round halves the excess, on average.
  std::vector<Candidate> draw(const std::vector<Candidate>& likeliest,
                              const std::vector<Index>& positions) {
    std::vector<Index> keys;
    for (Index row = 0; row < rows(); ++row) {
      largest_.push_back(at(likeliest, row).logit);
      keys.push_back(static_cast<Index>(scramble(scramble(scramble(sampling_.seed) + to_size(row)) +
                                                 to_size(at(positions, row)))));
    }
    const Tensor row_keys = upload(device_, from_values(keys));
    std::vector<float> least = top_k_bound();
    std::vector<Candidate> winners = best(bounds(least), row_keys);
    if (sampling_.top_p == 1) return winners;

    const std::vector<double> total = mass_from(least);
    while (true) {
      std::vector<float> above;
      above.reserve(winners.size());
      for (const Candidate& word : winners) above.push_back(std::nextafter(word.logit, INFINITY));
      const std::vector<double> ahead = mass_from(above);
      bool settled = true;
      for (std::size_t row = 0; row < ahead.size(); ++row) {
        if (ahead[row] == 0 || ahead[row] < sampling_.top_p * total[row]) continue;
        least[row] = above[row];
        settled = false;
      }
      if (settled) return winners;
      winners = best(bounds(least), row_keys);
    }
  }

  /// Each row's k-th largest logit.
  std::vector<float> top_k_bound() const {
    std::vector<float> least(to_size(rows()), std::numeric_limits<float>::lowest());
    const Index k = sampling_.top_k;
    if (k == 0) return least;
    const Tensor all = gathered(top_k(device_, logits_, std::min(k, logits_.size(1))).values);
    for (Index row = 0; k <= all.size(1) && row < rows(); ++row) {
      std::vector<float> values = to_values<float>(all.select(0, row));
      std::ranges::nth_element(values, values.begin() + (k - 1), std::greater{});
      at(least, row) = std::max(at(least, row), at(values, k - 1));
    }
    return least;
  }

  std::vector<Candidate> best(const Tensor& bounds, const Tensor& keys) const {
    const Tensor scores = device_.empty(logits_.shape(), DType::f32);
    const Tensor own = device_.empty({rows(), 3}, DType::f32);
    device_.for_rows(rows(), logits_.size(1),
                     BestWord{Rows<const float>(logits_), Rows<float>(scores),
                              Rows<const float>(bounds), keys ? keys.data<Index>() : nullptr,
                              sharpness_, first_word_, Rows<float>(own), logits_.size(1)});
    const Tensor all = gathered(own);
    std::vector<Candidate> winners;
    for (Index row = 0; row < rows(); ++row) {
      const float* offers = Rows<const float>(all)[row];
      const float* top = offers;
      for (Index i = 3; i < all.size(1); i += 3) top = offers[i] > *top ? offers + i : top;
      winners.push_back({top[0], static_cast<Index>(top[1]), top[2]});
    }
    return winners;
  }

  std::vector<double> mass_from(const std::vector<float>& least) const {
    const Tensor limits = bounds(least);
    const Tensor own = device_.empty({rows(), 1}, DType::f32);
    device_.for_rows(rows(), logits_.size(1),
                     MassFrom{Rows<const float>(logits_), Rows<const float>(limits), sharpness_,
                              own.data<float>(), logits_.size(1)});
    const Tensor all = gathered(own);
    std::vector<double> sums(to_size(rows()));
    for (Index row = 0; row < rows(); ++row) {
      for (const double part : to_values<double>(all.select(0, row))) at(sums, row) += part;
    }
    return sums;
  }

  Tensor bounds(const std::vector<float>& least) const {
    std::vector<float> pairs;
    for (std::size_t row = 0; row < least.size(); ++row)
      pairs.insert(pairs.end(), {largest_[row], least[row]});
    return upload(device_, from_values(pairs, {rows(), 2}));
  }

  Tensor gathered(const Tensor& own) const { return device_.download(gather_(own)); }

  D device_;
  Tensor logits_;
  Index first_word_;
  Sampling sampling_;
  float sharpness_;
  Gather gather_;
  std::vector<float> largest_;
};

inline void require_valid(const Sampling& sampling) {
  require(sampling.temperature >= 0 && std::isfinite(sampling.temperature),
          "the temperature must be finite and not negative, got ", sampling.temperature);
  require(sampling.top_k >= 0, "top_k cannot be negative, got ", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must be from 0 to 1, got ",
          sampling.top_p);
}

/// i64 [rows, 1], or an Error if a row has no word. `dtype` is the model's.
inline Tensor checked_words(const std::vector<Index>& words, DType dtype) {
  const auto failed = std::ranges::find(words, -1);
  require<Error>(failed == words.end(), "the logits of row ", failed - words.begin(),
                 " are not finite",
                 dtype == DType::f16 ? "; f16 overflows easily, try bf16 or f32" : "");
  return from_values(words, {std::ssize(words), 1});
}

}  // namespace detail

/// i64 [rows, 1] on the host: a word for each row of f32 `logits` [rows, words], which are on
/// `device`. `positions` are those that the new tokens will have. A logit of -infinity rules a word
/// out. NaN or +infinity is an Error, whose advice depends on the `model_dtype`. Does not
/// communicate.
template <Device D>
Tensor choose_words(const D& device, const Tensor& logits, const Sampling& sampling,
                    const std::vector<Index>& positions, DType model_dtype = DType::f32) {
  detail::require_valid(sampling);
  detail::require_dims(logits, 2, "the logits", "[rows, words]");
  return detail::checked_words(
      detail::WordChooser(device, logits, 0, sampling, std::identity{}).choose(positions),
      model_dtype);
}

}  // namespace tpkit
