#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "tpkit/io/files.hpp"

namespace tpkit {
namespace detail {

using Json = nlohmann::json;

inline constexpr Index max_json_bytes = 100'000'000;
inline constexpr int max_json_depth = 64;

/// Replaces the words that Python writes but JSON lacks, and refuses runaway nesting.
inline std::string standard_json(std::string_view text, std::string_view file) {
  std::string clean;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (!quoted && (text.substr(i).starts_with("Infinity") || text.substr(i).starts_with("NaN"))) {
      clean += letter == 'I' ? "1e308" : "\"NaN\"";
      i += letter == 'I' ? 7 : 2;
      continue;
    }
    clean += letter;
    if (letter == '"') quoted = !quoted;
    if (quoted && letter == '\\' && i + 1 < text.size()) clean += text[++i];
    if (!quoted && (letter == ']' || letter == '}')) --depth;
    if (!quoted && (letter == '[' || letter == '{') && ++depth > max_json_depth) {
      fail_in(file, "JSON nested more than ", max_json_depth, " deep");
    }
  }
  return clean;
}

inline void refuse_lfs_pointer(std::string_view bytes, std::string_view file) {
  if (bytes.starts_with("version https://git-lfs")) {
    fail_in(file, "a Git LFS pointer, not the file itself; fetch it with git lfs pull");
  }
}

inline Json parse_json_object(std::string_view text, std::string_view file) {
  if (std::ssize(text) > max_json_bytes) {
    fail_in(file, "too large: ", text.size(), " bytes of JSON, and the limit is ", max_json_bytes);
  }
  refuse_lfs_pointer(text, file);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    fail_in(file, "UTF-16 text; save it as UTF-8");
  try {
    Json value = Json::parse(standard_json(text, file));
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

}  // namespace detail

/// A JSON object of settings, such as a config.json. A key that is missing or null has no value;
/// one of the wrong kind is a FileError that names the file and the key.
class Config {
 public:
  static constexpr Index max_size = Index{1} << 24;

  /// No settings.
  Config() : Config(detail::Json::object(), "the config") {}

  /// `file` is for error messages.
  static Config parse(std::string_view text, const std::string& file) {
    return {detail::parse_json_object(text, file), file};
  }

  static Config read(const Path& path) {
    return parse(detail::MappedFile(path).bytes, path.native());
  }

  /// The file appears whole or not at all.
  void write(const Path& path) const {
    const std::string text = detail::to_text(*value_, 2) + '\n';
    detail::AtomicFile file(path);
    file.write(0, text.data(), std::ssize(text));
    file.commit();
  }

  const std::string& file() const { return file_; }
  bool empty() const { return value_->empty(); }
  bool has(std::string_view key) const { return find(key) != nullptr; }
  const detail::Json& json() const { return *value_; }

  /// A whole number from `least` to `max_size`, also if written as 4096.0.
  std::optional<Index> size(std::string_view key, Index least = 1) const {
    const std::optional<double> value = number(key);
    if (!value) return {};
    if (*value != std::floor(*value) || *value < static_cast<double>(least) || *value > max_size) {
      refuse(key, detail::concat("expected a whole number from ", least, " to ", max_size));
    }
    return static_cast<Index>(*value);
  }

  std::optional<double> number(std::string_view key) const {
    return get<double>(key, &detail::Json::is_number, "a number");
  }
  std::optional<bool> flag(std::string_view key) const {
    return get<bool>(key, &detail::Json::is_boolean, "true or false");
  }
  std::optional<std::string> text(std::string_view key) const {
    return get<std::string>(key, &detail::Json::is_string, "text");
  }

  /// A number that is finite in f32 and, unless `zero_allowed`, above zero.
  std::optional<double> positive(std::string_view key, bool zero_allowed = false) const {
    const std::optional<double> value = number(key);
    if (value && !((*value > 0 || (zero_allowed && *value == 0)) && *value < 3e38)) {
      refuse(key, "expected a finite, positive number");
    }
    return value;
  }

  /// The object under `key`; empty if there is none.
  Config section(std::string_view key) const {
    Config inner;
    inner.file_ = file_;
    if (const detail::Json* value = find(key)) {
      if (!value->is_object()) refuse(key, "expected an object");
      inner.value_ = {value_, value};
    }
    return inner;
  }

  /// Throws a FileError that quotes the key and its value.
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const {
    const detail::Json* value = find(key);
    detail::fail_in(file_, key, " is ", value ? detail::to_text(*value).substr(0, 80) : "missing",
                    "; ", reason);
  }

 private:
  Config(detail::Json value, std::string file)
      : value_(std::make_shared<const detail::Json>(std::move(value))), file_(std::move(file)) {}

  const detail::Json* find(std::string_view key) const {
    const auto found = value_->find(std::string(key));
    return found == value_->end() || found->is_null() ? nullptr : &*found;
  }

  template <class T>
  std::optional<T> get(std::string_view key, bool (detail::Json::*is_kind)() const noexcept,
                       std::string_view kind) const {
    const detail::Json* value = find(key);
    if (value == nullptr) return {};
    if (!(value->*is_kind)()) refuse(key, detail::concat("expected ", kind));
    return value->get<T>();
  }

  std::shared_ptr<const detail::Json> value_;
  std::string file_;
};

}  // namespace tpkit
