#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "tpkit/decoder/decoder.hpp"
#include "tpkit/decoder/generation_config.hpp"

namespace tpkit {

/// How `generate` samples and when it stops. All but the callbacks must be equal on all ranks.
struct GenerateOptions {
  Index count = 0;      ///< The maximum number of new tokens per batch item.
  Sampling sampling{};  ///< Greedy decoding by default.
  EndIds end{};         ///< The end-of-sequence ids. With none, each item gets `count` tokens.
  /// If set, called with each step's new token ids, i64 [batch, 1] on the host.
  std::function<void(const Tensor& ids)> on_step{};
  /// If set, called with the logits of all the prompt's tokens, which are otherwise not computed.
  /// It must be set on all ranks or none.
  std::function<void(const Tensor& logits)> on_prompt_logits{};
  Progress progress{};  ///< Counts the steps, out of `count`.
};

/// Continues each batch item of `prompt`, which may be padded on either side. Returns the new token
/// ids, i64 [batch, steps] on the host, including each item's end-of-sequence id. Stops once all
/// items have ended. All ranks must call it.
template <Communicator Comm>
Tensor generate(const Decoder<Comm>& model, const DecoderInputs& prompt,
                const GenerateOptions& options) {
  const Index batch = prompt.checked_shape(model.spec())[0];
  detail::require(options.count >= 0, "cannot generate ", options.count, " tokens");
  detail::require_valid(options.sampling);
  for (Index row = 0; prompt.attention_mask && row < batch; ++row) {
    detail::require(
        std::ranges::count(to_values<Index>(prompt.attention_mask.select(0, row)), 1) > 0, "row ",
        row, " of the prompt is all padding, so there is nothing to continue");
  }
  DecoderCache cache = model.cache();
  const auto first_ids = [&] {
    if (!options.on_prompt_logits) return model.next(prompt, cache, options.sampling);
    const Tensor logits = model.forward(prompt, cache);
    options.on_prompt_logits(logits);
    if (prompt.ends_in_padding()) {  // Prefill again: `next` moves right padding to the left.
      cache.truncate(0);
      return model.next(prompt, cache, options.sampling);
    }
    return choose_words(model.mesh().device(), logits.select(1, logits.size(1) - 1),
                        options.sampling, cache.next_positions(), model.dtype(), cache.token_ids());
  };

  std::vector<Index> written;
  std::vector<bool> ended(detail::to_size(batch));
  Tensor ids;
  for (Index step = 0; step < options.count && std::ranges::count(ended, false) > 0; ++step) {
    ids = step == 0 ? first_ids()
                    : model.next({.input_ids = ids,
                                  .position_ids = from_values(cache.next_positions(), {batch, 1})},
                                 cache, options.sampling);
    std::vector<Index> column = to_values<Index>(ids);
    for (std::size_t row = 0; row < column.size(); ++row) {
      if (ended[row]) column[row] = options.end.padding;
      ended[row] = ended[row] || options.end.contains(column[row]);
    }
    written.insert(written.end(), column.begin(), column.end());
    if (options.on_step) options.on_step(from_values(column, {batch, 1}));
    detail::report(options.progress, step + 1, options.count);
  }
  return host_clone(from_values(written, {std::ssize(written) / batch, batch}).transpose(0, 1),
                    DType::i64);
}

}  // namespace tpkit
