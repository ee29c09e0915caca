#pragma once

#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/io/safetensors.hpp"

// Safetensors files with checksums, to detect corruption. One extra tensor holds a checksum of the
// header, and then one of each other tensor, in the order of their names.
//
// The checksum is `Fingerprint`. Each of its rounds is invertible, so a change within one 8-byte
// word, such as a flipped bit, always changes the result.

namespace tpkit {
namespace detail {

inline constexpr const char* checksums_name = "tpkit.checksums";

inline Index checksum_of(std::string_view bytes) {
  Fingerprint checksum;
  checksum.add(bytes);
  return static_cast<Index>(checksum.value);
}

inline Index checksum_of(const Tensor& tensor) {
  const Tensor dense = host_contiguous(tensor);
  return checksum_of({reinterpret_cast<const char*>(dense.address()), to_size(dense.bytes())});
}

inline Index checksum_of(const TensorSpecs& specs, const Metadata& metadata) {
  Json header = Json::object();
  for (const auto& [key, value] : metadata) header["metadata"][key] = value;
  for (const auto& [name, spec] : specs) {
    header["tensors"][name] = {safetensors_dtypes[static_cast<std::size_t>(spec.dtype)],
                               std::vector(spec.shape.begin(), spec.shape.end())};
  }
  return checksum_of(to_text(header));
}

/// The header's checksum, and then each tensor's. Reads the whole file.
inline std::vector<Index> checksums_of(const Safetensors& file) {
  std::vector<Index> checksums{checksum_of(specs_of(file.tensors), file.metadata)};
  for (const auto& [name, tensor] : file.tensors) checksums.push_back(checksum_of(tensor));
  return checksums;
}

/// Takes the stored checksums out of `file`, and returns them. Throws a FileError that names what
/// does not match them.
inline std::vector<Index> verify_checksums(Safetensors& file, const Path& path) {
  const auto stored = file.tensors.extract(checksums_name);
  if (!stored || stored.mapped().dtype() != DType::i64)
    fail_in(path.native(), "it is damaged: its checksums are missing");
  const std::vector<Index> expected = to_values<Index>(stored.mapped());
  std::vector<Index> found = checksums_of(file);
  if (expected.size() != found.size() || expected[0] != found[0])
    fail_in(path.native(), "it is damaged: its header does not match its checksum");
  std::size_t place = 1;
  for (const auto& [name, tensor] : file.tensors) {
    if (expected[place] != found[place])
      fail_in(path.native(), "it is damaged: tensor ", name, " does not match its checksum");
    ++place;
  }
  return found;
}

/// A `SafetensorsWriter` that adds the checksums.
class ChecksumWriter {
 public:
  ChecksumWriter(const Path& path, const TensorSpecs& specs, const Metadata& metadata)
      : file_(path, with_checksums(specs), metadata), of_header_(checksum_of(specs, metadata)) {}

  void write(const std::string& name, const Tensor& tensor) {
    file_.write(name, tensor);
    of_tensors_[name] = checksum_of(tensor);
  }

  void commit() {
    std::vector<Index> checksums{of_header_};
    for (const auto& [name, checksum] : of_tensors_) checksums.push_back(checksum);
    file_.write(checksums_name, from_values(checksums));
    file_.commit();
  }

 private:
  static TensorSpecs with_checksums(TensorSpecs specs) {
    const Index count = std::ssize(specs) + 1;
    specs[checksums_name] = {DType::i64, {count}};
    return specs;
  }

  SafetensorsWriter file_;
  Index of_header_;
  std::map<std::string, Index> of_tensors_;
};

}  // namespace detail

/// A checksum of the names, types, shapes and elements of host `tensors`, such as a data set. It is
/// the same in every release, so a snapshot's notes may keep it. Reads the tensors whole.
inline std::uint64_t checksum(const TensorMap& tensors) {
  const Tensor each = from_values(detail::checksums_of({tensors, {}}));
  return static_cast<std::uint64_t>(detail::checksum_of(each));
}

}  // namespace tpkit
