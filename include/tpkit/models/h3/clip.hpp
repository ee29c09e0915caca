#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "tpkit/diffusion/denoising.hpp"
#include "tpkit/diffusion/patches.hpp"

// The layout of an H3 clip's tokens in the sequence, and its noise schedule. Plain host data.

namespace tpkit {

/// The tokens of a clip: its text, keyframes, audio and video, in that order.
class H3Clip {
 public:
  /// Which ends of the clip are given as pictures.
  struct Keyframes {
    bool first;  ///< Whether its first frame is given.
    bool last;   ///< Whether its last frame is given.
  };

  /// Throws an InvalidArgument unless the width and height are multiples of 32. Frames are rounded
  /// up to 17 n + 5.
  H3Clip(const ClipSize& size, Index text_tokens, Keyframes keyframes = {})
      : size_(checked(size)), given_(keyframes), text_tokens_(text_tokens) {
    detail::require(text_tokens >= 0, "a prompt cannot have ", text_tokens, " tokens");
  }

  /// The size that was asked for, with the frames rounded up.
  const ClipSize& size() const { return size_; }
  /// The video latents' frames, height and width.
  Shape grid() const { return {size_.frames / 17 * 5 + 2, size_.height / 16, size_.width / 16}; }
  /// The number of audio latents per stereo channel: 40 per second, which is 24 frames.
  Index audio_length() const { return (5 * size_.frames + 1) / 3; }

  /// The prompt's tokens, which start the sequence.
  Range text() const { return {0, text_tokens_}; }
  /// The keyframes' tokens: one latent frame's worth for each keyframe.
  Range keyframes() const {
    return after(text(), (Index{given_.first} + Index{given_.last}) * frame_rows());
  }
  /// The sound's tokens: one stereo channel's, and then the other's.
  Range audio() const { return after(keyframes(), 2 * audio_length()); }
  /// The video's tokens, frame by frame: one for each patch of 2 x 2 latents.
  Range video() const { return after(audio(), grid()[0] * frame_rows()); }
  /// The length of the whole sequence.
  Index tokens() const { return video().stop; }

  /// f64 [tokens, 3]: each token's time, height and width, for its rotation.
  Tensor positions() const {
    const std::vector<double> rows = patch_places(grid()[1]);
    const std::vector<double> columns = patch_places(grid()[2]);
    std::vector<double> times{static_cast<double>(text_tokens_)};  // Of each frame, and the end.
    constexpr double pixel_frame = 5.0 / 3;
    for (Index frame = 0; frame < grid()[0]; ++frame)
      times.push_back(times.back() + (frame % 5 == 0 ? 1 : 4) * pixel_frame);

    std::vector<double> all;
    const auto add_frame = [&](double time) {
      for (const double row : rows) {
        for (const double column : columns) all.insert(all.end(), {time, row, column});
      }
    };
    for (Index i = 0; i < text_tokens_; ++i) all.insert(all.end(), {static_cast<double>(i), 0, 0});
    if (given_.first) add_frame(times.front());
    if (given_.last) add_frame(times.back() - pixel_frame);
    for (const double side : {columns.front(), columns.back()}) {
      for (Index i = 0; i < audio_length(); ++i)
        all.insert(all.end(), {times.front() + static_cast<double>(i), 0, side});
    }
    std::for_each(times.begin(), times.end() - 1, add_frame);
    return from_values(all, {tokens(), 3});
  }

  /// Turns host video latents [1, channels, frames, height, width], or audio latents [2, channels,
  /// length], into a row for each of their tokens: a new f32 [rows, width].
  static Tensor to_rows(const Tensor& latents) {
    const Tensor rows = host_clone(in_row_order(latents), DType::f32);
    return latents.dims() == 3 ? rows.flatten(0, 1) : rows.flatten(3, 5).flatten(0, 2);
  }

  /// Undoes `to_rows`, for latents of that `shape`.
  static Tensor from_rows(const Tensor& rows, const Shape& shape) {
    Tensor latents = host_tensor(shape);
    const Tensor view = in_row_order(latents);
    host_copy(view, rows.reshape(view.shape()));
    return latents;
  }

 private:
  static ClipSize checked(ClipSize size) {
    constexpr Index most = 1 << 20;
    for (const auto& [name, length] : {std::pair("width", size.width), {"height", size.height}}) {
      const Index below = length / 32 * 32;
      detail::require(32 <= length && length <= most, "the ", name, " must be from 32 to ", most,
                      ", got ", length);
      detail::require(length == below, "the ", name, " must be a multiple of 32, got ", length,
                      "; the nearest are ", below, " and ", below + 32);
    }
    detail::require(1 <= size.frames && size.frames <= most, "a clip has from 1 to ", most,
                    " frames, got ", size.frames);
    size.frames = (size.frames + 11) / 17 * 17 + 5;
    return size;
  }

  static Range after(Range before, Index count) { return {before.stop, before.stop + count}; }

  /// A view of `latents` in token order. A video token is a patch of 2 x 2 latents.
  static Tensor in_row_order(const Tensor& latents) {
    if (latents.dims() == 3) return latents.transpose(1, 2);
    const Tensor video = latents.select(0, 0);
    return detail::permuted(
        video.unflatten(3, {video.size(3) / 2, 2}).unflatten(2, {video.size(2) / 2, 2}),
        {1, 2, 4, 0, 3, 5});
  }

  Index frame_rows() const { return size_.height / 32 * (size_.width / 32); }

  /// Patch coordinates on an axis `latents` long. Any frame is centred and scaled to an area of
  /// 32^2.
  std::vector<double> patch_places(Index latents) const {
    const auto length = static_cast<double>(latents);
    const double extent = length / std::sqrt(static_cast<double>(grid()[1] * grid()[2]));
    std::vector<double> places;
    for (Index i = 0; i < latents; i += 2)
      places.push_back(32 * ((1 - extent) / 2 + extent * static_cast<double>(i) / length));
    return places;
  }

  ClipSize size_;
  Keyframes given_;
  Index text_tokens_;
};

/// The noise levels of a clip, before each step and after the last.
struct H3Schedule {
  /// The weight of the picture in a noised keyframe. The rest is noise.
  static constexpr float keyframe_time = 0.999F;

  std::vector<float> video;  ///< The video's levels, from 1 to 0.
  std::vector<float> audio;  ///< The sound's levels, as many as the video's.

  /// The `flow_sigmas` of the `options`, whose shifts are by default 12 for video and 3 for sound.
  static H3Schedule of(const ClipOptions& options) {
    return {flow_sigmas(options.steps, options.video_shift.value_or(12)),
            flow_sigmas(options.steps, options.audio_shift.value_or(3))};
  }

  /// The number of steps, which is one less than that of the levels.
  Index steps() const { return std::ssize(video) - 1; }

  /// The model's timesteps at `step`: for the video and text, for the audio, and for keyframes.
  std::vector<float> times(Index step) const {
    detail::require(video.size() == audio.size(), "a schedule has ", video.size(),
                    " levels for the video but ", audio.size(), " for the audio");
    detail::require(0 <= step && step < steps(), "there is no step ", step, " among ", steps());
    const float time = 1 - detail::at(video, step);
    return {time, 1 - detail::at(audio, step), std::max(time, keyframe_time)};
  }
};

}  // namespace tpkit
