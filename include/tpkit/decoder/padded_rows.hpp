#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "tpkit/decoder/decoder_inputs.hpp"
#include "tpkit/decoder/packed_batch.hpp"

// From a rectangle of padded, and perhaps packed, rows to the sequences in it.

namespace tpkit::detail {

/// The sequences that have tokens in some `DecoderInputs`.
struct StrippedInputs {
  Shape shape;  ///< Of the inputs.
  std::vector<SequenceTokens> sequences{};
  /// For each sequence, where its tokens were: the row times the inputs' width, plus the column.
  std::vector<std::vector<Index>> places{};
  std::vector<Index> keys{};  ///< For each sequence, its sequence id within its row.
  std::vector<Index> last{};  ///< For each row, the sequence of its last token, or -1.

  /// For each sequence, what each token is to predict: the label of the sequence's next token, or
  /// -1 for its last. `labels` are shaped like the inputs.
  std::vector<std::vector<Index>> targets(const Tensor& labels) const {
    const std::vector<Index> values = to_values<Index>(labels);
    std::vector<std::vector<Index>> all;
    for (const std::vector<Index>& tokens : places) {
      std::vector<Index>& next = all.emplace_back(tokens.size(), -1);
      for (std::size_t i = 1; i < tokens.size(); ++i) next[i - 1] = at(values, tokens[i]);
    }
    return all;
  }
};

/// How many of the `targets` count for the loss.
inline Index counted(const std::vector<std::vector<Index>>& targets) {
  Index count = 0;
  for (const std::vector<Index>& labels : targets)
    count += std::ranges::count_if(labels, [](Index label) { return label >= 0; });
  return count;
}

/// Remembers which column and position each sequence's tokens had, in rows that grow together.
/// Sequences are numbered in the order in which they appear.
class PaddedRows {
 public:
  struct Tokens {
    std::vector<Index> columns;
    std::vector<Index> positions;
  };

  Index length() const { return length_; }
  /// Each row's last sequence, or -1 if the row has only padding.
  const std::vector<Index>& last() const { return last_; }
  const std::vector<Tokens>& sequences() const { return sequences_; }

  /// The sequences of checked `inputs`, which follow the tokens so far. By default a token's
  /// position follows that of its sequence's last token. Without `sequence_ids`, a token continues
  /// the sequence of the one before, unless its position fails to increase.
  StrippedInputs strip(const DecoderInputs& inputs) const {
    StrippedInputs found{inputs.input_ids.shape()};
    require(length_ == 0 || found.shape[0] == std::ssize(last_), "input_ids has ", found.shape[0],
            " rows, but the cache holds ", last_.size());
    Index unused = std::ssize(sequences_);
    for (Index row = 0; row < found.shape[0]; ++row) strip_row(inputs, row, unused, found);
    // As in transformers, a dynamic rope scales all rows by the largest position of any.
    Index end = std::numeric_limits<Index>::min();
    for (const SequenceTokens& tokens : found.sequences)
      end = std::max(end, std::ranges::max(tokens.positions) + 1);
    for (SequenceTokens& tokens : found.sequences) tokens.rope_length = end;
    return found;
  }

  /// Adds what `strip` has just found.
  void append(const StrippedInputs& found) {
    const Index width = found.shape[1];
    last_.resize(found.last.size(), -1);
    for (std::size_t i = 0; i < found.sequences.size(); ++i) {
      const SequenceTokens& tokens = found.sequences[i];
      if (tokens.sequence == std::ssize(sequences_)) {
        names_.emplace_back(found.places[i][0] / width, found.keys[i]);
        numbers_[names_.back()] = tokens.sequence;
        sequences_.emplace_back();
      }
      auto& [columns, positions] = at(sequences_, tokens.sequence);
      for (const Index place : found.places[i]) columns.push_back(length_ + place % width);
      positions.insert(positions.end(), tokens.positions.begin(), tokens.positions.end());
    }
    for (std::size_t row = 0; row < last_.size(); ++row) {
      if (found.last[row] >= 0) last_[row] = at(found.sequences, found.last[row]).sequence;
    }
    length_ += width;
  }

  /// Forgets the columns from `length` on.
  void truncate(Index length) {
    if (length == 0) *this = {};
    length_ = length;
    std::ranges::fill(last_, -1);
    for (Index number = 0; number < std::ssize(sequences_); ++number) {
      auto& [columns, positions] = at(sequences_, number);
      columns.erase(std::ranges::lower_bound(columns, length), columns.end());
      positions.resize(columns.size());
      Index& last = at(last_, at(names_, number).first);
      if (!columns.empty() && (last < 0 || at(sequences_, last).columns.back() < columns.back()))
        last = number;
    }
  }

 private:
  using Name = std::pair<Index, Index>;  // A row, and a sequence id.

  /// `unused` is the number for the next new sequence.
  void strip_row(const DecoderInputs& inputs, Index row, Index& unused,
                 StrippedInputs& found) const {
    const auto given = [&](const Tensor& input) {
      return input ? to_values<Index>(input.select(0, row % input.size(0))) : std::vector<Index>();
    };
    const std::vector<Index> ids = given(inputs.input_ids);
    const std::vector<Index> mask = given(inputs.attention_mask);
    const std::vector<Index> positions = given(inputs.position_ids);
    const std::vector<Index> keys = given(inputs.sequence_ids);

    const Index before = length_ > 0 ? at(last_, row) : -1;
    Index key = before < 0 ? 0 : at(names_, before).second;
    Index next = before < 0 ? std::numeric_limits<Index>::min() : next_position(before);
    std::map<Index, Index> by_key;
    Index& last = found.last.emplace_back(-1);
    for (std::size_t column = 0; column < ids.size(); ++column) {
      if (!mask.empty() && mask[column] == 0) continue;
      const bool restarts = !positions.empty() && positions[column] < next;
      key = !keys.empty() ? keys[column] : key + (restarts ? 1 : 0);
      const auto [entry, is_new] = by_key.try_emplace(key, std::ssize(found.sequences));
      if (is_new) {
        const auto known = numbers_.find({row, key});
        found.sequences.push_back({known == numbers_.end() ? unused++ : known->second});
        found.places.emplace_back();
        found.keys.push_back(key);
      }
      SequenceTokens& tokens = at(found.sequences, last = entry->second);
      tokens.positions.push_back(!positions.empty() ? positions[column]
                                 : is_new           ? next_position(tokens.sequence)
                                                    : tokens.positions.back() + 1);
      tokens.ids.push_back(ids[column]);
      at(found.places, last).push_back(row * std::ssize(ids) + static_cast<Index>(column));
      next = tokens.positions.back() + 1;
    }
  }

  Index next_position(Index sequence) const {
    if (sequence >= std::ssize(sequences_) || at(sequences_, sequence).positions.empty()) return 0;
    return at(sequences_, sequence).positions.back() + 1;
  }

  std::vector<Tokens> sequences_;
  std::vector<Name> names_;
  std::map<Name, Index> numbers_;
  std::vector<Index> last_;
  Index length_ = 0;
};

}  // namespace tpkit::detail
