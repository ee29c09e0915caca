#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/ops/indexing.hpp"
#include "tpkit/ops/loss.hpp"

// Sampling from a flow model: Euler steps from noise to latents.

namespace tpkit {

/// The size of a video clip once it is decoded.
struct ClipSize {
  Index width = 0;   ///< In pixels.
  Index height = 0;  ///< In pixels.
  Index frames = 0;  ///< The number of decoded frames, not of latent frames.
};

/// What clip to sample, and in which steps. The same on all ranks.
struct ClipOptions {
  ClipSize size{};   ///< The size of the decoded clip.
  Index steps = 20;  ///< The number of Euler steps, each one call of the model.
  /// The shift of the video's `flow_sigmas`. If absent, the model family's default.
  std::optional<float> video_shift{};
  /// The shift of the audio's `flow_sigmas`. If absent, the model family's default.
  std::optional<float> audio_shift{};
  std::uint64_t seed = 0;  ///< Seeds the initial noise, unless the request supplies it.
};

/// The noise level before each of `steps` steps and after the last, from 1 to 0. A `shift` above 1
/// spends more of the steps at high levels.
inline std::vector<float> flow_sigmas(Index steps, float shift) {
  detail::require(steps >= 1, "sampling needs at least one step, got ", steps);
  detail::require(shift > 0 && std::isfinite(shift), "a shift must be positive, got ", shift);
  std::vector<float> sigmas;
  for (Index step = 0; step <= steps; ++step) {
    const float even = 1 - static_cast<float>(step) / static_cast<float>(steps);
    sigmas.push_back(shift * even / (1 + (shift - 1) * even));
  }
  return sigmas;
}

/// A model prepared for one request, as one rank sees it. Latents are a list with a tensor for each
/// stream, f32 [own tokens, width] on the device.
struct Denoiser {
  /// Latents of one kind, such as the video's.
  struct Stream {
    std::string name;           ///< What `gather` and errors call these latents.
    std::vector<float> sigmas;  ///< The noise level before each step, and after the last.
  };

  std::vector<Stream> streams;  ///< In the order of the latents' tensors.
  Tensors noise;                ///< The latents before the first step.
  /// One call of the model: the velocity, which is the change in `latents` per unit decrease of
  /// sigma. All ranks must call it.
  std::function<Tensors(const Tensors& latents, Index step)> velocities;
  /// All ranks' `latents` by name, on the host and in the request's shapes. All ranks must call it.
  std::function<TensorMap(const Tensors& latents)> gather;

  /// The number of steps that the streams' sigmas describe.
  Index steps() const { return std::ssize(streams.at(0).sigmas) - 1; }
};

/// Takes step `step`, counted from 0, and returns this rank's `latents` after it. All ranks must
/// call it.
template <Device D>
Tensors euler_step(const D& device, const Denoiser& denoiser, Tensors latents, Index step) {
  const Tensors velocities = denoiser.velocities(latents, step);
  for (std::size_t i = 0; i < latents.size(); ++i) {
    const std::vector<float>& sigmas = denoiser.streams.at(i).sigmas;
    const float fall = detail::at(sigmas, step) - detail::at(sigmas, step + 1);
    latents[i] = add(device, latents[i], detail::times(device, velocities.at(i), fall));
  }
  return latents;
}

/// Called after each step with the steps done and their total. Returns whether to continue.
using StepCallback = std::function<bool(Index done, Index total)>;

/// Takes all the steps, and returns the gathered latents, or nothing if `on_step` returned false on
/// any rank. Throws an Error on every rank, naming the step, if a latent is not finite. All ranks
/// of `world` must call it.
template <Communicator Comm>
std::optional<TensorMap> denoise(const Comm& world, const Denoiser& denoiser,
                                 const StepCallback& on_step = {}) {
  const auto& device = world.device();
  const auto summed = [&](const Tensor& own) {
    return to_values<float>(device.download(all_reduce(world, own)));
  };
  Tensors latents = denoiser.noise;
  for (Index step = 0; step < denoiser.steps(); ++step) {
    latents = euler_step(device, denoiser, std::move(latents), step);
    Tensors sums;  // A sum is not finite if any of its values is not.
    for (const Tensor& stream : latents) sums.push_back(sum(device, stream).reshape({1}));
    const std::vector<float> totals = summed(concatenate(device, sums, 0));
    for (std::size_t i = 0; i < totals.size(); ++i) {
      detail::require<Error>(std::isfinite(totals[i]), denoiser.streams[i].name,
                             " is not finite after step ", step + 1, " of ", denoiser.steps());
    }
    const bool stop = on_step && !on_step(step + 1, denoiser.steps());
    if (summed(upload(device, from_values(std::vector{stop ? 1.F : 0.F})))[0] > 0) return {};
  }
  return denoiser.gather(latents);
}

}  // namespace tpkit
