#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "tpkit/model/decoder_inputs.hpp"

namespace tpkit::detail {

/// A decoder's inputs with no default left to apply. A mask or sequence ids that would hide nothing
/// are absent. Those two also cover the tokens that came before.
struct ResolvedInputs : DecoderInputs {
  Index length = 0;  ///< All positions lie below it.
};

/// The position, mask and sequence of each token that a decoder has read, on the host.
class TokenHistory {
 public:
  /// `positions` are those that the model can take.
  explicit TokenHistory(Range positions) : valid_(positions) {}

  Index length() const { return batch_ == 0 ? 0 : std::ssize(positions_) / batch_; }

  std::vector<Index> next_positions() const {
    std::vector<Index> next(positions_.end() - batch_, positions_.end());
    for (Index& position : next) ++position;
    return next;
  }

  /// Adds checked inputs. By default a token takes the position after the last unmasked one of its
  /// row, and that row's latest sequence. If it throws, nothing has changed.
  ResolvedInputs extend(const DecoderInputs& inputs) {
    const Index batch = inputs.input_ids.size(0);
    const Index start = length();
    require(start == 0 || batch == batch_, "input_ids has ", batch, " rows, but the cache holds ",
            batch_);
    const Shape by_token{inputs.input_ids.size(1), batch};
    const std::vector<Index> seen = table(inputs.attention_mask, by_token, 1);
    const std::vector<Index> positions =
        inputs.position_ids ? table(inputs.position_ids, by_token, 0) : counted_on(seen, batch);
    for (const Index position : positions) {
      require(valid_.contains(position), "a token is at position ", position,
              ", but the model has the positions ", valid_);
    }

    batch_ = batch;
    told_ = told_ || inputs.attention_mask || inputs.sequence_ids;
    const std::vector<Index> sequences = table(inputs.sequence_ids, by_token, 0);
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const Index before = std::ssize(positions_) - batch;
      Index sequence = sequences[i];
      if (before >= 0 && !inputs.sequence_ids)
        sequence = at(sequences_, before) + (!told_ && positions[i] <= at(positions_, before));
      masked_ = masked_ || seen[i] == 0;
      packed_ = packed_ || (before >= 0 && sequence != at(sequences_, before));
      positions_.push_back(positions[i]);
      seen_.push_back(seen[i]);
      sequences_.push_back(sequence);
    }
    return {DecoderInputs{inputs.input_ids, masked_ ? rows_of(seen_) : Tensor{}, rows_of(positions),
                          packed_ ? rows_of(sequences_) : Tensor{}},
            *std::ranges::max_element(positions) + 1};
  }

  void truncate(Index length) {
    if (length == 0) *this = TokenHistory(valid_);
    for (std::vector<Index>* values : {&positions_, &seen_, &sequences_})
      values->resize(to_size(length * batch_));
  }

 private:
  /// An optional input of [1 or batch, tokens], token by token.
  static std::vector<Index> table(const Tensor& input, const Shape& by_token, Index otherwise) {
    std::vector<Index> values(to_size(by_token.count()), otherwise);
    for (Index row = 0; input && row < by_token[1]; ++row) {
      host_copy(Tensor::borrow(values.data(), by_token).select(1, row),
                input.select(0, row % input.size(0)));
    }
    return values;
  }

  /// As in transformers' generate, padding is at position 0.
  std::vector<Index> counted_on(const std::vector<Index>& seen, Index batch) const {
    std::vector<Index> positions(seen.size());
    for (Index row = 0; row < batch; ++row) {
      Index last = std::ssize(seen_) - batch + row;
      while (last >= 0 && at(seen_, last) == 0) last -= batch;
      Index next = last < 0 ? 0 : at(positions_, last) + 1;
      for (Index i = row; i < std::ssize(seen); i += batch)
        at(positions, i) = at(seen, i) != 0 ? next++ : 0;
    }
    return positions;
  }

  Tensor rows_of(const std::vector<Index>& values) const {
    return from_values(values, {std::ssize(values) / batch_, batch_}).transpose(0, 1);
  }

  Range valid_;
  Index batch_ = 0;
  // Each is [tokens, batch], so that it grows and shrinks at its end.
  std::vector<Index> positions_;
  std::vector<Index> seen_;
  std::vector<Index> sequences_;
  bool told_ = false;  // Whether a mask or sequence ids were given, so that positions mark nothing.
  bool masked_ = false;
  bool packed_ = false;
};

}  // namespace tpkit::detail
