#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <vector>

#include "tpkit/io/config.hpp"
#include "tpkit/io/gguf_cursor.hpp"
#include "tpkit/quant/matrix.hpp"

// The container of GGUF: a header of typed values and of tensors' places, then the tensors.

namespace tpkit {

/// All the metadata of a GGUF file, as the text of one JSON object. That includes the tokenizer and
/// the chat template. Throws a FileError.
std::string read_gguf_metadata(const Path& path);

namespace detail {

struct GgufTensor {
  Shape shape;    ///< Outermost first.
  Matrix matrix;  ///< With all dimensions but the last merged.
};

struct GgufFile {
  std::string name;  ///< For error messages.
  std::map<std::string_view, GgufValue, std::less<>> values{};
  std::map<std::string, GgufTensor, std::less<>> tensors{};
  std::shared_ptr<void> owner{};  ///< Of the memory that the `values` view.
  std::vector<Path> parts{};      ///< The files that were read.

  /// The values whose keys start with `prefix`, which must be small.
  Config settings(std::string_view prefix) const;
  /// The strings of the list under `key`. Empty if there is no such list.
  std::vector<std::string_view> strings(std::string_view key) const;
  /// The value under `key`, or null.
  Json json(std::string_view key) const;
};

inline bool is_gguf(const Path& path) { return MappedFile(path).bytes.starts_with("GGUF"); }

/// The result views `content`, and keeps its `mapping` if it has one.
GgufFile parse_gguf(std::string_view content, const std::string& name,
                    const MappedFile* mapping = nullptr);

/// The model in `path`, and in the other files of its split, if any.
GgufFile read_gguf(const Path& path);

/// The name of part `number`, from 1, of the split that `path` belongs to. Empty if `path` does not
/// end as llama.cpp's parts do: in -00001-of-00003.gguf, say.
inline Path gguf_part(const Path& path, Index number) {
  constexpr std::string_view ending = "-#####-of-#####.gguf";
  std::string name = path.native();
  const auto fits = [](char wanted, char got) {
    return wanted == '#' ? '0' <= got && got <= '9' : wanted == got;
  };
  if (name.size() < ending.size()) return {};
  const std::size_t start = name.size() - ending.size();
  if (!std::ranges::equal(ending, std::string_view(name).substr(start), fits)) return {};
  return name.replace(start + 1, 5, std::to_string(100000 + number), 1, 5);
}

}  // namespace detail

#if TPKIT_DEFINITIONS

namespace detail {

/// A matrix with no rows, of the type that GGUF numbers so. Throws an InvalidArgument for others.
inline Matrix of_gguf_type(std::uint32_t type) {
  using namespace formats;
  constexpr std::array<std::string_view, 44> names{
      "F32",   "F16",        "Q4_0",       "Q4_1",       "Q4_2",     "Q4_3",     "Q5_0",
      "Q5_1",  "Q8_0",       "Q8_1",       "Q2_K",       "Q3_K",     "Q4_K",     "Q5_K",
      "Q6_K",  "Q8_K",       "IQ2_XXS",    "IQ2_XS",     "IQ3_XXS",  "IQ1_S",    "IQ4_NL",
      "IQ3_S", "IQ2_S",      "IQ4_XS",     "I8",         "I16",      "I32",      "I64",
      "F64",   "IQ1_M",      "BF16",       "Q4_0_4_4",   "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",
      "TQ2_0", "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4",    "NVFP4",    "Q1_0",
      "Q2_0",  "F8_E4M3"};
  const std::string name = type < names.size() ? std::string(names[type]) : concat("number ", type);
  std::vector<std::string_view> known;
  for (const auto& [own, dtype] :
       {std::pair{"F32", DType::f32}, {"F16", DType::f16}, {"BF16", DType::bf16}}) {
    if (name == known.emplace_back(own)) return host_tensor({0, 0}, dtype);
  }
  for (const Format& format :
       {q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4}) {
    if (name == known.emplace_back(format.name)) return {format, 0, host_tensor({0, 0}, DType::u8)};
  }
  fail("its type is ", name, ", and tpkit reads only ", join(known));
}

/// Views the tensor at `offset` in `data`. Throws an InvalidArgument.
inline GgufTensor gguf_tensor(const Shape& shape, std::uint32_t type, std::string_view data,
                              std::uint64_t offset, const std::shared_ptr<void>& owner) {
  Matrix matrix = of_gguf_type(type);
  const Format& format = matrix.format;
  const DType dtype = matrix.codes.dtype();
  matrix.columns = shape[-1];
  require(shape.count() > 0 && matrix.columns % format.block_columns == 0, "its shape ", shape,
          " is empty, or has no whole blocks of ", format.name);
  const Shape held{shape.count() / matrix.columns,
                   format.blocks(matrix.columns) * format.codes_per_block()};
  const std::size_t bytes = to_size(bytes_of(held, dtype));
  require(offset <= data.size() && bytes <= data.size() - offset,
          "the file is truncated: it needs ", bytes, " bytes from byte ", offset,
          " of the data, but there are ", data.size());
  matrix.codes = {const_cast<char*>(data.data()) + offset,
                  dtype,
                  held,
                  row_major_strides(held),
                  Memory::host,
                  owner};
  return {shape, matrix};
}

inline void read_gguf_tensors(GgufFile& file, std::string_view content, GgufCursor cursor,
                              std::uint64_t count) {
  struct Entry {
    std::string_view name;
    Shape shape{};
    std::uint32_t type = 0;
    std::uint64_t offset = 0;
  };
  std::vector<Entry> entries;
  for (; count > 0; --count) {
    Entry& entry = entries.emplace_back(Entry{cursor.string()});
    const auto dims = cursor.number<std::uint32_t>();
    if (dims < 1 || dims > 4 || entry.name.size() > 200)
      fail_in(file.name, "damaged: tensor ", entry.name.substr(0, 200), " has ", dims,
              " dimensions, and a name of ", entry.name.size(), " bytes");
    std::array<Index, 4> sizes{};
    for (std::uint32_t dim = 0; dim < dims; ++dim) {
      const auto size = cursor.count("elements along a dimension", std::uint64_t{1} << 40);
      sizes[dims - 1 - dim] = static_cast<Index>(size);
    }
    for (const Index size : std::span(sizes).first(dims)) entry.shape.push_back(size);
    entry.type = cursor.number<std::uint32_t>();
    entry.offset = cursor.number<std::uint64_t>();
  }

  constexpr const char* key = "general.alignment";
  const std::size_t alignment = to_size(file.settings(key).size(key).value_or(32));
  const std::size_t start = (cursor.position() + alignment - 1) / alignment * alignment;
  const std::string_view data = content.substr(std::min(start, content.size()));
  std::ranges::sort(entries, {}, &Entry::offset);
  std::uint64_t end = 0;
  for (const auto& [name, shape, type, offset] : entries) {
    try {
      const GgufTensor tensor = gguf_tensor(shape, type, data, offset, file.owner);
      // Writers leave no other gaps, so this finds most damage to a shape, a type or an offset.
      require(offset == (end + alignment - 1) / alignment * alignment,
              "the file is damaged: it starts at byte ", offset,
              " of the data, and the tensor before it ends at ", end);
      require(file.tensors.emplace(name, tensor).second, "it is listed twice");
      end = offset + to_size(tensor.matrix.codes.bytes());
    } catch (const InvalidArgument& error) {
      fail_in(file.name, "tensor ", name, ": ", error.what());
    }
  }
}

TPKIT_INLINE GgufFile parse_gguf(std::string_view content, const std::string& name,
                                 const MappedFile* mapping) {
  refuse_lfs_pointer(content, name);
  if (!content.starts_with("GGUF")) fail_in(name, "not a GGUF file");
  GgufCursor cursor(content, name);
  cursor.take(4);
  const auto version = cursor.number<std::uint32_t>();
  if (version != 0 && version % 0x10000 == 0)
    fail_in(name, "a big-endian GGUF file, which tpkit does not read");
  if (version != 2 && version != 3)
    fail_in(name, "GGUF version ", version, ", and tpkit reads 2 and 3");

  constexpr std::uint64_t most = 1 << 16;
  GgufFile file{.name = name, .owner = mapping != nullptr ? mapping->owner : nullptr};
  const std::uint64_t tensors = cursor.count("tensors", most);
  for (std::uint64_t left = cursor.count("keys", most); left > 0; --left) {
    const std::string_view key = cursor.string();
    if (!file.values.emplace(key, cursor.skip(cursor.number<std::uint32_t>(), key)).second)
      fail_in(name, "damaged: it has the key \"", key.substr(0, 200), "\" twice");
  }
  read_gguf_tensors(file, content, cursor, tensors);
  return file;
}

TPKIT_INLINE GgufFile read_gguf(const Path& path) {
  const auto read = [](const Path& part) {
    const MappedFile mapping(part);
    GgufFile file = parse_gguf(mapping.bytes, part.native(), &mapping);
    file.parts = {part};
    return file;
  };
  GgufFile model = read(path);
  const Index count = model.settings("split.").size("split.count", 0).value_or(1);
  if (count <= 1) return model;
  if (gguf_part(path, 1).empty())
    fail_in(path.native(), "it is one of ", count,
            " parts, but its name does not end as in -00001-of-00002.gguf");
  for (Index number = 1; number <= count; ++number) {
    const Path name = gguf_part(path, number);
    if (!is_present(name))
      fail_in(path.native(), "its part ", name.filename().native(), " is missing");
    GgufFile part = read(name);
    const Config split = part.settings("split.");
    if (split.size("split.no", 0) != number - 1 || split.size("split.count") != count)
      fail_in(part.name, "it is not part ", number, " of ", count);
    if (number == 1) {
      model = std::move(part);
      continue;
    }
    model.parts.push_back(name);
    model.tensors.merge(part.tensors);
    if (!part.tensors.empty())
      fail_in(part.name, "tensor ", part.tensors.begin()->first, " is in an earlier part too");
  }
  if (model.settings("split.").size("split.tensors.count") != std::ssize(model.tensors))
    fail_in(model.name, "its parts have ", model.tensors.size(),
            " tensors, which is not its split.tensors.count");
  return model;
}

TPKIT_INLINE Json GgufFile::json(std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? Json()
                               : GgufCursor(found->second.bytes, name).json(found->second.type);
}

TPKIT_INLINE Config GgufFile::settings(std::string_view prefix) const {
  Json all = Json::object();
  std::size_t bytes = 0;
  for (auto next = values.lower_bound(prefix);
       next != values.end() && next->first.starts_with(prefix); ++next) {
    bytes += next->first.size() + next->second.bytes.size();
    if (bytes > 200'000) fail_in(name, "damaged: its settings under ", prefix, " are too large");
    all[std::string(next->first)] = json(next->first);
  }
  return Config::parse(to_text(all), name);
}

TPKIT_INLINE std::vector<std::string_view> GgufFile::strings(std::string_view key) const {
  const auto found = values.find(key);
  if (found == values.end() || found->second.type != GgufCursor::list) return {};
  GgufCursor cursor(found->second.bytes, name);
  if (cursor.number<std::uint32_t>() != GgufCursor::text) return {};
  std::vector<std::string_view> all(cursor.number<std::uint64_t>());
  for (std::string_view& one : all) one = cursor.string();
  return all;
}

}  // namespace detail

TPKIT_INLINE std::string read_gguf_metadata(const Path& path) {
  const detail::GgufFile file = detail::read_gguf(path);
  detail::Json all = detail::Json::object();
  for (const auto& [key, value] : file.values) all[std::string(key)] = file.json(key);
  return detail::to_text(all);
}

#endif

}  // namespace tpkit
