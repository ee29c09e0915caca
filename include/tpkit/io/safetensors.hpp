#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "tpkit/core/host.hpp"
#include "tpkit/io/config.hpp"

namespace tpkit {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// Strings by name, as the header of a safetensors file holds them.
using Metadata = std::map<std::string, std::string, std::less<>>;

/// The content of one safetensors file.
struct Safetensors {
  /// By name: read-only views of the mapped file, which they keep open. They may be unaligned.
  TensorMap tensors;
  Metadata metadata;  ///< The header's `__metadata__`.
};

namespace detail {

/// In the order of DType.
inline constexpr std::array<std::string_view, 15> safetensors_dtypes{
    "F32", "BF16", "F16", "F64", "F8_E4M3", "F8_E5M2", "I8",  "I16",
    "I32", "I64",  "U8",  "U16", "U32",     "U64",     "BOOL"};

/// The format's other types, with the bits of an element.
inline constexpr std::array<std::pair<std::string_view, Index>, 7> opaque_dtypes{
    {{"F4", 4},
     {"F6_E2M3", 6},
     {"F6_E3M2", 6},
     {"F8_E8M0", 8},
     {"F8_E4M3FNUZ", 8},
     {"F8_E5M2FNUZ", 8},
     {"C64", 64}}};

/// A tensor of one of the `opaque_dtypes`. It can be copied, but not computed with.
struct OpaqueTensor {
  std::string dtype;
  Shape shape;
  Tensor bytes;

  /// The error message for code that needs the values of this tensor, which is called `name`.
  std::string refusal(std::string_view name) const {
    return concat("tensor ", name, " is ", dtype, ", which tpkit does not compute with");
  }
};

using OpaqueTensors = std::map<std::string, OpaqueTensor, std::less<>>;

struct WholeSafetensors : Safetensors {
  OpaqueTensors opaque;
};

inline constexpr const char* use_the_original =
    "download the unquantised model as safetensors, which tpkit convert can make smaller";

struct HeaderEntry {
  DType dtype;
  Shape shape;
  Range bytes;
  std::string opaque_dtype{};  ///< If set, it counts in place of `dtype`.
};

/// The tensors view `content`, and keep its `mapping` if it has one. `name` is for error messages.
WholeSafetensors parse_safetensors(std::string_view content, std::string_view name,
                                   const MappedFile* mapping = nullptr);

inline WholeSafetensors read_whole_safetensors(const Path& path) {
  const MappedFile file(path);
  return parse_safetensors(file.bytes, path.native(), &file);
}

}  // namespace detail

/// Maps a safetensors file and checks its header. No tensor is read until it is used. Tensors of
/// types that `DType` lacks, such as F8_E8M0, are left out. Throws a FileError.
inline Safetensors read_safetensors(const Path& path) {
  detail::WholeSafetensors file = detail::read_whole_safetensors(path);
  return {std::move(file.tensors), std::move(file.metadata)};
}

/// What a `SafetensorsWriter` must know of a tensor before any is written.
struct TensorSpec {
  DType dtype;  ///< The type in the file, which the written tensor must have.
  Shape shape;  ///< The shape in the file, which the written tensor must have.
};

/// Every tensor that a file will hold, by name.
using TensorSpecs = std::map<std::string, TensorSpec, std::less<>>;

namespace detail {

inline TensorSpecs specs_of(const TensorMap& tensors) {
  TensorSpecs specs;
  for (const auto& [name, tensor] : tensors) specs[name] = {tensor.dtype(), tensor.shape()};
  return specs;
}

}  // namespace detail

/// Writes a safetensors file one tensor at a time, in any order. The file appears at `commit`; if
/// that is never reached, whatever was at the path stays as it was.
class SafetensorsWriter {
 public:
  /// Starts a file that will hold just the tensors of `specs`. Throws a FileError.
  SafetensorsWriter(const Path& path, const TensorSpecs& specs, const Metadata& metadata = {})
      : SafetensorsWriter(path, specs, metadata, {}) {}

  /// Starts a file that also holds copies of the `opaque` tensors. For tpkit's own `convert`.
  SafetensorsWriter(const Path& path, const TensorSpecs& specs, const Metadata& metadata,
                    const detail::OpaqueTensors& opaque);

  /// Writes the tensor called `name`, once. It is on the host, has any strides, and matches its
  /// spec.
  void write(const std::string& name, const Tensor& tensor) {
    const auto found = unwritten_.find(name);
    detail::require(found != unwritten_.end(), "tensor ", name,
                    " was not announced, or is written twice");
    const detail::HeaderEntry& entry = found->second;
    detail::require_shape(tensor, entry.shape, name);
    detail::require(tensor.dtype() == entry.dtype, name, " is ", tensor.dtype(), ", expected ",
                    entry.dtype);
    const Tensor dense = detail::host_contiguous(tensor);
    file_.write(data_start_ + entry.bytes.start, dense.address(), entry.bytes.size());
    unwritten_.erase(found);
  }

  /// Puts the file in place. Throws an InvalidArgument if a tensor was never written.
  void commit() {
    if (!unwritten_.empty())
      detail::fail("tensor ", unwritten_.begin()->first, " was never written");
    file_.commit();
  }

 private:
  detail::AtomicFile file_;
  std::map<std::string, detail::HeaderEntry> unwritten_;
  Index data_start_ = 0;
};

/// Writes host tensors to a safetensors file, which appears whole or not at all.
inline void write_safetensors(const Path& path, const TensorMap& tensors,
                              const Metadata& metadata = {}) {
  SafetensorsWriter writer(path, detail::specs_of(tensors), metadata);
  for (const auto& [name, tensor] : tensors) writer.write(name, tensor);
  writer.commit();
}

#if TPKIT_DEFINITIONS

namespace detail {

/// For a file that is no safetensors file: throws a FileError if it is a data set or a config.
inline void refuse_data_file(std::string_view bytes, std::string_view file) {
  const auto is_text = [](unsigned char letter) { return letter >= ' ' || std::isspace(letter); };
  const char* kind = bytes.starts_with("PAR1")                          ? "a Parquet file"
                     : bytes.starts_with("\x93NUMPY")                   ? "a NumPy file"
                     : std::ranges::all_of(bytes.substr(0, 8), is_text) ? "text, such as JSONL"
                                                                        : nullptr;
  if (kind == nullptr) return;
  fail_in(file, "it holds no weights or inputs: it is ", kind, ", not a safetensors file; ",
          file.ends_with(".json")
              ? "for weights, name the model's folder or its .safetensors file; "
              : "",
          "for inputs, tokenise the text and save input_ids as safetensors");
}

/// The JSON header, after checking that this is a safetensors file at all.
inline std::string_view header_text(std::string_view bytes, std::string_view file) {
  refuse_lfs_pointer(bytes, file);
  if (bytes.starts_with("GGUF")) fail_in(file, "a GGUF file, where a safetensors file is needed");
  if (bytes.size() < 8)
    fail_in(file, "truncated: ", bytes.size(), " bytes is too short for a safetensors file");
  const auto length = load<std::uint64_t>(bytes.data());
  constexpr auto limit = static_cast<std::uint64_t>(header_limits.bytes);
  if (length > limit || length > bytes.size() - 8) {
    if (bytes.starts_with("PK\3\4") || (bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5 &&
                                        !bytes.substr(8).starts_with('{'))) {
      fail_in(file, "a pickle, as torch.save writes, not a safetensors file");
    }
    if (length > limit) {
      refuse_data_file(bytes, file);
      fail_in(file, "not a safetensors file, or its header too large: ", length,
              " bytes, and the limit is ", limit);
    }
    fail_in(file, "truncated: its header takes ", length, " bytes, but the file has ",
            bytes.size());
  }
  return bytes.substr(8, length);
}

/// Throws an InvalidArgument, to which the caller adds the names of the file and the tensor.
inline HeaderEntry parse_entry(const Json& entry) {
  const auto numbers = [&](const char* key) {
    require(entry.contains(key) && entry[key].is_array(), "it has no list \"", key, '"');
    Shape values;
    for (const Json& value : entry[key]) {
      require(value.is_number_unsigned() && value.get<Index>() >= 0, "its ", key,
              " must be whole numbers below 2^63");
      values.push_back(value.get<Index>());
    }
    return values;
  };
  require(entry.contains("dtype") && entry["dtype"].is_string(), "it has no dtype");
  const auto name = entry["dtype"].get<std::string>();
  const auto* found = std::ranges::find(safetensors_dtypes, name);
  const auto* other =
      std::ranges::find_if(opaque_dtypes, [&](const auto& type) { return type.first == name; });
  require(found != safetensors_dtypes.end() || other != opaque_dtypes.end(), "its dtype ", name,
          " is not one of ", join(safetensors_dtypes));
  const Shape shape = numbers("shape");
  const Shape offsets = numbers("data_offsets");
  require(offsets.dims() == 2, "its data_offsets must be two numbers");
  const Range bytes{offsets[0], offsets[1]};
  row_major_strides(shape);  // Checks that they fit.
  if (other != opaque_dtypes.end()) {
    const Index bits = bytes_of(Shape{bytes_of(shape, DType::u8), other->second}, DType::u8);
    require(bits % 8 == 0 && bytes.size() == bits / 8, name, ' ', shape, " takes ", bits,
            " bits, but its data_offsets are ", bytes);
    return {DType::u8, shape, bytes, name};
  }
  const auto dtype = static_cast<DType>(found - safetensors_dtypes.begin());
  require(bytes.size() == bytes_of(shape, dtype), name, ' ', shape, " takes ",
          bytes_of(shape, dtype), " bytes, but its data_offsets are ", bytes);
  return {dtype, shape, bytes};
}

TPKIT_INLINE WholeSafetensors parse_safetensors(std::string_view content, std::string_view name,
                                                const MappedFile* mapping) {
  const std::string_view text = header_text(content, name);
  const std::string_view data = content.substr(8 + text.size());
  const Json header = parse_json_object(text, name, header_limits, mapping);
  const std::shared_ptr<void> owner = mapping != nullptr ? mapping->owner : nullptr;

  WholeSafetensors result;
  std::vector<std::tuple<Index, Index, std::string_view>> extents;
  for (auto item = header.begin(); item != header.end(); ++item) {
    const std::string& key = item.key();
    if (key == "__metadata__") {
      if (!item->is_null() && !item->is_object()) fail_in(name, "its metadata is not an object");
      for (auto note = item->begin(); note != item->end(); ++note) {
        if (!note->is_string()) fail_in(name, "its metadata ", note.key(), " is not text");
        result.metadata[note.key()] = note->get<std::string>();
      }
      continue;
    }
    try {
      const auto [dtype, shape, bytes, opaque_dtype] = parse_entry(*item);
      require(bytes.stop <= std::ssize(data), "the file is truncated: it needs bytes ", bytes,
              " of the data, but there are ", data.size());
      const Shape held = opaque_dtype.empty() ? shape : Shape{bytes.size()};
      const Tensor tensor(const_cast<char*>(data.data()) + bytes.start, dtype, held,
                          row_major_strides(held), Memory::host, owner);
      if (opaque_dtype.empty()) {
        result.tensors[key] = tensor;
      } else {
        result.opaque[key] = {opaque_dtype, shape, tensor};
      }
      extents.emplace_back(bytes.start, bytes.stop, key);
    } catch (const InvalidArgument& error) {
      fail_in(name, "tensor ", key, ": ", error.what());
    }
  }

  std::ranges::sort(extents);
  Index end = 0;
  for (const auto& [start, stop, key] : extents) {
    if (start != end)
      fail_in(name, "tensor ", key, start < end ? " overlaps" : " leaves a gap after",
              " the one before it");
    end = stop;
  }
  if (end != std::ssize(data))
    fail_in(name, std::ssize(data) - end, " bytes follow the last tensor");
  return result;
}

}  // namespace detail

TPKIT_INLINE SafetensorsWriter::SafetensorsWriter(const Path& path, const TensorSpecs& specs,
                                                  const Metadata& metadata,
                                                  const detail::OpaqueTensors& opaque)
    : file_(path) {
  detail::require(!specs.contains("__metadata__"), "a tensor cannot be named __metadata__");
  detail::Json header = detail::Json::object();
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  Index offset = 0;
  const auto place = [&](const std::string& name, std::string_view dtype, const Shape& shape,
                         const TensorSpec& given) {
    const Range bytes = Range{0, detail::bytes_of(given.shape, given.dtype)}.shifted(offset);
    header[name] = {{"dtype", dtype},
                    {"shape", std::vector(shape.begin(), shape.end())},
                    {"data_offsets", {bytes.start, bytes.stop}}};
    unwritten_[name] = {given.dtype, given.shape, bytes};
    offset = bytes.stop;
  };
  for (const Index width : {8, 4, 2, 1}) {  // Widest first, which aligns every tensor.
    for (const auto& [name, spec] : specs) {
      if (size_of(spec.dtype) != width) continue;
      place(name, detail::at(detail::safetensors_dtypes, static_cast<Index>(spec.dtype)),
            spec.shape, spec);
    }
  }
  for (const auto& [name, tensor] : opaque)
    place(name, tensor.dtype, tensor.shape, {DType::u8, tensor.bytes.shape()});
  std::string text = detail::to_text(header);
  // A file that could not be read back is worse than none.
  detail::require_within(detail::header_limits, text, path.native());
  const Index length = detail::round_up(std::ssize(text), 8);
  text.resize(detail::to_size(length), ' ');
  file_.write(0, &length, 8);
  file_.write(8, text.data(), length);
  data_start_ = 8 + length;
  for (const auto& [name, tensor] : opaque) write(name, tensor.bytes);
}

#endif

}  // namespace tpkit
