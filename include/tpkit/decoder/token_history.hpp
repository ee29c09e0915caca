#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "tpkit/decoder/decoder_inputs.hpp"

namespace tpkit::detail {

/// A decoder's inputs with all defaults filled in. The mask and the sequence ids cover the cached
/// tokens as well as the new ones, and each is absent if it would mask nothing.
struct ResolvedInputs : DecoderInputs {
  Index length = 0;  ///< One more than the largest position.
};

/// The id, position, mask and sequence of each token that a decoder has read, on the host.
class TokenHistory {
 public:
  /// `positions` is the range of position ids that the model accepts.
  explicit TokenHistory(Range positions = {std::numeric_limits<Index>::min(),
                                           std::numeric_limits<Index>::max()})
      : valid_(positions) {}

  Index length() const { return rows_.empty() ? 0 : std::ssize(rows_[0]); }

  /// For each batch item, the position that follows its last non-padding token.
  std::vector<Index> next_positions() const {
    std::vector<Index> next;
    for (const Row& row : rows_) {
      const Token* last = last_attended(row);
      next.push_back(last ? last->position + 1 : 0);
    }
    return next;
  }

  /// For each batch item, the token ids of its last sequence, without padding.
  std::vector<std::vector<Index>> token_ids() const {
    std::vector<std::vector<Index>> all;
    for (const Row& row : rows_) {
      std::vector<Index>& ids = all.emplace_back();
      const Token* last = last_attended(row);
      for (const Token& token : row) {
        if (token.attended != 0 && token.sequence == last->sequence) ids.push_back(token.id);
      }
    }
    return all;
  }

  /// Appends inputs that have been checked. By default a token's position follows that of the last
  /// unmasked token in its batch item. A token continues that token's sequence unless the position
  /// fails to increase. If this throws, nothing has changed.
  ResolvedInputs extend(const DecoderInputs& inputs) {
    const Index batch = inputs.input_ids.size(0);
    const Index start = length();
    require(start == 0 || batch == std::ssize(rows_), "input_ids has ", batch,
            " rows, but the cache holds ", rows_.size());
    std::vector<Row> added;
    for (Index row = 0; row < batch; ++row)
      added.push_back(tokens_of(inputs, row, start > 0 ? last_attended(at(rows_, row)) : nullptr));

    rows_.resize(to_size(batch));
    Index end = std::numeric_limits<Index>::min();
    for (Index row = 0; row < batch; ++row) {
      for (const Token& token : at(added, row)) {
        at(rows_, row).push_back(token);
        masked_ = masked_ || token.attended == 0;
        packed_ = packed_ || token.sequence != at(rows_, row)[0].sequence;
        end = std::max(end, token.position + 1);
      }
    }
    return {
        DecoderInputs{inputs.input_ids, masked_ ? table(&Token::attended) : Tensor{},
                      table(&Token::position, start), packed_ ? table(&Token::sequence) : Tensor{}},
        end};
  }

  void truncate(Index length) {
    if (length == 0) *this = TokenHistory(valid_);
    for (Row& row : rows_) row.resize(to_size(length));
  }

 private:
  struct Token {
    Index id;
    Index attended;  // One, or zero for padding.
    Index position;
    Index sequence;
  };
  using Row = std::vector<Token>;

  static const Token* last_attended(const Row& row) {
    const auto found =
        std::find_if(row.rbegin(), row.rend(), [](const Token& t) { return t.attended != 0; });
    return found == row.rend() ? nullptr : &*found;
  }

  /// The new tokens of batch item `row`. `before` is its last unmasked token so far, or null.
  Row tokens_of(const DecoderInputs& inputs, Index row, const Token* before) const {
    const auto given = [&](const Tensor& input) {
      return input ? to_values<Index>(input.select(0, row % input.size(0))) : std::vector<Index>();
    };
    const std::vector<Index> ids = given(inputs.input_ids);
    const std::vector<Index> mask = given(inputs.attention_mask);
    const std::vector<Index> positions = given(inputs.position_ids);
    const std::vector<Index> sequences = given(inputs.sequence_ids);
    Row tokens(ids.size());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      Token& token = tokens[i] = {ids[i], mask.empty() ? 1 : mask[i], 0, 0};
      // As in transformers' generate, padding is at position 0.
      const bool follows = before != nullptr && token.attended != 0;
      token.position = !positions.empty() ? positions[i] : follows ? before->position + 1 : 0;
      require(valid_.contains(token.position), "a token is at position ", token.position,
              ", but the model has the positions ", valid_);
      const bool restarts = follows && token.position <= before->position;
      token.sequence = !sequences.empty() ? sequences[i]
                       : before           ? before->sequence + (restarts ? 1 : 0)
                                          : 0;
      if (token.attended != 0) before = &token;
    }
    return tokens;
  }

  /// i64 [batch, tokens]: one member of each token from number `first` on.
  Tensor table(Index Token::* member, Index first = 0) const {
    Tensor all = host_tensor({std::ssize(rows_), length() - first}, DType::i64);
    Index* next = all.data<Index>();
    for (const Row& row : rows_) {
      for (Index i = first; i < length(); ++i) *next++ = at(row, i).*member;
    }
    return all;
  }

  Range valid_;
  std::vector<Row> rows_;
  bool masked_ = false;
  bool packed_ = false;
};

/// A copy of `labels` in i64, with -100 for the first token of each packed sequence. The token
/// before that one belongs to another sequence, and must not be trained to predict it.
inline Tensor within_sequences(const Tensor& labels, const ResolvedInputs& inputs) {
  Tensor kept = host_clone(labels, DType::i64);
  if (!inputs.sequence_ids) return kept;
  const std::vector<Index> sequences = to_values<Index>(inputs.sequence_ids);
  for (Index i = 1; i < kept.count(); ++i) {
    if (at(sequences, i) != at(sequences, i - 1)) kept.data<Index>()[i] = -100;
  }
  return kept;
}

/// `inputs` with each batch item's right padding moved to the left, so that none ends in padding.
inline DecoderInputs padded_on_the_left(const DecoderInputs& inputs) {
  if (!inputs.ends_in_padding()) return inputs;
  const Shape& shape = inputs.input_ids.shape();
  DecoderInputs moved = inputs;
  for (const auto& [name, member, optional] : DecoderInputs::names()) {
    const Tensor& given = inputs.*member;
    if (!given) continue;
    moved.*member = host_tensor(shape, DType::i64);
    for (Index row = 0; row < shape[0]; ++row) {
      const std::vector<Index> mask = to_values<Index>(inputs.attention_mask.select(0, row));
      const Index padding = std::find(mask.rbegin(), mask.rend(), 1) - mask.rbegin();
      const std::vector<Index> values = to_values<Index>(given.select(0, row % given.size(0)));
      std::ranges::rotate_copy(values, values.end() - padding,
                               (moved.*member).data<Index>() + row * shape[1]);
    }
  }
  return moved;
}

}  // namespace tpkit::detail
