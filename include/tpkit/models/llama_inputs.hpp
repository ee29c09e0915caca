#pragma once

#include <algorithm>
#include <limits>

#include "tpkit/models/llama_config.hpp"

namespace tpkit {

/// Whole host tensors of integers, [batch, tokens], the same on every rank.
struct LlamaInputs {
  Tensor input_ids{};
  Tensor attention_mask{};  ///< Optional: zero marks padding.
  Tensor position_ids{};    ///< Optional; [1, tokens] serves the whole batch.
  Tensor sequence_ids{};    ///< Optional, for packed rows: tokens see only those with their id.

  /// [batch, tokens]. Throws unless the inputs fit each other and the model.
  Shape checked_shape(const LlamaConfig& config) const {
    detail::require_dims(input_ids, 2, "input_ids", "[batch, tokens]");
    const Shape shape = input_ids.shape();
    detail::require(shape.count() > 0, "input_ids has shape ", shape, ", with no token in it");
    detail::checked_indices(input_ids, shape, {0, config.vocabulary}, "input_ids");
    constexpr Range int32{std::numeric_limits<std::int32_t>::min(),
                          std::numeric_limits<std::int32_t>::max()};
    if (attention_mask) {
      detail::require_shape(attention_mask, shape, "attention_mask");
      for (const double value : to_values<double>(attention_mask)) {
        detail::require(value == 0 || value == 1,
                        "attention_mask must hold zeros and ones, but has ", value);
      }
    }
    if (sequence_ids) detail::checked_indices(sequence_ids, shape, int32, "sequence_ids");
    if (position_ids) {
      const bool shared = position_ids.shape() == shape.with(0, 1);
      detail::checked_indices(position_ids, shared ? shape.with(0, 1) : shape, int32,
                              "position_ids");
    }
    return shape;
  }

  /// The same, and `labels` must be as many words, or negative.
  Shape checked_shape(const LlamaConfig& config, const Tensor& labels) const {
    const Shape shape = checked_shape(config);
    detail::checked_indices(labels, shape, {std::numeric_limits<Index>::min(), config.vocabulary},
                            "labels");
    return shape;
  }

  /// Views of some rows of the batch.
  LlamaInputs slice(Range rows) const {
    const auto cut = [&](const Tensor& x) {
      return x && x.size(0) == input_ids.size(0) ? x.slice(0, rows) : x;
    };
    return {cut(input_ids), cut(attention_mask), cut(position_ids), cut(sequence_ids)};
  }
};

namespace detail {

/// A per-token table with `count` more columns, of ones or else of each row's last entry.
inline Tensor continued(const Tensor& table, Index count, bool with_ones) {
  if (!table) return table;
  const Index length = table.size(1);
  Tensor longer = host_tensor({table.size(0), length + count}, DType::i32);
  host_copy(longer.slice(1, {0, length}), table);
  const Rows<std::int32_t> rows(longer);
  for (Index row = 0; row < table.size(0); ++row)
    std::fill_n(rows[row] + length, count, with_ones ? 1 : rows[row][length - 1]);
  return longer;
}

inline Tensor unmasked_before(const LlamaInputs& inputs) {
  const Index length = inputs.input_ids.size(1);
  if (!inputs.attention_mask) return from_values(indices_of(Ranges{{0, length}}), {1, length});
  Tensor positions = host_clone(inputs.attention_mask, DType::i64);
  const Rows<Index> rows(positions);
  for (Index row = 0; row < positions.size(0); ++row) {
    Index seen = 0;
    for (Index i = 0; i < length; ++i) rows[row][i] = rows[row][i] != 0 ? seen++ : 0;
  }
  return positions;
}

}  // namespace detail
}  // namespace tpkit
