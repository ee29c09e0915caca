#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "tpkit/models/h3/clip.hpp"
#include "tpkit/models/h3/config.hpp"
#include "tpkit/runtime/input_checks.hpp"
#include "tpkit/runtime/named_inputs.hpp"

namespace tpkit {

/// What H3 makes a clip from: whole host tensors, the same on every rank. Only `prompt_embeds` is
/// needed, and absent noise is seeded. The latents' sizes are those of `H3Clip::grid` and
/// `H3Clip::audio_length`.
struct H3Request {
  Tensor prompt_embeds{};    ///< [1, text tokens, text_width]: the text encoder's output.
  Tensor text_token_tags{};  ///< [text tokens]: 1, or 0 for a token that describes an image.
  Tensor latents{};          ///< [1, channels, frames, height, width]: the video's starting noise.
  Tensor audio_latents{};    ///< [2, audio_width, length]: the sound's starting noise.
  Tensor first_frame{};      ///< [1, channels, 1, height, width]: the encoded picture to start on.
  Tensor first_frame_noise{};  ///< The noise to mix into `first_frame`, and of its shape.
  Tensor last_frame{};         ///< [1, channels, 1, height, width]: the encoded picture to end on.
  Tensor last_frame_noise{};   ///< The noise to mix into `last_frame`, and of its shape.

  /// The members by their names in a file, for `inputs_from`.
  static InputNames<H3Request> names() {
    return {{"prompt_embeds", &H3Request::prompt_embeds},
            {"text_token_tags", &H3Request::text_token_tags, true},
            {"latents", &H3Request::latents, true},
            {"audio_latents", &H3Request::audio_latents, true},
            {"first_frame", &H3Request::first_frame, true},
            {"first_frame_noise", &H3Request::first_frame_noise, true},
            {"last_frame", &H3Request::last_frame, true},
            {"last_frame_noise", &H3Request::last_frame_noise, true}};
  }

  /// Picks the request out of `tensors` by name, as `inputs_from` does.
  static H3Request from(const TensorMap& tensors) { return inputs_from<H3Request>(tensors); }

  /// The layout of the clip. Throws an InvalidArgument unless the tensors are finite and fit the
  /// model and the `size`.
  H3Clip checked_clip(const H3Config& config, const ClipSize& size) const;
};

namespace detail {

/// The shapes of a clip's latents.
struct H3LatentShapes {
  H3LatentShapes(const H3Config& config, const H3Clip& clip)
      : video{1, config.video_width / 4, clip.grid()[0], clip.grid()[1], clip.grid()[2]},
        audio{2, config.audio_width, clip.audio_length()},
        keyframe(video.with(2, 1)) {
    require(config.video_width % 4 == 0, "sampling needs patches of 2 x 2, but a video row has ",
            config.video_width, " values");
  }

  Shape video;
  Shape audio;
  Shape keyframe;
};

/// The non-text tokens of a checked request, each f32 [tokens, width] on the host.
struct H3RequestRows {
  H3RequestRows(const H3Request& request, const H3LatentShapes& shapes, std::uint64_t seed) {
    // Each tensor has its own seed, so that supplying one does not change the others' noise.
    Random seeds(seed);
    const auto noise = [&](const Tensor& given, const Shape& shape) {
      Random own(to_size(seeds.integer({0, std::numeric_limits<Index>::max()})));
      return H3Clip::to_rows(given ? given : own.normal(shape));
    };
    video = noise(request.latents, shapes.video);
    audio = noise(request.audio_latents, shapes.audio);
    std::vector<float> mixed;
    for (const auto& [frame, given] : {std::pair(request.first_frame, request.first_frame_noise),
                                       {request.last_frame, request.last_frame_noise}}) {
      const std::vector<float> added = to_values<float>(noise(given, shapes.keyframe));
      if (!frame) continue;
      const std::vector<float> picture = to_values<float>(H3Clip::to_rows(frame));
      constexpr float time = H3Schedule::keyframe_time;
      for (std::size_t i = 0; i < picture.size(); ++i)
        mixed.push_back(time * picture[i] + (1 - time) * added[i]);
    }
    keyframes = from_values(mixed, {std::ssize(mixed) / video.size(1), video.size(1)});
  }

  Tensor keyframes;
  Tensor audio;
  Tensor video;
};

}  // namespace detail

inline H3Clip H3Request::checked_clip(const H3Config& config, const ClipSize& size) const {
  const Index text = checked_floats(prompt_embeds, {1, -1, config.text_width}, "prompt_embeds",
                                    "[1, text tokens, width]")[1];
  if (text_token_tags) checked_indices(text_token_tags, {text}, {0, 2}, "text_token_tags");
  detail::require(first_frame || !first_frame_noise, "first_frame_noise needs a first_frame");
  detail::require(last_frame || !last_frame_noise, "last_frame_noise needs a last_frame");
  const H3Clip clip(size, text, {static_cast<bool>(first_frame), static_cast<bool>(last_frame)});
  const detail::H3LatentShapes shapes(config, clip);
  for (const auto& [name, member, optional] : names()) {
    const Tensor& given = this->*member;
    if (!given || member == &H3Request::text_token_tags) continue;
    const Shape shape = member == &H3Request::prompt_embeds   ? given.shape()
                        : member == &H3Request::latents       ? shapes.video
                        : member == &H3Request::audio_latents ? shapes.audio
                                                              : shapes.keyframe;
    detail::require(given.shape() == shape, name, " has shape ", given.shape(), ", but a clip of ",
                    size.width, 'x', size.height, " and ", clip.size().frames, " frames needs ",
                    shape);
    checked_floats(given, shape, name, "");
    for (const float value : to_values<float>(given)) {
      if (!std::isfinite(value)) refuse_input(name, " holds ", value);
    }
  }
  return clip;
}

}  // namespace tpkit
