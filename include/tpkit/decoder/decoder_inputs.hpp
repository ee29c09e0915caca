#pragma once

#include <algorithm>
#include <limits>

#include "tpkit/core/random.hpp"
#include "tpkit/runtime/input_checks.hpp"
#include "tpkit/runtime/named_inputs.hpp"

namespace tpkit {

/// What a `Decoder` reads: whole host tensors of integers, [batch, tokens], the same on every rank.
struct DecoderInputs {
  Tensor input_ids{};       ///< The token ids, each below the size of the vocabulary.
  Tensor attention_mask{};  ///< Optional: one for a token, and zero for padding, which counts as
                            ///< absent.
  /// Optional: each token's position; [1, tokens] is broadcast over the batch. Without
  /// `sequence_ids`, a position that does not increase starts a new packed sequence. The positions
  /// of padding are ignored for that.
  Tensor position_ids{};
  Tensor sequence_ids{};  ///< Optional, for packing: tokens attend only within one sequence id.

  /// The members by their names in a file, for `inputs_from`.
  static InputNames<DecoderInputs> names() {
    return {{"input_ids", &DecoderInputs::input_ids},
            {"attention_mask", &DecoderInputs::attention_mask, true},
            {"position_ids", &DecoderInputs::position_ids, true},
            {"sequence_ids", &DecoderInputs::sequence_ids, true}};
  }

  /// One sequence of random token ids. `model` is a spec or a config with a `vocabulary`.
  static DecoderInputs random(const auto& model, Index tokens, std::uint64_t seed) {
    const Index vocabulary = model.vocabulary;
    return {Random(seed).integers({1, tokens}, {0, vocabulary})};
  }

  /// Returns [batch, tokens]. Throws an InvalidArgument unless the inputs fit each other and the
  /// `vocabulary` of `model`, which is a spec or a config.
  Shape checked_shape(const auto& model) const { return checked_for(model.vocabulary); }
  /// The sequence length, padding included, after the checks of `checked_shape`.
  Index checked_tokens(const auto& model) const { return checked_shape(model)[1]; }

  /// Returns [batch, tokens], after checking the inputs and also `labels`: host integers of that
  /// shape, each a token id or negative.
  Shape checked_shape(const auto& model, const Tensor& labels) const {
    const Shape shape = checked_shape(model);
    checked_indices(labels, shape, {std::numeric_limits<Index>::min(), model.vocabulary}, "labels");
    return shape;
  }

  /// How many tokens there are besides the padding.
  Index real_tokens() const {
    if (!attention_mask) return input_ids.count();
    return input_ids.count() - std::ranges::count(to_values<Index>(attention_mask), 0);
  }

  /// Views of the batch items in the range `rows`.
  DecoderInputs slice(Range rows) const {
    const auto cut = [&](const Tensor& x) {
      return x && x.size(0) == input_ids.size(0) ? x.slice(0, rows) : x;
    };
    return {cut(input_ids), cut(attention_mask), cut(position_ids), cut(sequence_ids)};
  }

 private:
  Shape checked_for(Index vocabulary) const {
    detail::require_dims(input_ids, 2, "input_ids", "[batch, tokens]");
    const Shape shape = input_ids.shape();
    detail::require(shape.count() > 0, "input_ids has shape ", shape, ", with no token in it");
    checked_indices(input_ids, shape, {0, vocabulary}, "input_ids");
    constexpr Range int32{std::numeric_limits<std::int32_t>::min(),
                          std::numeric_limits<std::int32_t>::max()};
    if (attention_mask) {
      detail::require_shape(attention_mask, shape, "attention_mask");
      for (const double value : to_values<double>(attention_mask)) {
        detail::require(value == 0 || value == 1,
                        "attention_mask must hold zeros and ones, but has ", value);
      }
    }
    if (sequence_ids) checked_indices(sequence_ids, shape, int32, "sequence_ids");
    if (position_ids) {
      const bool shared = position_ids.shape() == shape.with(0, 1);
      checked_indices(position_ids, shared ? shape.with(0, 1) : shape, int32, "position_ids");
    }
    return shape;
  }
};

}  // namespace tpkit
