#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <string>

#include "tpkit/io/json.hpp"

// The typed values of a GGUF file's header. It may be damaged or hostile, so each is checked before
// anything is allocated for it.

namespace tpkit::detail {

/// A value of the header that has been checked, but not decoded.
struct GgufValue {
  std::uint32_t type;
  std::string_view bytes;
};

#if TPKIT_DEFINITIONS

/// Reads the header from the front.
class GgufCursor {
 public:
  static constexpr std::uint32_t f32 = 6, flag = 7, text = 8, list = 9, f64 = 12;
  static constexpr std::size_t most_bytes = 100'000'000;
  static constexpr std::uint64_t most_values = std::uint64_t{1} << 22;

  GgufCursor(std::string_view bytes, std::string_view file) : bytes_(bytes), file_(file) {}

  std::size_t position() const { return position_; }

  std::string_view take(std::uint64_t count) {
    if (count > bytes_.size() - position_) {
      fail_in(file_, "truncated or damaged: its header needs ", count, " bytes at byte ", position_,
              ", but the file has ", bytes_.size());
    }
    position_ += count;
    if (position_ > most_bytes)
      fail_in(file_, "damaged, or too large: its header passes the limit of ", most_bytes,
              " bytes");
    return bytes_.substr(position_ - count, count);
  }

  template <class T>
  T number() {
    return load<T>(take(sizeof(T)).data());
  }

  std::string_view string() { return take(number<std::uint64_t>()); }

  /// A count of things that are about to be read.
  std::uint64_t count(std::string_view things, std::uint64_t most) {
    const auto value = number<std::uint64_t>();
    if (value > most)
      fail_in(file_, "damaged, or too large: it has ", value, ' ', things, ", and the limit is ",
              most);
    return value;
  }

  /// Checks a value, and moves past it.
  GgufValue skip(std::uint32_t type, std::string_view key) {
    const std::size_t start = position_;
    const std::uint32_t item = type == list ? number<std::uint32_t>() : type;
    const std::uint64_t items =
        type == list ? count("more items in lists", most_values - listed_) : 1;
    listed_ += type == list ? items : 0;
    if (item == list || item > f64)
      fail_in(file_, "damaged: the value of ", key.substr(0, 200), " has the type ", item);
    constexpr std::array<std::uint64_t, 13> sizes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    for (std::uint64_t i = 0; item == text && i < items; ++i) string();
    take(items * sizes[item]);
    return {type, bytes_.substr(start, position_ - start)};
  }

  /// Decodes a value that has been checked.
  Json json(std::uint32_t type) {
    switch (type) {
      case 0: return number<std::uint8_t>();
      case 1: return number<std::int8_t>();
      case 2: return number<std::uint16_t>();
      case 3: return number<std::int16_t>();
      case 4: return number<std::uint32_t>();
      case 5: return number<std::int32_t>();
      case 10: return number<std::uint64_t>();
      case 11: return number<std::int64_t>();
      case f32: return decimal(number<float>());
      case f64: return decimal(number<double>());
      case flag: return number<std::uint8_t>() != 0;
      case text: return std::string(string());
      default: break;
    }
    const auto item = number<std::uint32_t>();
    Json items = Json::array();
    for (auto left = number<std::uint64_t>(); left > 0; --left) items.push_back(json(item));
    return items;
  }

  /// The shortest decimal that gives `value`, which is what the model's own config had.
  template <class Real>
  static Json decimal(Real value) {
    if (!std::isfinite(value)) return concat(value);
    std::array<char, 32> digits{};
    double wide = 0;
    std::from_chars(digits.data(), std::to_chars(digits.data(), &digits.back(), value).ptr, wide);
    return wide;
  }

 private:
  std::string_view bytes_;
  std::string_view file_;
  std::size_t position_ = 0;
  std::uint64_t listed_ = 0;
};

#endif

}  // namespace tpkit::detail
