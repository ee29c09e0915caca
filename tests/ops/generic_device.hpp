#pragma once

#include "tpkit/cpu/device.hpp"
#include "tpkit/ops/generic.hpp"

namespace tests {

/// The CPU's memory and `for_rows`, with every other kernel from `tpkit::generic`.
struct GenericDevice : tpkit::cpu::Device {
  void transfer(std::span<const tpkit::Transfer> transfers, tpkit::Reduction reduction) const {
    tpkit::generic::transfer(*this, transfers, reduction);
  }
  void matmul(const tpkit::MatmulProblem& problem) const { tpkit::generic::matmul(*this, problem); }
  void attention(const tpkit::AttentionProblem& problem) const {
    tpkit::generic::attention(*this, problem);
  }
  void attention_gradient(const tpkit::AttentionGradientProblem& problem) const {
    tpkit::generic::attention_gradient(*this, problem);
  }
  GenericDevice exact() const { return *this; }
};

}  // namespace tests
