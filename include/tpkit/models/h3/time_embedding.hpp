#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "tpkit/diffusion/sinusoids.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/ops/tape.hpp"

namespace tpkit {

/// Either the two linears of H3's time embedder, or the table that stands in for them.
struct H3TimeWeights {
  Tensor table{};   ///< [grid, width]: the embedding at evenly spaced times from 0 to 1.
  Linear first{};   ///< From a time's `sinusoids` to the embedder's inner width.
  Linear second{};  ///< From the inner width to the embedding. A SiLU follows each linear.
};

/// From timesteps to the vectors that H3's modulations are projected from. Always in f32.
template <Communicator Comm>
class H3TimeEmbedding {
 public:
  /// Keeps a copy of any table on the host, or else of the linears on the device. Does not
  /// communicate.
  H3TimeEmbedding(const Mesh<Comm>& mesh, const H3TimeWeights& weights) : device_(mesh.device()) {
    if (weights.table) {
      detail::require(weights.table.dims() == 2 && weights.table.size(0) >= 2,
                      "the curve table has shape ", weights.table.shape(),
                      ", expected [at least 2, width]");
      table_ = host_clone(weights.table, DType::f32);
    } else {
      embedder_.emplace(Embedder{{mesh, weights.first}, {mesh, weights.second}});
    }
  }

  /// The two linears' weights, or none with a table, which is never trained.
  Parameters parameters() const {
    return embedder_ ? parameters_of(embedder_->first, embedder_->second) : Parameters{};
  }

  /// The embeddings of finite `timesteps`: f32 [timesteps, width] on the device, and on `tape`. All
  /// ranks must call it.
  Tensor forward(std::span<const float> timesteps, const Tape& tape = {}) const {
    for (const float time : timesteps) detail::require(std::isfinite(time), "a timestep is ", time);
    if (!embedder_) return tape.constant(upload(device_, interpolated(timesteps)));
    const Tensor waves =
        tape.constant(upload(device_, sinusoids(timesteps, embedder_->first.in_features())));
    const Tensor hidden = activate(device_, embedder_->first.forward(waves), Activation::silu);
    return activate(device_, embedder_->second.forward(hidden), Activation::silu);
  }

 private:
  struct Embedder {
    ReplicatedLinear<Comm> first;
    ReplicatedLinear<Comm> second;
  };

  Tensor interpolated(std::span<const float> timesteps) const {
    Tensor out = host_tensor({std::ssize(timesteps), table_.size(1)});
    const Rows<float> rows(out);
    const Rows<const float> table(table_);
    const Index last = table_.size(0) - 1;
    for (Index m = 0; m < out.size(0); ++m) {
      const float place = std::clamp(detail::at(timesteps, m), 0.F, 1.F) * static_cast<float>(last);
      const Index below = std::min(static_cast<Index>(place), last - 1);
      for (Index j = 0; j < out.size(1); ++j) {
        rows[m][j] =
            std::lerp(table[below][j], table[below + 1][j], place - static_cast<float>(below));
      }
    }
    return out;
  }

  typename Comm::Device device_;
  Tensor table_;
  std::optional<Embedder> embedder_;
};

}  // namespace tpkit
