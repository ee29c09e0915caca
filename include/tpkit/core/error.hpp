#pragma once

#include <locale>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tpkit {

/// The base of everything that tpkit throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A shape, type, size or option that the call cannot accept.
struct InvalidArgument : Error {
  using Error::Error;
};

/// A file that cannot be read or written, or whose content is wrong.
struct FileError : Error {
  using Error::Error;
};

/// The transport failed. The communicator is of no further use.
struct CommError : Error {
  using Error::Error;
};

/// Ranks called different collectives, or the same one with different arguments.
struct MismatchError : CommError {
  using CommError::CommError;
};

/// A wait passed its deadline.
struct TimeoutError : CommError {
  using CommError::CommError;
};

/// Another rank failed first; the message repeats its cause.
struct PeerError : CommError {
  using CommError::CommError;
};

namespace detail {

/// Streams the parts into one string, whatever the global locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

template <class Exception = InvalidArgument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Exception(concat(parts...));
}

/// Throws unless `holds`. The message is only formatted on failure.
template <class Exception = InvalidArgument, class... Parts>
constexpr void require(bool holds, const Parts&... parts) {
  if (!holds) fail<Exception, std::decay_t<const Parts>...>(parts...);
}

/// Text from a file, made safe for a terminal: control characters become \xNN.
inline std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string safe;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x20 && code != 0x7f) {
      safe += letter;
    } else {
      safe += {'\\', 'x', digits[code / 16U], digits[code % 16U]};
    }
  }
  return safe;
}

}  // namespace detail
}  // namespace tpkit
