#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "tpkit/model/decoder.hpp"

namespace tpkit {

/// The words that end a reply.
struct EndIds {
  std::vector<Index> ids{};  ///< Any one of these ends a row. Usually `eos_token_id`.
  Index padding = 0;         ///< The word that fills a row that has ended while others go on.

  /// Reads `eos_token_id` and `pad_token_id` from the generation_config.json beside the weights, or
  /// else from the model's config. With no padding id, the first end id pads.
  static EndIds read(const Checkpoint& checkpoint) {
    const Path path = checkpoint.files().empty()
                          ? Path()
                          : checkpoint.files()[0].parent_path() / "generation_config.json";
    const Config own = detail::is_present(path) ? Config::read(path) : Config{};
    const auto giving = [&](const char* key) { return own.has(key) ? own : checkpoint.config(); };
    EndIds end{giving("eos_token_id").sizes("eos_token_id", 0)};
    end.padding = giving("pad_token_id").size("pad_token_id", -1).value_or(-1);
    if (end.padding < 0) end.padding = end.ids.empty() ? 0 : end.ids[0];
    return end;
  }

  /// Whether the word `id` ends a reply.
  bool contains(Index id) const { return std::ranges::count(ids, id) > 0; }
};

/// How `generate` chooses words and when it stops. All but the callbacks are the same on all ranks.
struct GenerateOptions {
  Index count = 0;      ///< The most new tokens for each row.
  Sampling sampling{};  ///< By default, the most likely word is taken.
  EndIds end{};         ///< The words that end a row. With none, each row gets `count` tokens.
  /// If set, it gets each step's new ids, i64 [batch, 1] on the host.
  std::function<void(const Tensor& ids)> on_step{};
  /// If set, it gets the logits of all the prompt's tokens, which are otherwise not made. It must
  /// be set on all ranks or none.
  std::function<void(const Tensor& logits)> on_prompt_logits{};
  Progress progress{};  ///< Counts the steps, out of `count`.
};

/// Continues each row of `prompt`. Returns the new ids, i64 [batch, steps] on the host, with each
/// row's end id among them. It stops once all rows have ended. All ranks must call it.
template <Communicator Comm>
Tensor generate(const Decoder<Comm>& model, const DecoderInputs& prompt,
                const GenerateOptions& options) {
  const Index batch = prompt.checked_shape(model.spec())[0];
  detail::require(options.count >= 0, "cannot generate ", options.count, " tokens");
  detail::require_valid(options.sampling);
  DecoderCache cache = model.cache();
  const auto first_ids = [&] {
    if (!options.on_prompt_logits) return model.next(prompt, cache, options.sampling);
    const Tensor logits = model.forward(prompt, cache);
    options.on_prompt_logits(logits);
    return choose_words(model.mesh().device(), logits.select(1, logits.size(1) - 1),
                        options.sampling, cache.next_positions(), model.dtype());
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
