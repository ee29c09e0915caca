#pragma once

#include <algorithm>
#include <cmath>
#include <ostream>
#include <vector>

#include "tpkit/core/host.hpp"

namespace tpkit {

/// An element passes if |got - want| <= absolute + relative * |want| + of_largest * max |want|.
struct Tolerance {
  double relative = 0;
  double absolute = 0;
  double of_largest = 0;

  /// What a sharded run in `dtype` should keep to, against one rank.
  static constexpr Tolerance for_type(DType dtype) {
    return size_of(dtype) == 2 ? Tolerance{2e-2, 2e-2} : Tolerance{.of_largest = 1e-4};
  }
};

struct Comparison {
  Shape shape{};
  Shape expected_shape{};
  bool finite = true;
  Index outliers = 0;
  double absolute = 0;  ///< The largest difference.
  double relative = 0;  ///< That, over the largest expected magnitude.

  bool passed() const { return shape == expected_shape && finite && outliers == 0; }
  explicit operator bool() const { return passed(); }

  friend std::ostream& operator<<(std::ostream& out, const Comparison& result) {
    out << "shape " << result.shape;
    if (result.shape != result.expected_shape) return out << ", expected " << result.expected_shape;
    if (!result.finite) return out << ", not all finite";
    const std::streamsize precision = out.precision(2);
    out << ", largest difference " << result.absolute << " absolute, " << result.relative
        << " relative";
    out.precision(precision);
    return result.outliers == 0 ? out
                                : out << ", " << result.outliers << " elements out of tolerance";
  }
};

/// Compares host tensors of any types and strides, in f64. The default tolerance is equality.
inline Comparison compare(const Tensor& got, const Tensor& want, Tolerance tolerance = {}) {
  detail::require(got && want, "cannot compare a missing tensor");
  Comparison result{got.shape(), want.shape()};
  if (got.shape() != want.shape()) return result;
  const std::vector<double> a = to_values<double>(got);
  const std::vector<double> b = to_values<double>(want);
  double largest = 0;
  for (const double value : b) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double difference = std::abs(a[i] - b[i]);
    result.finite = result.finite && std::isfinite(a[i]) && std::isfinite(b[i]);
    result.absolute = std::max(result.absolute, difference);
    result.outliers += difference > tolerance.absolute + tolerance.relative * std::abs(b[i]) +
                                        tolerance.of_largest * largest;
  }
  result.relative = result.absolute == 0 ? 0 : result.absolute / largest;
  return result;
}

}  // namespace tpkit
