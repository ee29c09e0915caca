#pragma once

#include <array>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "tpkit/core/shape.hpp"
#include "tpkit/io/files.hpp"

// JSON from files that may be damaged or hostile.

namespace tpkit::detail {

using Json = nlohmann::json;

struct JsonLimits {
  static constexpr int depth = 64;
  Index bytes;
  Index values;
  /// Whether its keys are tensors. Their longest lists are shapes.
  bool of_tensors = false;
};

inline constexpr JsonLimits config_limits{16'000'000, Index{1} << 20};
inline constexpr JsonLimits index_limits{100'000'000, Index{1} << 23};
inline constexpr JsonLimits header_limits{100'000'000, Index{1} << 23, true};

/// Calls `visit(position, depth, key)` for each character outside strings. `key` is the last one
/// seen of the outermost object.
inline void for_each_unquoted(std::string_view text, auto visit) {
  std::string_view key;
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      const std::size_t start = ++i;
      while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2U : 1U;
      if (depth == 1) key = text.substr(start, i - start);
    } else {
      depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
      if (depth < 0) return;  // The parser stops here too.
      visit(i, depth, key);
    }
  }
}

/// Parsing takes tens of bytes for each byte of text, so limits are checked before it starts.
inline void require_within(const JsonLimits& limits, std::string_view text, std::string_view file) {
  if (std::ssize(text) > limits.bytes) {
    fail_in(file, "too large: ", text.size(), " bytes of JSON, and the limit is ", limits.bytes);
  }
  Index values = 0;
  std::array<Index, JsonLimits::depth + 1> list_length{};  // By depth; zero in an object.
  for_each_unquoted(text, [&](std::size_t i, int depth, std::string_view key) {
    const char letter = text[i];
    if (letter != '[' && letter != '{' && letter != ',') return;
    if (depth > JsonLimits::depth)
      fail_in(file, "JSON nested more than ", JsonLimits::depth, " deep");
    if (++values > limits.values)
      fail_in(file, "too large: more than ", limits.values, " JSON values");
    Index& length = at(list_length, depth);
    length = letter == '[' ? 1 : letter == ',' && length > 0 ? length + 1 : 0;
    if (limits.of_tensors && length > max_dims) {
      fail_in(file, "tensor ", key.substr(0, 200), ": it has a list of more than ", max_dims,
              " entries, and a tensor has at most ", max_dims, " dimensions");
    }
  });
}

/// Replaces the words that Python writes but JSON lacks.
inline std::string standard_json(std::string_view text) {
  std::string clean;
  std::size_t copied = 0;
  const auto replace = [&](std::size_t i, std::string_view word, std::string_view by) {
    if (text[i] != word[0] || i < copied || !text.substr(i).starts_with(word)) return;
    clean.append(text.substr(copied, i - copied)).append(by);
    copied = i + word.size();
  };
  for_each_unquoted(text, [&](std::size_t i, int /*depth*/, std::string_view /*key*/) {
    replace(i, "Infinity", "1e308");
    replace(i, "NaN", "\"NaN\"");
  });
  return clean.append(text.substr(copied));
}

inline void refuse_lfs_pointer(std::string_view bytes, std::string_view file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail_in(file, "a Git LFS pointer, not the file itself; fetch it with git lfs pull");
  }
}

inline Json parse_json_object(std::string_view text, std::string_view file,
                              const JsonLimits& limits) {
  refuse_lfs_pointer(text, file);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail_in(file, "UTF-16 text; save it as UTF-8");
  require_within(limits, text, file);
  try {
    Json value = Json::parse(standard_json(text));
    if (!value.is_object()) fail_in(file, "expected a JSON object, found ", value.type_name());
    return value;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail_in(file, "not valid JSON: ", message.substr(message.find(']') + 2, 200));
  }
}

inline std::string to_text(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tpkit::detail
