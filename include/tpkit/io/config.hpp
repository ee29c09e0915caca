#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/io/json.hpp"

namespace tpkit {

/// A JSON object of settings, such as a config.json. A key that is missing or null has no value;
/// one of the wrong kind is a FileError that names the file and the key.
class Config {
 public:
  /// The largest size that a config may give, so that products of sizes stay within 64 bits.
  static constexpr Index max_size = Index{1} << 24;

  /// An empty config, in which no key has a value.
  Config() : Config(detail::Json::object(), "the config") {}

  /// Parses `text`, which must be a JSON object. `file` names it in errors. Throws a FileError.
  static Config parse(std::string_view text, const std::string& file) {
    return {detail::parse_json_object(text, file, detail::config_limits), file};
  }

  /// Reads a JSON file that holds an object, of at most 16 MB. Throws a FileError.
  static Config read(const Path& path) { return read(path, detail::config_limits); }

  /// Reads a JSON file under other `limits`. For tpkit's own reading of an index of shards.
  static Config read(const Path& path, const detail::JsonLimits& limits) {
    const detail::MappedFile file(path);
    return {detail::parse_json_object(file.bytes, path.native(), limits, &file), path.native()};
  }

  /// Writes the settings as indented JSON. The file appears whole or not at all.
  void write(const Path& path) const {
    detail::write_file(path, detail::to_text(*value_, 2) + '\n');
  }

  /// What error messages call this config: usually its path.
  const std::string& file() const { return file_; }
  /// Whether there is no key at all.
  bool empty() const { return value_->empty(); }
  /// Whether `key` is there and is not null.
  bool has(std::string_view key) const { return find(key) != nullptr; }
  /// The whole object, as an `nlohmann::json`.
  const detail::Json& json() const { return *value_; }

  /// The whole number under `key`, which must be from `least` to `max_size`. 4096.0 counts as one.
  std::optional<Index> size(std::string_view key, Index least = 1) const {
    const std::optional<double> value = number(key);
    if (!value) return {};
    if (*value != std::floor(*value) || *value < static_cast<double>(least) || *value > max_size) {
      refuse(key, detail::concat("expected a whole number from ", least, " to ", max_size));
    }
    return static_cast<Index>(*value);
  }

  /// The product of the list of whole numbers under `key`. It must be from 1 to `max_size`.
  std::optional<Index> product(std::string_view key) const {
    const detail::Json* list = find(key);
    if (list == nullptr) return {};
    double product = 1;
    for (const detail::Json& item : *list) {
      const double size = item.is_number() ? item.get<double>() : 0;
      product *= size;
      if (!list->is_array() || size < 1 || size != std::floor(size) || product > max_size)
        refuse(key, detail::concat("expected whole numbers whose product is from 1 to ", max_size));
    }
    return static_cast<Index>(product);
  }

  /// The list under `key`, of whole numbers from `least` to `max_size`. A single number counts as a
  /// list of one, and no value as an empty list.
  std::vector<Index> sizes(std::string_view key, Index least = 1) const {
    return each(key, [&](const Config& item) { return item.size(key, least); });
  }

  /// The list of numbers under `key`. A single number counts as a list of one, and no value as an
  /// empty list.
  std::vector<double> numbers(std::string_view key) const {
    return each(key, [&](const Config& item) { return item.number(key); });
  }

  /// The list of strings under `key`. A single string counts as a list of one, and no value as an
  /// empty list.
  std::vector<std::string> texts(std::string_view key) const {
    return each(key, [&](const Config& item) { return item.text(key); });
  }

  /// The number under `key`, of any sign and size.
  std::optional<double> number(std::string_view key) const {
    return get<double>(key, &detail::Json::is_number, "a number");
  }
  /// The true or false under `key`.
  std::optional<bool> flag(std::string_view key) const {
    return get<bool>(key, &detail::Json::is_boolean, "true or false");
  }
  /// The string under `key`.
  std::optional<std::string> text(std::string_view key) const {
    return get<std::string>(key, &detail::Json::is_string, "text");
  }

  /// The number under `key`, which must be finite in f32 and above zero, or zero if `zero_allowed`.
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

  /// A copy of these settings, plus those of `defaults` whose keys are missing. A null stays null.
  Config with_defaults(const Config& defaults) const {
    detail::Json merged = defaults.json();
    merged.update(*value_);
    return {std::move(merged), file_};
  }
  /// A copy of these settings, plus those of the JSON object `json` whose keys are missing.
  Config with_defaults(std::string_view json) const {
    return with_defaults(parse(json, "the defaults"));
  }

  /// A copy of these settings without the `keys`, for a caller that has dealt with those.
  Config without(std::initializer_list<std::string_view> keys) const {
    detail::Json rest = *value_;
    for (const std::string_view key : keys) rest.erase(std::string(key));
    return {std::move(rest), file_};
  }

  /// The keys that have a value and are not among `known`.
  std::vector<std::string> keys_besides(std::initializer_list<std::string_view> known) const {
    std::vector<std::string> keys;
    for (auto item = value_->begin(); item != value_->end(); ++item) {
      if (!item->is_null() && std::ranges::count(known, item.key()) == 0)
        keys.push_back(item.key());
    }
    return keys;
  }

  /// Throws a FileError that names the file, quotes `key` and its value, and ends in `reason`.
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

  /// Applies `read` to each item of the list under `key`, wrapped as the config {key: item}.
  template <class Read, class T = typename std::invoke_result_t<Read, Config>::value_type>
  std::vector<T> each(std::string_view key, Read read) const {
    std::vector<T> values;
    const detail::Json* list = find(key);
    if (list == nullptr) return values;
    if (list->is_object()) refuse(key, "expected a list");
    for (const detail::Json& item : *list) {
      detail::Json alone;
      alone[std::string(key)] = item;
      const std::optional<T> value = read(Config(std::move(alone), file_));
      if (!value) refuse(key, "the list may not hold null");
      values.push_back(*value);
    }
    return values;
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
