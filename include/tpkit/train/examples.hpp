#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/quant/matrix.hpp"

namespace tpkit {

/// Rows of tokens to train or validate a language model on: host tensors of integers,
/// [rows, tokens], the same on every rank.
struct Examples {
  Tensor input_ids{};       ///< Each token's number in the vocabulary.
  Tensor attention_mask{};  ///< Optional: zero marks padding.
  Tensor position_ids{};    ///< Optional: each token's position. [1, tokens] serves all rows.
  Tensor sequence_ids{};    ///< Optional, for packed rows: a token sees only those with its id.
  Tensor labels{};          ///< Position i is to predict label i + 1, unless that is negative.

  /// Picks out the `tensors` that have the members' names. Without `labels`, the labels are the
  /// `input_ids`, with -100 where the mask is zero. Throws an InvalidArgument if the shapes differ,
  /// and leaves checking the values to the model.
  static Examples from(const TensorMap& tensors) {
    detail::require(tensors.contains("input_ids"), "the input input_ids is missing");
    const Tensor& ids = tensors.at("input_ids");
    detail::require_dims(ids, 2, "input_ids", "[batch, tokens]");
    detail::require(!ids.empty(), "input_ids has shape ", ids.shape(), ", with no token in it");
    const auto find = [&](const char* name, bool may_be_shared = false) {
      if (!tensors.contains(name)) return Tensor{};
      const Tensor& found = tensors.at(name);
      if (!may_be_shared || found.shape() != ids.shape().with(0, 1))
        detail::require_shape(found, ids.shape(), name);
      return found;
    };
    Examples examples{ids, find("attention_mask"), find("position_ids", true), find("sequence_ids"),
                      find("labels")};
    if (!examples.labels) examples.labels = examples.unmasked_ids();
    return examples;
  }

  /// How many examples there are.
  Index rows() const { return input_ids.size(0); }
  /// The length of every row, with its padding.
  Index tokens() const { return input_ids.size(1); }

  /// The `chosen` rows, in that order, as `RowOrder::next` gives them for a batch.
  Examples select(const Ranges& chosen) const {
    const auto of = [&](const Tensor& x) {
      return x && x.size(0) == rows() ? detail::select_rows(x, chosen) : x;
    };
    return {of(input_ids), of(attention_mask), of(position_ids), of(sequence_ids), of(labels)};
  }

  /// How many labels the loss is a mean over: those that are not negative, after each row's first.
  Index counted_labels() const {
    return std::ranges::count_if(to_values<Index>(labels.slice(1, {1, tokens()})),
                                 [](Index label) { return label >= 0; });
  }

 private:
  Tensor unmasked_ids() const {
    if (!attention_mask) return input_ids;
    const Tensor ids = host_clone(input_ids, DType::i64);
    Index* id = ids.data<Index>();
    for (const float attended : to_values<float>(attention_mask)) {
      if (attended == 0) *id = -100;
      ++id;
    }
    return ids;
  }
};

/// The mean loss over all the counted labels of `examples`, or zero if none counts. It calls `loss`
/// on `batch` rows at a time, and the result does not depend on that size. `loss` returns the mean
/// over the labels of its rows, as a model's `loss` does.
inline double mean_loss(const Examples& examples, Index batch,
                        const std::function<float(const Examples&)>& loss) {
  detail::require(batch >= 1, "a batch needs at least one row, got ", batch);
  double sum = 0;
  double counted = 0;
  for (Index start = 0; start < examples.rows(); start += batch) {
    const Examples some = examples.select({{start, std::min(start + batch, examples.rows())}});
    const auto weight = static_cast<double>(some.counted_labels());
    if (weight > 0) sum += weight * loss(some);
    counted += weight;
  }
  return counted > 0 ? sum / counted : 0;
}

}  // namespace tpkit
