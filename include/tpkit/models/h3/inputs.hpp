#pragma once

#include <cmath>
#include <vector>

#include "tpkit/models/h3/config.hpp"
#include "tpkit/runtime/input_checks.hpp"
#include "tpkit/runtime/named_inputs.hpp"

namespace tpkit {

/// The inputs of one pass of H3: whole host tensors, the same on every rank, named as in diffusers.
/// Video, audio and text rows, one per token, are packed into one sequence of S tokens.
struct H3Inputs {
  Tensor hidden_states{};          ///< [batch, video rows, video_width]
  Tensor audio_hidden_states{};    ///< [batch, audio rows, audio_width]
  Tensor encoder_hidden_states{};  ///< [batch, text rows, text_width]
  Tensor video_indices{};          ///< [video rows]: the token that each row becomes.
  Tensor audio_indices{};          ///< [audio rows]: the token that each row becomes.
  Tensor text_indices{};           ///< [text rows]: the token that each row becomes.
  Tensor timestep{};               ///< [distinct times], from 0 to 1.
  Tensor timestep_indices{};       ///< [S]: each token's index into `timestep`.
  Tensor token_tags{};             ///< [S]: 0 for video, 1 for text, 2 for audio.
  Tensor position_ids{};           ///< [S, 3]: time, height and width.

  /// The members by their names in a file, for `inputs_from`.
  static InputNames<H3Inputs> names() {
    return {{"hidden_states", &H3Inputs::hidden_states},
            {"audio_hidden_states", &H3Inputs::audio_hidden_states},
            {"encoder_hidden_states", &H3Inputs::encoder_hidden_states},
            {"video_indices", &H3Inputs::video_indices},
            {"audio_indices", &H3Inputs::audio_indices},
            {"text_indices", &H3Inputs::text_indices},
            {"timestep", &H3Inputs::timestep},
            {"timestep_indices", &H3Inputs::timestep_indices},
            {"token_tags", &H3Inputs::token_tags},
            {"position_ids", &H3Inputs::position_ids}};
  }

  /// A warning for each timestep outside 0 to 1, which is valid but probably a mistake.
  std::vector<std::string> warnings() const {
    std::vector<std::string> all;
    for (const float time : to_values<float>(timestep)) {
      if (time < 0 || time > 1)
        all.push_back(detail::concat("timestep ", time, " is not between 0 and 1"));
    }
    return all;
  }

  /// The length of the packed sequence. Throws an InvalidArgument unless the inputs fit each other
  /// and the model.
  Index checked_tokens(const H3Config& config) const;

  /// Views of the batch items in the range `rows`.
  H3Inputs slice(Range rows) const {
    H3Inputs part = *this;
    for (Tensor* states :
         {&part.hidden_states, &part.audio_hidden_states, &part.encoder_hidden_states}) {
      *states = states->slice(0, rows);
    }
    return part;
  }

  /// Seeded inputs for one clip of `tokens` tokens: an eighth text, an eighth audio and the rest
  /// video.
  static H3Inputs random(const H3Config& config, Index tokens, std::uint64_t seed) {
    detail::require(tokens >= 1, "a clip needs at least one token, got ", tokens);
    Random random(seed);
    const Range text{0, tokens / 8};
    const Range audio = text.shifted(text.size());
    const Range video{audio.stop, tokens};
    const auto indices = [](Range range) { return from_values(indices_of(Ranges{range})); };
    std::vector<Index> tags(detail::to_size(tokens));
    std::vector<Index> times(tags.size());
    for (Index token = 0; token < video.start; ++token) {
      detail::at(tags, token) = text.contains(token) ? 1 : 2;
      detail::at(times, token) = audio.contains(token) ? 1 : 0;
    }
    return {random.normal({1, video.size(), config.video_width}),
            random.normal({1, audio.size(), config.audio_width}),
            random.normal({1, text.size(), config.text_width}),
            indices(video),
            indices(audio),
            indices(text),
            from_values(std::vector{0.3F, 0.7F}),
            from_values(times),
            from_values(tags),
            random.normal({tokens, 3}, 8)};
  }
};

namespace detail {

/// Checked inputs, and where each token comes from.
struct H3Packing {
  H3Packing(const H3Inputs& inputs, const H3Config& config) {
    require_dims(inputs.hidden_states, 3, "hidden_states", "[batch, video rows, width]");
    const auto rows_of = [&](const Tensor& states, Index width, std::string_view name) {
      return checked_floats(states, {inputs.hidden_states.size(0), -1, width}, name,
                            "[batch, rows, width]")[1];
    };
    const Index video_rows = rows_of(inputs.hidden_states, config.video_width, "hidden_states");
    const Index audio_rows =
        rows_of(inputs.audio_hidden_states, config.audio_width, "audio_hidden_states");
    const Index text_rows =
        rows_of(inputs.encoder_hidden_states, config.text_width, "encoder_hidden_states");
    total = video_rows + audio_rows + text_rows;
    video = checked_indices(inputs.video_indices, {video_rows}, {0, total}, "video_indices");
    audio = checked_indices(inputs.audio_indices, {audio_rows}, {0, total}, "audio_indices");
    text = checked_indices(inputs.text_indices, {text_rows}, {0, total}, "text_indices");
    std::vector<bool> taken(to_size(total));
    for (const std::vector<Index>* indices : {&video, &audio, &text}) {
      for (const Index token : *indices) {
        require(!at(taken, token), "token ", token,
                " is named twice in video_indices, audio_indices and text_indices");
        at(taken, token) = true;
      }
    }

    require_dims(inputs.timestep, 1, "timestep", "[distinct times]");
    timesteps = to_values<float>(inputs.timestep);
    times = checked_indices(inputs.timestep_indices, {total}, {0, std::ssize(timesteps)},
                            "timestep_indices");
    tags = checked_indices(inputs.token_tags, {total}, {0, 3}, "token_tags");
    require_shape(inputs.position_ids, {total, 3}, "position_ids");
    // One non-finite position would make every output NaN, with no explanation.
    for (const float position : to_values<float>(inputs.position_ids))
      require(std::isfinite(position), "position_ids holds ", position);
  }

  Index total = 0;
  std::vector<Index> video;
  std::vector<Index> audio;
  std::vector<Index> text;
  std::vector<float> timesteps;
  std::vector<Index> times;
  std::vector<Index> tags;
};

}  // namespace detail

inline Index H3Inputs::checked_tokens(const H3Config& config) const {
  return detail::H3Packing(*this, config).total;
}

}  // namespace tpkit
