#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "tpkit/core/definitions.hpp"
#include "tpkit/core/shape.hpp"
#include "tpkit/io/files.hpp"

// JSON from files that may be damaged or hostile.

namespace tpkit::detail {

using Json = nlohmann::json;

struct JsonLimits {
  static constexpr int depth = 64;
  Index bytes;
  Index values;
  /// Whether the keys are tensor names, so that no list is longer than a shape.
  bool of_tensors = false;
};

inline constexpr JsonLimits config_limits{16'000'000, Index{1} << 20};
inline constexpr JsonLimits index_limits{100'000'000, Index{1} << 23};
inline constexpr JsonLimits header_limits{100'000'000, Index{1} << 23, true};

inline void refuse_lfs_pointer(std::string_view bytes, std::string_view file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail_in(file, "a Git LFS pointer, not the file itself; fetch it with git lfs pull");
  }
}

/// Parsing takes tens of bytes of memory per byte of text, so the limits are checked first. If the
/// text lies in a `mapping`, its pages are released as the check proceeds.
void require_within(const JsonLimits& limits, std::string_view text, std::string_view file,
                    const MappedFile* mapping = nullptr);

/// Throws a FileError that names `file`, unless `text` is an object within the `limits`.
Json parse_json_object(std::string_view text, std::string_view file, const JsonLimits& limits,
                       const MappedFile* mapping = nullptr);

/// For short texts, since it has no limits. The result `is_discarded()` if `text` is no JSON.
Json try_parse_json(std::string_view text);

std::string to_text(const Json& value, int indent = -1);

#if TPKIT_DEFINITIONS

/// Follows strings and brackets through a JSON text, without parsing it.
class JsonWalk {
 public:
  explicit JsonWalk(std::string_view text) : text_(text) {}

  /// Calls `visit(position)` for each character outside strings, up to the position `stop`.
  void advance(std::size_t stop, auto visit) {
    // The parser gets no further than a bracket that closes nothing.
    for (stop = std::min(stop, text_.size()); next_ < stop && depth_ >= 0; ++next_) {
      const char letter = text_[next_];
      if (letter == '"') {
        quoted_ = !quoted_;
        if (depth_ == 1 && quoted_) key_start_ = next_ + 1;
        if (depth_ == 1 && !quoted_) key_ = text_.substr(key_start_, next_ - key_start_);
      } else if (quoted_) {
        next_ += letter == '\\' ? 1U : 0U;
      } else {
        depth_ += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
        visit(next_);
      }
    }
  }

  int depth() const { return depth_; }

  /// The last key seen of the outermost object.
  std::string_view key() const { return key_; }

 private:
  std::string_view text_;
  std::size_t next_ = 0;
  std::size_t key_start_ = 0;
  std::string_view key_;
  int depth_ = 0;
  bool quoted_ = false;
};

TPKIT_INLINE void require_within(const JsonLimits& limits, std::string_view text,
                                 std::string_view file, const MappedFile* mapping) {
  if (std::ssize(text) > limits.bytes) {
    fail_in(file, "too large: ", text.size(), " bytes of JSON, and the limit is ", limits.bytes);
  }
  JsonWalk walk(text);
  Index values = 0;
  std::array<Index, JsonLimits::depth + 1> list_length{};  // By depth; zero in an object.
  const auto count = [&](std::size_t position) {
    const char letter = text[position];
    if (letter != '[' && letter != '{' && letter != ',') return;
    if (walk.depth() > JsonLimits::depth)
      fail_in(file, "JSON nested more than ", JsonLimits::depth, " deep");
    if (++values > limits.values)
      fail_in(file, "too large: more than ", limits.values, " JSON values");
    Index& length = at(list_length, walk.depth());
    length = letter == '[' ? 1 : letter == ',' && length > 0 ? length + 1 : 0;
    if (limits.of_tensors && length > max_dims) {
      fail_in(file, "tensor ", walk.key().substr(0, 200), ": it has a list of more than ", max_dims,
              " entries, and a tensor has at most ", max_dims, " dimensions");
    }
  };
  constexpr std::size_t window = std::size_t{4} << 20;
  for (std::size_t start = 0; start < text.size(); start += window) {
    if (mapping != nullptr && start > 0) mapping->release_pages();
    walk.advance(start + window, count);
  }
}

/// Replaces Infinity and NaN, which Python writes but JSON lacks.
inline std::string standard_json(std::string_view text) {
  std::string clean;
  std::size_t copied = 0;
  const auto replace = [&](std::size_t i, std::string_view word, std::string_view by) {
    if (text[i] != word[0] || i < copied || !text.substr(i).starts_with(word)) return;
    clean.append(text.substr(copied, i - copied)).append(by);
    copied = i + word.size();
  };
  JsonWalk(text).advance(text.size(), [&](std::size_t i) {
    replace(i, "Infinity", "1e308");
    replace(i, "NaN", "\"NaN\"");
  });
  return clean.append(text.substr(copied));
}

TPKIT_INLINE Json parse_json_object(std::string_view text, std::string_view file,
                                    const JsonLimits& limits, const MappedFile* mapping) {
  refuse_lfs_pointer(text, file);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail_in(file, "UTF-16 text; save it as UTF-8");
  require_within(limits, text, file, mapping);
  try {
    Json value = Json::parse(standard_json(text));
    if (!value.is_object()) fail_in(file, "expected a JSON object, found ", value.type_name());
    return value;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail_in(file, "not valid JSON: ", message.substr(message.find(']') + 2, 200));
  }
}

TPKIT_INLINE Json try_parse_json(std::string_view text) {
  return Json::parse(std::string(text), nullptr, /*allow_exceptions*/ false);
}

TPKIT_INLINE std::string to_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

#endif

}  // namespace tpkit::detail
