#pragma once

#include <string>

#include "tpkit/io/checksums.hpp"
#include "tpkit/io/folder.hpp"
#include "tpkit/io/tensor_names.hpp"
#include "tpkit/train/snapshot_header.hpp"

// A snapshot is one safetensors file of whole f32 tensors, so it depends on no mesh.

namespace tpkit {

/// What `Trainer::save` wrote, mapped for reading. Any mesh can resume it.
class Snapshot {
 public:
  /// The name of a snapshot's one file in its folder.
  static constexpr const char* file_name = detail::snapshot_file;

  /// Opens the snapshot in `folder`, and verifies its checksums. Throws a FileError if it is
  /// damaged, or if this release cannot read its format. Format version 1 has no checksums, so
  /// damage to such a file is not detected.
  explicit Snapshot(const Path& folder)
      : path_(folder / file_name), file_(read_safetensors(path_)) {
    const auto found = file_.metadata.find(detail::snapshot_key);
    if (found == file_.metadata.end()) fail("it is not a tpkit snapshot");
    const Config json = Config::parse(found->second, path_.native());
    const Index version = json.size("version").value_or(0);
    if (version < 1 || version > detail::snapshot_version) {
      fail("its format version is ", version, ", and this release of tpkit reads 1 to ",
           detail::snapshot_version);
    }
    for (const Index checksum :
         version == 1 ? detail::checksums_of(file_) : detail::verify_checksums(file_, path_)) {
      content_.add(checksum);
    }
    header_ = detail::snapshot_header(json, file_.metadata);
    unwrap_names();
  }

  /// The snapshot's file: `file_name` in its folder.
  const Path& path() const { return path_; }
  /// The step count and settings of the run that wrote the snapshot.
  const SnapshotHeader& header() const { return header_; }
  /// Read-only views of whole f32 tensors. They are named weight.NAME, first_moment.NAME and
  /// second_moment.NAME for each trained parameter, and
  /// fp8.LAYER.{input,weight,gradient}.{history,scale}.
  const TensorMap& tensors() const { return file_.tensors; }

  /// The tensor called `name`. Throws a FileError unless it is there, in f32 and of that `shape`.
  const Tensor& tensor(const std::string& name, const Shape& shape) const {
    const auto found = file_.tensors.find(name);
    if (found == file_.tensors.end())
      fail("tensor ", name, " is missing; is it another model's snapshot?");
    const Tensor& x = found->second;
    if (x.dtype() != DType::f32 || x.shape() != shape) {
      fail("tensor ", name, " is ", x.dtype(), ' ', x.shape(), ", but the model needs f32 ", shape,
           "; is it another model's snapshot?");
    }
    return x;
  }

  friend Facts facts_of(const Snapshot& snapshot);

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    detail::fail_in(path_.native(), parts...);
  }

  /// Snapshots of H3 from release 0.2 use the model file's tensor names, including any wrapper
  /// prefixes. `Checkpoint` removes those prefixes, so they are removed here too.
  void unwrap_names() {
    std::map<std::string, TensorMap> by_kind;
    for (const auto& [name, tensor] : std::exchange(file_.tensors, {})) {
      const std::size_t rest = name.find('.') + 1;
      by_kind[name.substr(0, rest)][name.substr(rest)] = tensor;
    }
    for (auto& [kind, tensors] : by_kind) {
      detail::unwrap_names(tensors);
      for (const auto& [name, tensor] : tensors) file_.tensors[kind + name] = tensor;
    }
    detail::unwrap_names(header_.frozen);
  }

  Path path_;
  Safetensors file_;
  SnapshotHeader header_;
  detail::Fingerprint content_;
};

/// For `require_same`: a step count and checksum that identify `snapshot`, independently of its
/// path.
inline Facts facts_of(const Snapshot& snapshot) {
  return {{"the snapshot", detail::concat("step ", snapshot.header_.steps, " with checksum ",
                                          std::hex, snapshot.content_.value)}};
}

}  // namespace tpkit
