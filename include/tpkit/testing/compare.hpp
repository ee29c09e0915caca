#pragma once

#include <algorithm>
#include <cmath>
#include <ostream>
#include <vector>

#include "tpkit/core/host.hpp"

namespace tpkit {

/// How far a result may be from what is expected. An element passes if |got - want| <= absolute +
/// relative * |want| + of_largest * max |want|.
struct Tolerance {
  double relative = 0;    ///< The difference allowed as a fraction of the expected element.
  double absolute = 0;    ///< The difference allowed whatever the element's size.
  double of_largest = 0;  ///< The difference allowed as a fraction of the largest expected element.

  /// The tolerance that a sharded run in `dtype` should keep to, against a run on one rank.
  static constexpr Tolerance for_type(DType dtype) {
    return size_of(dtype) == 2 ? Tolerance{2e-2, 2e-2} : Tolerance{.of_largest = 1e-4};
  }
};

/// What `compare` found. It prints as one line.
struct Comparison {
  Shape shape{};           ///< The shape of the result that was checked.
  Shape expected_shape{};  ///< If it differs from `shape`, no elements were compared.
  bool finite = true;      ///< Whether neither tensor holds an infinity or a NaN.
  Index outliers = 0;      ///< The number of elements outside the tolerance.
  double absolute = 0;     ///< The largest difference between two elements.
  double relative = 0;     ///< The largest difference over the largest expected magnitude.

  /// Whether the shapes are equal, and all elements are finite and within the tolerance.
  bool passed() const { return shape == expected_shape && finite && outliers == 0; }
  /// True if the comparison `passed()`.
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
