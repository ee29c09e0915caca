#pragma once

#include <numeric>

#include "tpkit/cuda/rows/pointwise.cuh"
#include "tpkit/ops/loss.hpp"
#include "tpkit/ops/softmax.hpp"
#include "tpkit/ops/tape.hpp"
#include "tpkit/ops/top_k.hpp"

#include "checks/harness.cuh"

namespace tpkit::checks {

/// A random tensor on the device, with its elements at hand in float64.
template <class T>
struct Sample {
  Tensor tensor;
  Values values;

  Sample(const cuda::Device& device, const Shape& shape, unsigned seed) {
    const Tensor host = random_tensor(shape, dtype_of<T>, seed);
    tensor = exact_copy(device, host);
    values = to_values<double>(host);
  }

  T* data() const { return tensor.data<T>(); }
  double operator[](Index i) const { return at(values, i); }
};

template <class T, class Element>
void expect_elements(const cuda::Device& device, const Sample<T>& out, const std::string& what,
                     Element element) {
  Values expected;
  for (Index i = 0; i < out.tensor.count(); ++i) expected.push_back(element(i));
  expect_close(values_of(device, out.tensor), expected, rounding_of(dtype_of<T>),
               concat(what, " of ", out.tensor.shape()));
}

/// For a warp per row and for a block per row, one element at a time and in runs.
inline constexpr Index row_widths[] = {37, 1100, 48, 1104};

/// Each step reads what other lanes wrote in the step before.
struct ReadsOtherLanes {
  float* x;
  float* scratch;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    float* own = x + row * width;
    float* mirrored = scratch + row * width;
    lanes.for_each(width, [&](Index i) { mirrored[i] = own[width - 1 - i]; });
    const float largest = lanes.max(width, [&](Index i) { return mirrored[width - 1 - i]; });
    const float total = lanes.sum(width, [&](Index i) { return own[width - 1 - i]; });
    lanes.for_each(width, [&](Index i) { own[i] = mirrored[i] * largest + total; });
  }
};

TPKIT_CHECK(pointwise, lanes_see_each_other) {
  for (const Index width : row_widths) {
    const Sample<float> x(device, {11, width}, 1);
    const Sample<float> scratch(device, {11, width}, 2);
    device.for_rows(11, width, ReadsOtherLanes{x.data(), scratch.data(), width});
    expect_elements(device, x, "mirroring", [&](Index i) {
      const auto row =
          std::span(x.values).subspan(detail::to_size(i / width * width), detail::to_size(width));
      return at(row, width - 1 - i % width) * std::ranges::max(row) +
             std::accumulate(row.begin(), row.end(), 0.0);
    });
  }
}

TPKIT_CHECK(pointwise, norm_with_modulation) {
  const Tensor tags = exact_copy(device, from_values<Index>({1, 0, 1}));
  for (const Index width : row_widths) {
    const Sample<BFloat16> x(device, {3, width}, 1);
    const Sample<BFloat16> out(device, {3, width}, 2);
    const Sample<float> weight(device, {width}, 3);
    const Sample<float> shift(device, {2, width}, 4);
    const Sample<float> scale(device, {2, width}, 5);
    for (const NormKind kind : {NormKind::rms, NormKind::layer}) {
      cuda::normalize(out.data(), x.data(), 3, width,
                      {.weight = weight.data(),
                       .shift = {shift.data(), tags.data<Index>()},
                       .scale = {scale.data(), tags.data<Index>()},
                       .epsilon = 0.25F,
                       .kind = kind},
                      device.stream());
      double mean[3] = {};
      double square[3] = {};
      for (Index i = 0; i < 3 * width; ++i) {
        mean[i / width] += kind == NormKind::layer ? x[i] / static_cast<double>(width) : 0;
        square[i / width] += x[i] * x[i] / static_cast<double>(width);
      }
      expect_elements(device, out, "a norm", [&](Index i) {
        const Index row = i / width;
        const Index tagged = (row == 1 ? 0 : width) + i % width;
        const double normed =
            (x[i] - mean[row]) / std::sqrt(square[row] - mean[row] * mean[row] + 0.25);
        return normed * weight[i % width] * (1 + scale[tagged]) + shift[tagged];
      });
    }
  }
}

TPKIT_CHECK(pointwise, head_norm_and_rotation) {
  constexpr Index width = 128;
  constexpr Index pairs = 48;
  const Sample<Float16> x(device, {5, 3, width}, 1);
  const Sample<Float16> out(device, {5, 3, width}, 2);
  const Sample<float> gain(device, {width}, 3);
  const Sample<float> cos(device, {5, pairs}, 4);
  const Sample<float> sin(device, {5, pairs}, 5);
  cuda::normalize_and_rotate(out.data(), x.data(), 5, 3, width,
                             {gain.data(), 0.25F, cos.data(), sin.data(), pairs}, device.stream());
  const auto normed = [&](Index i) {
    double squares = 0;
    for (Index j = 0; j < width; ++j) squares += std::pow(x[i / width * width + j], 2);
    return x[i] / std::sqrt(squares / width + 0.25) * gain[i % width];
  };
  expect_elements(device, out, "a rotation", [&](Index i) {
    if (i % width >= 2 * pairs) return normed(i);
    const Index angle = i / (3 * width) * pairs + i % width % pairs;
    return normed(i) * cos[angle] +
           (i % width < pairs ? -normed(i + pairs) : normed(i - pairs)) * sin[angle];
  });
}

inline void expect_gain_offsets_and_neighbours(const cuda::Device& device, Index width) {
  const Sample<float> x(device, {1, width}, 1);
  const Sample<float> out(device, {1, width}, 2);
  const Sample<float> gain(device, {width}, 3);
  const Sample<float> cos(device, {width / 2}, 4);
  const Sample<float> sin(device, {width / 2}, 5);
  const double squares =
      std::inner_product(x.values.begin(), x.values.end(), x.values.begin(), 0.0);
  const auto normed = [&](Index i) {
    return x[i] / std::sqrt(squares / static_cast<double>(width)) * (1 + gain[i]);
  };
  cuda::normalize(out.data(), x.data(), 1, width,
                  {.weight = gain.data(), .epsilon = 0, .gain_offset = 1}, device.stream());
  expect_elements(device, out, "a norm", normed);
  cuda::normalize_and_rotate(
      out.data(), x.data(), 1, 1, width,
      {gain.data(), 0, cos.data(), sin.data(), width / 2, Pairing::neighbours, 1}, device.stream());
  expect_elements(device, out, "a rotation", [&](Index i) {
    return normed(i) * cos[i / 2] + (i % 2 == 0 ? -normed(i + 1) : normed(i - 1)) * sin[i / 2];
  });
}

TPKIT_CHECK(pointwise, gain_offsets_and_neighbours) {
  for (const Index width : {70, 80}) expect_gain_offsets_and_neighbours(device, width);
}

/// As a router does, with the gradient of the sum of the chosen shares.
TPKIT_CHECK(pointwise, softmax_and_top_k) {
  constexpr Index rows = 3;
  constexpr Index k = 35;
  for (const Index width : {37, 4200}) {
    const Sample<float> x(device, {rows, width}, 1);
    const Tape tape(device);
    const Tensor watched = tape.watch(x.tensor);
    const TopK top = top_k(device, softmax(device, watched), k);
    tape.backward(sum(device, top.values));

    Values values;
    Values indices;
    Values gradient;
    for (Index row = 0; row < rows; ++row) {
      Values shares;
      for (Index i = 0; i < width; ++i) shares.push_back(std::exp(x[row * width + i]));
      const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
      for (double& share : shares) share /= total;
      Values largest = shares;
      std::ranges::sort(largest, std::greater{});
      largest.resize(k);
      const double chosen = std::accumulate(largest.begin(), largest.end(), 0.0);
      for (const double share : largest) {
        values.push_back(share);
        indices.push_back(static_cast<double>(std::ranges::find(shares, share) - shares.begin()));
      }
      for (const double share : shares)
        gradient.push_back(share * ((share >= largest.back() ? 1 : 0) - chosen));
    }
    expect_close(values_of(device, top.values), values, 1e-5, "the top shares");
    expect_close(values_of(device, top.indices), indices, 0, "their indices");
    expect_close(values_of(device, tape.gradient(watched)), gradient, 1e-5, "their gradient");
  }
}

TPKIT_CHECK(pointwise, swiglu_and_gated_residual) {
  const Tensor tags = exact_copy(device, from_values<Index>({1, 0, 1}));
  for (const Index width : row_widths) {
    const Sample<float> fused(device, {3, 2 * width}, 1);
    const Sample<float> out(device, {3, width}, 2);
    cuda::swiglu(out.data(), fused.data(), fused.data() + width, 3, width, 2 * width,
                 device.stream());
    expect_elements(device, out, "SwiGLU", [&](Index i) {
      const Index gate = i + i / width * width;
      return fused[gate] / (1 + std::exp(-fused[gate])) * fused[gate + width];
    });

    const Sample<BFloat16> x(device, {3, width}, 3);
    const Sample<BFloat16> update(device, {3, width}, 4);
    const Sample<float> gate(device, {2, width}, 5);
    cuda::gated_residual(x.data(), x.data(), update.data(), {gate.data(), tags.data<Index>()}, 3,
                         width, device.stream());
    expect_elements(device, x, "a residual", [&](Index i) {
      return x[i] + gate[(i / width == 1 ? 0 : width) + i % width] * update[i];
    });
  }
}

/// Each value must come back as the nearest that its format can hold.
TPKIT_CHECK(pointwise, quantize_and_dequantize) {
  constexpr Index rows = 3;
  constexpr Index width = 40;
  const Sample<BFloat16> x(device, {rows, width}, 1);
  const Sample<float> back(device, {rows, width}, 2);
  const GlobalScale scale{upload(device, GlobalScale::of(0x1p-6F).value)};
  const float* scale_data = scale.value.data<float>();

  const Matrix fp8 = Matrix::fp8(exact_empty(device, {rows, width}, DType::e4m3), scale);
  cuda::quantize_fp8(fp8.codes.data<E4M3>(), x.data(), scale_data, rows, width, device.stream());
  cuda::dequantize(back.tensor, fp8, device.stream());
  const auto to_e4m3 = [](double value) {
    const double step = std::ldexp(1, std::max(std::ilogb(value), -6) - 3);
    return std::nearbyint(value / step) * step;
  };
  expect_elements(device, back, "FP8", [&](Index i) { return to_e4m3(x[i] * 64) / 64; });

  const Nvfp4View fp4{exact_empty(device, {rows, 24}, DType::u8),
                      exact_empty(device, {128, 4}, DType::e4m3),
                      scale,
                      width,
                      NibbleOrder::high_first,
                      ScaleLayout::tiled};
  cuda::quantize_nvfp4(fp4.codes.data<std::uint8_t>(), fp4.scales.data<E4M3>(), x.data(),
                       scale_data, rows, width, Dialect::comfy, device.stream());
  cuda::dequantize(back.tensor, fp4, device.stream());
  expect_elements(device, back, "NVFP4", [&](Index i) {
    const Index first = i - i % width % 16;
    double largest = 0;
    for (Index j = first; j < std::min(first + 16, (i / width + 1) * width); ++j)
      largest = std::max(largest, std::abs(x[j]));
    const double step = to_e4m3(largest / 6 * 64) / 64;
    const double value = std::clamp(x[i] / step, -6.0, 6.0);
    const double spacing = std::abs(value) < 2 ? 0.5 : std::abs(value) < 4 ? 1 : 2;
    return std::nearbyint(value / spacing) * spacing * step;
  });
}

}  // namespace tpkit::checks
