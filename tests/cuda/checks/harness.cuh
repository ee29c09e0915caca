#pragma once

#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "tpkit/cuda/device.cuh"

// The checks run on a real GPU and in the simulator from the same source. They need no test
// framework, so that the program can be copied to a machine that has only NVIDIA's libraries.

namespace tpkit::checks {

using detail::at;
using detail::concat;
using Values = std::vector<double>;

#ifdef __CUDACC__
inline constexpr bool simulated = false;
#else
inline constexpr bool simulated = true;
#endif

using Check = void (*)(const cuda::Device&);

inline std::map<std::string, Check>& registry() {
  static std::map<std::string, Check> checks;
  return checks;
}

/// Defines the check "group/name", whose body has a fresh `device`.
#define TPKIT_CHECK(group, name)                                   \
  inline void group##_##name(const cuda::Device& device);          \
  inline const bool group##_##name##_known =                       \
      registry().emplace(#group "/" #name, group##_##name).second; \
  inline void group##_##name([[maybe_unused]] const cuda::Device& device)

template <class... Parts>
void expect(bool holds, const Parts&... what) {
  detail::require<std::logic_error>(holds, what...);
}

template <class Exception, class Action>
void expect_throw(std::string_view words, Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return expect(std::string_view(error.what()).find(words) != std::string_view::npos,
                  "expected \"", words, "\" in \"", error.what(), '"');
  }
  expect(false, "expected an error with \"", words, '"');
}

/// Every element must be equal, or within `tolerance` of the largest finite one that is expected.
inline void expect_close(const Values& got, const Values& expected, double tolerance,
                         const std::string& what) {
  expect(got.size() == expected.size(), what, ": ", got.size(), " values, expected ",
         expected.size());
  double largest = 0;
  for (const double value : expected)
    largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
  for (std::size_t i = 0; i < got.size(); ++i) {
    expect(got[i] == expected[i] || std::abs(got[i] - expected[i]) <= tolerance * largest, what,
           ": element ", i, " is ", got[i], ", expected ", expected[i]);
  }
}

/// The most that rounding a result to `dtype` costs, with room for float32 sums.
inline double rounding_of(DType dtype) {
  return (dtype == DType::bf16 ? 0x1p-8 : dtype == DType::f16 ? 0x1p-11 : 0) + 1e-5;
}

inline constexpr DType compute_types[] = {DType::f32, DType::bf16, DType::f16};

inline Tensor random_tensor(const Shape& shape, DType dtype, unsigned seed, double spread = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(0, spread);
  Values values(detail::to_size(shape.count()));
  for (double& value : values) value = normal(random);
  return host_clone(from_values(values, shape), dtype);
}

inline Values values_of(const cuda::Device& device, const Tensor& tensor) {
  return to_values<double>(tensor.memory() == Memory::host ? tensor : device.download(tensor));
}

/// Memory of exactly this size, unlike the pool's, so that a sanitizer sees the smallest overrun.
inline Tensor exact_empty(const cuda::Device& device, const Shape& shape, DType dtype) {
  const cuda::detail::GpuMemory memory{device.queue()->stream()};
  void* block = memory.allocate(std::max<Index>(detail::bytes_of(shape, dtype), 1));
  return {block,
          dtype,
          shape,
          row_major_strides(shape),
          Memory::device,
          std::shared_ptr<void>(block, [memory](void* freed) { memory.release(freed); })};
}

inline Tensor exact_copy(const cuda::Device& device, const Tensor& host) {
  if (!host) return host;
  Tensor result = exact_empty(device, host.shape(), host.dtype());
  const Tensor staged = device.queue()->pinned(host.shape(), host.dtype());
  host_copy(staged, host);
  device.queue()->copy_from_pinned(result, staged);
  return result;
}

}  // namespace tpkit::checks
