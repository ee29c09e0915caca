#pragma once

#include <algorithm>
#include <functional>

#include "tpkit/decoder/padded_rows.hpp"
#include "tpkit/quant/cutting.hpp"

namespace tpkit {

/// Tokenised examples to train or validate a language model on: host tensors of integers, [rows,
/// tokens], with one example per row, the same on every rank.
struct Examples {
  Tensor input_ids{};       ///< The token ids.
  Tensor attention_mask{};  ///< Optional: zero marks padding.
  Tensor position_ids{};    ///< Optional: each token's position. [1, tokens] is broadcast.
  Tensor sequence_ids{};    ///< Optional, for packing: tokens attend only within one sequence id.
  Tensor labels{};          ///< Each token is to predict the next one's label, unless negative.

  /// Copies the `tensors` that have the members' names, so that the examples no longer depend on
  /// their file. Without `labels`, the labels are the `input_ids`, with -100 where the mask is
  /// zero. Throws an InvalidArgument if a name
  /// is unknown or the shapes differ, and leaves checking the values to the model.
  static Examples from(const TensorMap& tensors) {
    const auto inputs = inputs_from<DecoderInputs>(tensors);
    const Tensor& ids = inputs.input_ids;
    detail::require_dims(ids, 2, "input_ids", "[batch, tokens]");
    detail::require(!ids.empty(), "input_ids has shape ", ids.shape(), ", with no token in it");
    const auto copy = [&](const char* name, bool may_be_shared = false) {
      if (!tensors.contains(name)) return Tensor{};
      const Tensor& found = tensors.at(name);
      if (!may_be_shared || found.shape() != ids.shape().with(0, 1))
        detail::require_shape(found, ids.shape(), name);
      return host_clone(found, found.dtype());
    };
    Examples examples{copy("input_ids"), copy("attention_mask"), copy("position_ids", true),
                      copy("sequence_ids"), copy("labels")};
    if (!examples.labels) examples.labels = examples.unmasked_ids();
    return examples;
  }

  /// The members that are present, by name.
  TensorMap tensors() const {
    TensorMap all{{"input_ids", input_ids},
                  {"attention_mask", attention_mask},
                  {"position_ids", position_ids},
                  {"sequence_ids", sequence_ids},
                  {"labels", labels}};
    std::erase_if(all, [](const auto& named) { return !named.second; });
    return all;
  }

  /// The examples as a decoder takes them.
  DecoderInputs inputs() const { return {input_ids, attention_mask, position_ids, sequence_ids}; }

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

  /// The number of labels that the loss averages over: the non-negative ones of the tokens after
  /// each sequence's first. Goes row by row, since a data set may be large.
  Index counted_labels() const {
    Index count = 0;
    for (Index row = 0; row < rows(); ++row) {
      const Range one{row, row + 1};
      count += detail::counted(
          detail::PaddedRows().strip(inputs().slice(one)).targets(labels.slice(0, one)));
    }
    return count;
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
