#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "tpkit/ops/indexing.hpp"
#include "tpkit/ops/linear.hpp"
#include "tpkit/partition/ranges.hpp"
#include "tpkit/quant/cutting.hpp"
#include "tpkit/runtime/rope.hpp"

// What a decoder works on inside: the real tokens of some sequences, end to end. All of it is on
// the host, and the same on every rank.

namespace tpkit::detail {

/// The new tokens of one sequence.
struct SequenceTokens {
  Index sequence = 0;  ///< Its number in a cache.
  std::vector<Index> ids{};
  std::vector<Index> positions{};
  Index rope_length = 0;  ///< The length by which a dynamic rope scales.
  Index outputs = 0;      ///< How many of the last tokens need logits.

  Index size() const { return std::ssize(ids); }
};

/// Throws unless there is at least one of the `ids`, and all are in the vocabulary.
inline void require_token_ids(std::span<const Index> ids, Index vocabulary, std::string_view name) {
  require(!ids.empty(), name, " must have at least one token");
  for (const Index id : ids)
    require(0 <= id && id < vocabulary, name, " cannot have ", id, ", since the vocabulary has ",
            vocabulary, " ids");
}

/// The `tokens` of the sequence at `index` in a list of `SequenceTokens`.
struct SequencePart {
  Index index;
  Range tokens;
};

/// The tokens of one pass through the model.
struct PackedBatch {
  std::vector<SequencePart> parts{};
  Ranges sequences{};  ///< Where each part lies among the tokens.
  std::vector<Index> ids{};
  std::vector<Index> positions{};
  std::vector<Index> rope_lengths{};  ///< One for each part.
  std::vector<Index> outputs{};       ///< The tokens that need logits, in order.
  std::vector<Index> owners{};        ///< The `SequencePart::index` of each of those.
  Shape shape{0, 1};                  ///< [batch, tokens]
  /// Set for a step that a graph may replay: how many of the last parts only repeat another.
  std::optional<Index> repeats{};

  /// Whether it is a decoding step: one token each of a few sequences.
  bool is_step() const {
    return !ids.empty() && ids.size() == parts.size() && std::ssize(ids) <= few_tokens;
  }

  /// This step with as many sequences as the smallest bucket that holds it, so that few graphs
  /// serve all steps. The shortest sequence is repeated, which changes no other's result.
  PackedBatch in_bucket() const {
    const Index count = std::ssize(ids);
    const Index unit = count > 64 ? 32 : count > 4 ? 8 : count > 2 ? 4 : 1;
    const Index shortest = std::ranges::min_element(positions) - positions.begin();
    PackedBatch filled = *this;
    filled.shape = {1, round_up(count, unit)};
    filled.repeats = filled.shape[1] - count;
    for (Index token = count; token < filled.shape[1]; ++token) {
      filled.parts.push_back(at(parts, shortest));
      filled.sequences.push_back({token, token + 1});
      filled.ids.push_back(at(ids, shortest));
      filled.positions.push_back(at(positions, shortest));
      filled.rope_lengths.push_back(at(rope_lengths, shortest));
    }
    return filled;
  }

  void add(std::span<const SequenceTokens> all, SequencePart part) {
    const SequenceTokens& from = at(all, part.index);
    const auto [start, stop] = part.tokens;
    const Index shift = std::ssize(ids) - start;
    parts.push_back(part);
    sequences.push_back(part.tokens.shifted(shift));
    rope_lengths.push_back(from.rope_length);
    ids.insert(ids.end(), from.ids.begin() + start, from.ids.begin() + stop);
    positions.insert(positions.end(), from.positions.begin() + start,
                     from.positions.begin() + stop);
    for (Index token = std::max(start, from.size() - from.outputs); token < stop; ++token)
      outputs.push_back(token + shift);
    owners.resize(outputs.size(), part.index);
    shape = {1, std::ssize(ids)};
  }

  /// Gives each sequence a batch item if all are equally long, which fused attention libraries
  /// need, and which lets a ring split each sequence evenly.
  void stack_if_even() {
    const auto differ = [](Range a, Range b) { return a.size() != b.size(); };
    if (!sequences.empty() && std::ranges::adjacent_find(sequences, differ) == sequences.end())
      shape = {std::ssize(sequences), sequences[0].size()};
  }

  /// One value for each token, as a host tensor of the batch's shape.
  Tensor table(const std::vector<Index>& values) const { return from_values(values, shape); }

  /// `AttentionMask::sequence_starts` on the host. Absent if each batch item is one sequence.
  Tensor sequence_starts() const {
    if (shape[0] == std::ssize(sequences)) return {};
    std::vector<Index> starts{0};
    for (const Range sequence : sequences) starts.push_back(sequence.stop);
    return from_values(starts);
  }

  /// The rotation of the tokens `held` in each batch item.
  template <Device D>
  Rotation rotation(const D& device, const Rope& rope, const Ranges& held) const {
    const Tensor all = table(positions);
    if (rope.scaling.growth == 0 || shape[0] != 1 || held.empty())
      return rope.rotation(device, select_rows(all, held, 1), parts.empty() ? 0 : rope_lengths[0]);
    Tensors cos;
    Tensors sin;
    for (const Range range : held) {
      for (std::size_t part = 0; part < parts.size(); ++part) {
        const Range both = intersect(range, sequences[part]);
        if (both.empty()) continue;
        const Rotation one = rope.rotation(device, all.slice(1, both), rope_lengths[part]);
        cos.push_back(one.cos);
        sin.push_back(one.sin);
      }
    }
    return {concatenate(device, cos, 0), concatenate(device, sin, 0), rope.pairing};
  }
};

/// Deals items of those `sizes` to one bin for each of the `weights`, so that the bins' totals are
/// in proportion: the largest goes first, to the bin that it fills least. Each bin lists its items'
/// indices in order.
inline std::vector<std::vector<Index>> deal(std::span<const Index> sizes,
                                            std::span<const double> weights) {
  std::vector<Index> order = indices_of(Ranges{{0, std::ssize(sizes)}});
  std::ranges::sort(order, {}, [&](Index i) { return std::pair(-at(sizes, i), i); });
  std::vector<std::vector<Index>> bins(weights.size());
  std::vector<double> loads(weights.size());
  for (const Index index : order) {
    const auto size = static_cast<double>(at(sizes, index));
    std::size_t best = 0;
    for (std::size_t bin = 1; bin < bins.size(); ++bin) {
      if ((loads[bin] + size) * weights[best] < (loads[best] + size) * weights[bin]) best = bin;
    }
    bins[best].push_back(index);
    loads[best] += size;
  }
  for (std::vector<Index>& bin : bins) std::ranges::sort(bin);
  return bins;
}

/// `deal` for the sequences `chosen` of `all`, by their tokens.
inline std::vector<std::vector<Index>> deal_by_tokens(std::span<const SequenceTokens> all,
                                                      std::span<const Index> chosen,
                                                      std::span<const double> weights) {
  std::vector<Index> sizes;
  for (const Index index : chosen) sizes.push_back(at(all, index).size());
  std::vector<std::vector<Index>> bins = deal(sizes, weights);
  for (std::vector<Index>& bin : bins) {
    for (Index& index : bin) index = at(chosen, index);
  }
  return bins;
}

/// `deal_by_tokens` for all the sequences.
inline std::vector<std::vector<Index>> deal_by_tokens(std::span<const SequenceTokens> all,
                                                      std::span<const double> weights) {
  return deal_by_tokens(all, indices_of(Ranges{{0, std::ssize(all)}}), weights);
}

inline Index tokens_in(std::span<const SequenceTokens> all, std::span<const Index> chosen) {
  Index tokens = 0;
  for (const Index index : chosen) tokens += at(all, index).size();
  return tokens;
}

/// The sequences `chosen` of `all`, whole, for a pass without a cache.
inline PackedBatch pack(std::span<const SequenceTokens> all, std::span<const Index> chosen) {
  PackedBatch batch;
  for (const Index index : chosen) batch.add(all, {index, {0, at(all, index).size()}});
  // `choose_tokens`, which picks some tokens for their logits, takes only one batch item.
  if (batch.outputs.empty() || batch.outputs.size() == batch.ids.size()) batch.stack_if_even();
  return batch;
}

/// The sequences `chosen` of `all`, in passes of at most `chunk` tokens. Only a sequence that is
/// longer than that is split.
inline std::vector<PackedBatch> pack_in_chunks(std::span<const SequenceTokens> all,
                                               std::span<const Index> chosen, Index chunk) {
  std::vector<PackedBatch> passes;
  for (const Index index : chosen) {
    const Index size = at(all, index).size();
    for (Index start = 0; start < size; start += chunk) {
      const Range tokens{start, start + std::min(chunk, size - start)};
      if (passes.empty() || tokens.size() > chunk - passes.back().shape.count())
        passes.emplace_back();
      passes.back().add(all, {index, tokens});
    }
  }
  return passes;
}

}  // namespace tpkit::detail
