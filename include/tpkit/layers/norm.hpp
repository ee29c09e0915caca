#pragma once

#include "tpkit/comm/mesh.hpp"
#include "tpkit/ops/norm.hpp"

namespace tpkit {

/// An RMS or layer norm. Every rank holds its parameters and applies it to its own rows.
template <Communicator Comm>
class Norm {
 public:
  Norm(const Mesh<Comm>& mesh, const NormParameters& whole)
      : device_(mesh.device()),
        parameters_{upload(device_, whole.weight, DType::f32),
                    upload(device_, whole.bias, DType::f32), whole.epsilon, whole.kind} {}

  /// [..., tokens, width] -> the same shape and type. Does not communicate.
  Tensor forward(const Tensor& x, const Modulation& modulation = {}) const {
    return normalize(device_, x, parameters_, modulation);
  }

 private:
  typename Comm::Device device_;
  NormParameters parameters_;
};

}  // namespace tpkit
