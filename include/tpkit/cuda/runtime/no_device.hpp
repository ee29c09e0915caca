#pragma once

#include "tpkit/core/device.hpp"

namespace tpkit::cuda {

/// The device of a communicator that only carries host messages for ranks that compute on GPUs. It
/// keeps the CPU device out of what nvcc compiles, and defines no operation.
struct NoDevice {
  static constexpr Memory memory = Memory::host;  ///< Messages are in host memory.

  /// It has none.
  static constexpr Capabilities capabilities() { return {}; }

  ///@{
  /// Declared only to satisfy `tpkit::Device`. A call does not link.
  Tensor empty(const Shape&, const auto&) const;
  Tensor upload(const Tensor&, const auto&) const;
  Tensor download(const auto&) const;
  DType weight_dtype(DType, const auto&) const;
  std::function<void()> prefetch(const auto&) const;
  void transfer(const auto&, Reduction) const;
  void for_rows(Index, Index, const auto&) const;
  void matmul(const auto&) const;
  void attention(const auto&) const;
  void attention_gradient(const auto&) const;
  ///@}
};

static_assert(tpkit::Device<NoDevice>);

}  // namespace tpkit::cuda
