#pragma once

#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/parameter.hpp"

namespace tpkit {

/// An RMS or layer norm. Every rank holds its parameters and applies it to its own tokens.
template <Communicator Comm>
class Norm {
 public:
  /// Uploads any weight and bias of `whole`, as f32. Does not communicate.
  Norm(const Mesh<Comm>& mesh, const NormWeights& whole)
      : device_(mesh.device()),
        weight_(mesh, whole.weight, detail::member_name(whole.name, "weight")),
        bias_(mesh, whole.bias, detail::member_name(whole.name, "bias")),
        epsilon_(whole.epsilon),
        kind_(whole.kind),
        gain_offset_(whole.gain_offset) {}

  /// The weight and the bias, where the norm has them.
  Parameters parameters() const { return parameters_of(weight_, bias_); }

  /// Normalises each row of `x` [..., tokens, width], keeping its shape and type, and applies any
  /// `modulation`. Communicates only along fsdp.
  Tensor forward(const Tensor& x, const Modulation& modulation = {}) const {
    return normalize(device_, x, weights(x), modulation);
  }

  /// The norm as `normalize` takes it: on the device, and on the tape of `x`. All ranks along fsdp
  /// must call it.
  NormWeights weights(const Tensor& x) const {
    return {weight_.value(x), bias_.value(x), epsilon_, kind_, {}, gain_offset_};
  }

 private:
  typename Comm::Device device_;
  Parameter weight_;
  Parameter bias_;
  float epsilon_;
  NormKind kind_;
  float gain_offset_;
};

}  // namespace tpkit
