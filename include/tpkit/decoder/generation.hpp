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

/// Continues each batch item of `prompt`, which may be padded anywhere. Returns the new token
/// ids, i64 [batch, steps] on the host, including each item's end-of-sequence id. Stops once all
/// items have ended. All ranks must call it.
template <Communicator Comm>
Tensor generate(const Decoder<Comm>& model, const DecoderInputs& prompt,
                const GenerateOptions& options) {
  const Index batch = prompt.checked_shape(model.spec())[0];
  detail::require(options.count >= 0, "cannot generate ", options.count, " tokens");
  detail::require_valid(options.sampling);
  const Index width = prompt.input_ids.size(1);
  std::vector<Index> last_tokens;  // Counted over all rows.
  for (Index row = 0; row < batch; ++row) {
    const std::vector<Index> mask = prompt.attention_mask
                                        ? to_values<Index>(prompt.attention_mask.select(0, row))
                                        : std::vector<Index>{1};
    const auto last = std::find(mask.rbegin(), mask.rend(), 1);
    detail::require(last != mask.rend(), "row ", row,
                    " of the prompt is all padding, so there is nothing to continue");
    last_tokens.push_back((row + 1) * width - 1 - (last - mask.rbegin()));
  }
  DecoderCache cache = model.cache();
  const auto first_ids = [&] {
    if (!options.on_prompt_logits) return model.next(prompt, cache, options.sampling);
    const auto& device = model.mesh().device();
    const Tensor logits = model.forward(prompt, cache);
    options.on_prompt_logits(logits);
    return choose_words(
        device, take_rows(device, logits.flatten(0, 1), upload(device, from_values(last_tokens))),
        options.sampling, cache.next_positions(), model.dtype(), cache.token_ids());
  };

  std::vector<Index> written;
  std::vector<Index> going(detail::to_size(batch), 1);  // A row that has ended is padding.
  Tensor ids;
  for (Index step = 0; step < options.count && std::ranges::count(going, 1) > 0; ++step) {
    ids = step == 0 ? first_ids()
                    : model.next({ids, from_values(going, {batch, 1})}, cache, options.sampling);
    std::vector<Index> column = to_values<Index>(ids);
    for (std::size_t row = 0; row < column.size(); ++row) {
      if (going[row] == 0) column[row] = options.end.padding;
      if (options.end.contains(column[row])) going[row] = 0;
    }
    written.insert(written.end(), column.begin(), column.end());
    if (options.on_step) options.on_step(from_values(column, {batch, 1}));
    detail::report(options.progress, step + 1, options.count);
  }
  return host_clone(from_values(written, {std::ssize(written) / batch, batch}).transpose(0, 1),
                    DType::i64);
}

}  // namespace tpkit
