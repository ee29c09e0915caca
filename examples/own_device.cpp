// A device of one's own, held to the rules and to the CPU's answers: build/bin/own_device
// Its one kernel is a plain loop, from which `tpkit::generic` makes the others.

#include <algorithm>
#include <functional>
#include <iostream>
#include <limits>
#include <span>
#include <vector>

#include <tpkit/tpkit.hpp>

namespace {

struct LoopLanes {
  void for_each(tpkit::Index count, auto function) const {
    for (tpkit::Index i = 0; i < count; ++i) function(i);
  }

  float sum(tpkit::Index count, auto term) const {
    float total = 0;
    for (tpkit::Index i = 0; i < count; ++i) total += term(i);
    return total;
  }

  float max(tpkit::Index count, auto term) const {
    float most = -std::numeric_limits<float>::infinity();
    for (tpkit::Index i = 0; i < count; ++i) most = std::max<float>(most, term(i));
    return most;
  }
};

class LoopDevice {
 public:
  static constexpr tpkit::Memory memory = tpkit::Memory::host;
  static constexpr tpkit::Capabilities capabilities() { return {}; }

  tpkit::Tensor empty(const tpkit::Shape& shape, tpkit::DType dtype) const {
    return tpkit::host_tensor(shape, dtype);
  }
  tpkit::Tensor upload(const tpkit::Tensor& host, tpkit::DType dtype) const {
    return tpkit::host_clone(host, dtype);
  }
  tpkit::Tensor download(const tpkit::Tensor& x) const { return tpkit::host_clone(x, x.dtype()); }
  static tpkit::DType weight_dtype(tpkit::DType /*stored*/, tpkit::DType activations) {
    return activations;
  }
  std::function<void()> prefetch(const std::function<void()>& uploads) const { return uploads; }

  void for_rows(tpkit::Index rows, tpkit::Index /*width*/, const auto& kernel) const {
    for (tpkit::Index row = 0; row < rows; ++row) kernel(row, LoopLanes{});
  }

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
};

static_assert(tpkit::Device<LoopDevice>);

/// A seeded layer's probabilities, on the host.
tpkit::Tensor probabilities_on(const tpkit::Device auto& device) {
  tpkit::Random random(1);
  const tpkit::Tensor x = upload(device, random.normal({5, 19}));
  const tpkit::Linear layer{upload(device, random.normal({7, 19})),
                            upload(device, random.normal({7}))};
  return device.download(softmax(device, linear(device, x, layer)));
}

}  // namespace

int main() try {
  tpkit::run_threads(std::vector<LoopDevice>(3),
                     [](const auto& world) { tpkit::check_conformance(world); });
  const tpkit::Comparison result = tpkit::compare(
      probabilities_on(LoopDevice()), probabilities_on(tpkit::cpu::Device()), {.of_largest = 1e-5});
  std::cout << "the device conforms; against the CPU: " << result << '\n';
  return result ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
