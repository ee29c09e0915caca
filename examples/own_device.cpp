// A device of one's own, held to the rules and to the CPU's answers: build/bin/own_device
// Its row kernels and dense products are plain loops. It borrows the rest from the CPU device, as a
// new port may while it is under way.

#include <algorithm>
#include <iostream>
#include <limits>
#include <span>
#include <variant>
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
  using Widening = LoopDevice;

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

  void for_rows(tpkit::Index rows, tpkit::Index /*width*/, const auto& kernel) const {
    for (tpkit::Index row = 0; row < rows; ++row) kernel(row, LoopLanes{});
  }

  void matmul(const tpkit::Tensor& out, const tpkit::Matrix& x, const tpkit::Matrix& weight,
              const tpkit::Tensor& bias) const {
    const auto* rows = std::get_if<tpkit::Tensor>(&x);
    const auto* dense = std::get_if<tpkit::Tensor>(&weight);
    if (rows == nullptr || dense == nullptr) return cpu_.matmul(out, x, weight, bias);
    const tpkit::Tensor left = tpkit::host_clone(*rows, tpkit::DType::f32);
    const tpkit::Tensor right = tpkit::host_clone(*dense, tpkit::DType::f32);
    const tpkit::Rows<float> a(left);
    const tpkit::Rows<float> b(right);
    std::vector<float> sums;
    for (tpkit::Index m = 0; m < out.size(0); ++m) {
      for (tpkit::Index n = 0; n < out.size(1); ++n) {
        float total = bias ? bias.data<float>()[n] : 0;
        for (tpkit::Index k = 0; k < left.size(1); ++k) total += a[m][k] * b[n][k];
        sums.push_back(total);
      }
    }
    tpkit::host_copy(out, tpkit::from_values(sums, out.shape()));
  }

  void transfer(std::span<const tpkit::Transfer> transfers, tpkit::Reduction reduction) const {
    cpu_.transfer(transfers, reduction);
  }
  void attention(const tpkit::AttentionProblem& problem) const { cpu_.attention(problem); }
  void attention_gradient(const tpkit::AttentionGradientProblem& problem) const {
    cpu_.attention_gradient(problem);
  }

 private:
  tpkit::cpu::Device cpu_;
};

static_assert(tpkit::Device<LoopDevice> && tpkit::WideningDevice<LoopDevice>);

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
