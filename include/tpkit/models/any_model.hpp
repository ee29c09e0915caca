#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "tpkit/decoder/decoder.hpp"
#include "tpkit/diffusion/denoising.hpp"

namespace tpkit {

/// A model of any family, which takes and gives tensors by name. A cheap handle.
template <Communicator Comm>
class AnyModel {
 public:
  /// Takes over `model`, which has `parameters`, `token_share` and `blocks`, as a `Decoder`
  /// has. `forward(model, inputs, progress)` returns its outputs by name. A model that samples also
  /// has `denoiser(request, options, progress)`.
  template <class Model, class Forward>
  AnyModel(Model model, Forward forward) {
    const auto shared = std::make_shared<const Model>(std::move(model));
    parameters_ = shared->parameters();
    forward_ = [shared, forward](const TensorMap& inputs, const Progress& progress) {
      return forward(*shared, inputs, progress);
    };
    share_ = [shared](Index tokens) {
      if constexpr (std::derived_from<Model, Decoder<Comm>>) {
        return shared->share(tokens);
      } else {
        const auto& blocks = shared->blocks();
        RankShare share{.tokens = total_length(shared->token_share(tokens).own),
                        .blocks = std::ssize(blocks.numbers())};
        if (share.blocks == 0) return share;
        const auto first = blocks.get(blocks.numbers()[0]);
        share.heads = first->attention().heads();
        share.features = first->mlp().features();
        return share;
      }
    };
    if constexpr (std::derived_from<Model, Decoder<Comm>>) decoder_ = shared;
    if constexpr (requires { shared->denoiser(TensorMap{}, ClipOptions{}, Progress{}); })
      denoiser_ = [shared](const auto&... arguments) { return shared->denoiser(arguments...); };
  }

  /// Runs the model on whole host inputs, and returns whole outputs on the device. All ranks must
  /// call it.
  TensorMap forward(const TensorMap& inputs, const Progress& progress = {}) const {
    return forward_(inputs, progress);
  }

  /// Prepares the model to `denoise` a `request` of whole host tensors. Throws an InvalidArgument
  /// if the model is not one that samples clips. All ranks must call it.
  Denoiser denoiser(const TensorMap& request, const ClipOptions& options,
                    const Progress& progress = {}) const {
    detail::require(denoiser_ != nullptr, "the model makes no clips");
    return denoiser_(request, options, progress);
  }

  /// This rank's parts of the weights that can be trained.
  const Parameters& parameters() const { return parameters_; }
  /// How much of the model, and of a sequence of length `tokens`, this rank holds.
  RankShare share(Index tokens) const { return share_(tokens); }

  /// The model as a `Decoder`, for generation or language-model training. Throws an InvalidArgument
  /// if the model is not a decoder.
  const Decoder<Comm>& decoder() const {
    detail::require(decoder_ != nullptr, "the model is no decoder");
    return *decoder_;
  }

 private:
  Parameters parameters_;
  std::function<TensorMap(const TensorMap&, const Progress&)> forward_;
  std::function<Denoiser(const TensorMap&, const ClipOptions&, const Progress&)> denoiser_;
  std::function<RankShare(Index)> share_;
  std::shared_ptr<const Decoder<Comm>> decoder_;
};

}  // namespace tpkit
