#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>

#include <doctest/doctest.h>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/core/random.hpp"
#include "tpkit/cpu/device.hpp"
#include "tpkit/testing/compare.hpp"

namespace tests {

using namespace tpkit;
using World = AnyCommunicator<cpu::Device>;

/// Runs `body` on that many ranks: threads, or under mpirun the first of its processes. Test cases
/// that call it belong in the suite "ranks", which runs both ways.
void on_ranks(int ranks, const std::function<void(const World&)>& body);

/// Under mpirun and inside `on_ranks`: this rank's `counts` elements of MPI_Reduce_scatter.
std::optional<std::vector<float>> mpi_reduce_scatter(const std::vector<float>& values,
                                                     const std::vector<Index>& counts);

inline std::filesystem::path fixture(const std::string& name) {
  return std::filesystem::path(TPKIT_FIXTURES) / name;
}

/// Further data, computed by other libraries, that the repository does not hold.
inline std::filesystem::path reference_data(const std::string& name = "") {
  const char* folder = std::getenv("TPKIT_REFERENCE_DIR");
  return folder == nullptr ? std::filesystem::path() : std::filesystem::path(folder) / name;
}

inline bool without_reference_data() { return reference_data().empty(); }

/// The message of the `Exception` that `action` throws, or else a complaint.
template <class Exception = InvalidArgument>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// For CHECK: shows the whole text on failure.
struct Text {
  std::string value;
  bool operator==(const char* part) const { return value.find(part) != std::string::npos; }
  friend std::ostream& operator<<(std::ostream& out, const Text& text) { return out << text.value; }
};

#define CHECK_FAILS(Exception, part, ...)                                                     \
  CHECK(tests::Text{tests::message_of<Exception>([&] { static_cast<void>(__VA_ARGS__); })} == \
        (part))

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tpkit t\u00e9st XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

  std::filesystem::path write(const std::string& name, const std::string& content) const {
    std::ofstream(path_ / name, std::ios::binary) << content;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

inline Tensor floats(const std::vector<float>& values, const Shape& shape) {
  return from_values(values, shape);
}

inline Tensor filled(const Shape& shape, float value, DType dtype = DType::f32) {
  return host_clone(floats(std::vector(detail::to_size(shape.count()), value), shape), dtype);
}

inline float first_value(const Tensor& tensor) { return to_values<float>(tensor).at(0); }

/// Element i of the result is `function(i)`.
inline Tensor tabulate(const Shape& shape, const std::function<double(Index)>& function,
                       DType dtype = DType::f32) {
  std::vector<double> values;
  for (Index i = 0, count = shape.count(); i < count; ++i) values.push_back(function(i));
  return host_clone(from_values(values, shape), dtype);
}

/// The same values with the dimensions in another order in memory, and gaps between them.
inline Tensor scattered(const Tensor& tensor, Random& random) {
  if (tensor.dims() == 0) return tensor;
  const auto a = static_cast<int>(random.integer({0, tensor.dims()}));
  const auto b = static_cast<int>(random.integer({0, tensor.dims()}));
  Shape padded = tensor.transpose(a, b).shape();
  for (int dim = 0; dim < padded.dims(); ++dim) padded[dim] += random.integer({0, 3});
  Tensor view = host_zeros(padded, tensor.dtype()).transpose(a, b);
  for (int dim = 0; dim < view.dims(); ++dim)
    view = view.slice(dim, {view.size(dim) - tensor.size(dim), view.size(dim)});
  host_copy(view, tensor);
  return view;
}

inline bool same_bytes(const Tensor& a, const Tensor& b) {
  const Tensor x = a.is_contiguous() ? a : host_clone(a, a.dtype());
  const Tensor y = b.is_contiguous() ? b : host_clone(b, b.dtype());
  return x.shape() == y.shape() && x.dtype() == y.dtype() &&
         (x.empty() || std::memcmp(x.address(), y.address(), detail::to_size(x.bytes())) == 0);
}

inline constexpr Tolerance near_float64{.of_largest = 1e-5};

}  // namespace tests
