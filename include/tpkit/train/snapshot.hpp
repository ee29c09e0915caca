#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "tpkit/io/safetensors.hpp"
#include "tpkit/quant/delayed_scaling.hpp"
#include "tpkit/train/adamw.hpp"

// A snapshot is one safetensors file of whole f32 tensors, so it depends on no mesh.

namespace tpkit {

/// What a snapshot says about the run that wrote it.
struct SnapshotHeader {
  Index steps = 0;
  AdamW adamw{};
  std::optional<double> max_gradient_norm{};
  std::optional<Fp8Recipe> fp8{};
  Metadata notes{};  ///< The writer's own.
};

namespace detail {

inline constexpr const char* snapshot_key = "tpkit.snapshot";
inline constexpr Index snapshot_version = 1;
inline constexpr std::array<std::pair<const char*, double AdamW::*>, 5> adamw_keys{
    {{"learning_rate", &AdamW::learning_rate},
     {"beta1", &AdamW::beta1},
     {"beta2", &AdamW::beta2},
     {"epsilon", &AdamW::epsilon},
     {"weight_decay", &AdamW::weight_decay}}};

/// `header` as a file holds it.
inline Metadata metadata_of(const SnapshotHeader& header) {
  Json json{{"version", snapshot_version}, {"steps", header.steps}};
  for (const auto& [name, setting] : adamw_keys) json["adamw"][name] = header.adamw.*setting;
  if (header.max_gradient_norm) json["max_gradient_norm"] = *header.max_gradient_norm;
  if (header.fp8) {
    json["fp8"] = {{"format", "hybrid"},
                   {"history", header.fp8->history},
                   {"rule", header.fp8->rule == AmaxRule::max ? "max" : "most_recent"},
                   {"margin", header.fp8->margin}};
  }
  Metadata all = header.notes;
  all[snapshot_key] = to_text(json);
  return all;
}

}  // namespace detail

/// A snapshot, mapped for reading. Its tensors are named weight.NAME, first_moment.NAME and
/// second_moment.NAME for each parameter, and fp8.LAYER.{input,weight,gradient}.{history,scale}.
class Snapshot {
 public:
  static constexpr const char* file_name = "snapshot.safetensors";

  /// Throws a FileError unless `folder` holds a snapshot that this release reads.
  explicit Snapshot(const Path& folder)
      : path_(folder / file_name), file_(read_safetensors(path_)) {
    const auto found = file_.metadata.find(detail::snapshot_key);
    if (found == file_.metadata.end()) fail("it is not a tpkit snapshot");
    const Config json = Config::parse(found->second, path_.native());
    if (const auto written = json.size("version"); written != detail::snapshot_version) {
      fail("its format version is ", written.value_or(0), ", and this release of tpkit reads ",
           detail::snapshot_version);
    }
    const auto number = [&](const Config& section, const char* name) {
      const std::optional<double> value = section.number(name);
      if (!value) fail("its header lacks ", name);
      return *value;
    };
    const auto count = [&](const Config& section, const char* name, double most) {
      const double value = number(section, name);
      if (!(value >= 0 && value <= most && value == std::floor(value)))
        section.refuse(name, "it is no valid count");
      return static_cast<Index>(value);
    };
    header_.steps = count(json, "steps", 0x1p53);
    for (const auto& [name, setting] : detail::adamw_keys)
      header_.adamw.*setting = number(json.section("adamw"), name);
    header_.max_gradient_norm = json.positive("max_gradient_norm");
    if (const Config fp8 = json.section("fp8"); !fp8.empty()) {
      header_.fp8 = {count(fp8, "history", 0x1p31),
                     fp8.text("rule") == "most_recent" ? AmaxRule::most_recent : AmaxRule::max,
                     static_cast<int>(count(fp8, "margin", 100))};
    }
    header_.notes = file_.metadata;
    header_.notes.erase(detail::snapshot_key);
  }

  const Path& path() const { return path_; }
  const SnapshotHeader& header() const { return header_; }
  const TensorMap& tensors() const { return file_.tensors; }

  /// Throws a FileError unless it is there, in f32 and of that shape.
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

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    detail::fail_in(path_.native(), parts...);
  }

  Path path_;
  Safetensors file_;
  SnapshotHeader header_;
};

}  // namespace tpkit
