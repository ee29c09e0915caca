#pragma once

#include <exception>
#include <initializer_list>
#include <new>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <typeinfo>

#include "tpkit/core/base.hpp"

namespace tpkit {

/// The base of everything that tpkit throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A shape, type, size or option that the call cannot accept.
struct InvalidArgument : Error {
  using Error::Error;
};

/// Outputs, gradients or weights hold an infinity or a NaN. They were neither applied nor saved.
struct NotFiniteError : Error {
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

  /// The message is `wait`, which says who waited for whom, then " in " and `operation` unless
  /// `operation` is empty.
  TimeoutError(const std::string& wait, std::string_view operation)
      : CommError(operation.empty() ? wait : std::string(wait).append(" in ").append(operation)),
        operation_length_(operation.size()) {}

  /// The end of `what()` that names what the rank was doing. Empty if that is not known.
  std::string_view operation() const {
    const std::string_view all = what();
    return all.substr(all.size() - operation_length_);
  }

 private:
  std::size_t operation_length_ = 0;
};

/// Another rank failed first, and the message repeats its cause; or another rank returned while
/// this one was waiting for it.
struct PeerError : CommError {
  using CommError::CommError;
};

/// Text from a file, made safe to print on a terminal: a control character becomes its code, as in
/// `\x0a`.
inline std::string printable(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  const auto code_at = [&](std::size_t i) {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U;
  };
  // Terminals also obey U+0080 to U+009F, which take two bytes.
  const auto wide_control_at = [&](std::size_t i) {
    return code_at(i) == 0xc2 && code_at(i + 1) >= 0x80 && code_at(i + 1) < 0xa0;
  };
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const unsigned code = code_at(i);
    if (code < 0x20 || code == 0x7f || wide_control_at(i) || (i > 0 && wide_control_at(i - 1))) {
      safe += {'\\', 'x', digits[code / 16U], digits[code % 16U]};
    } else {
      safe += text[i];
    }
  }
  return safe;
}

namespace detail {

/// Refers to anything that can be streamed. A message is a list of these, so that its code is
/// compiled once, and not once for each sequence of types.
class Streamed {
 public:
  template <class Part>
  explicit Streamed(const Part& part)
      : part_(reinterpret_cast<const void*>(&part)), write_(write<Part>) {}
  explicit Streamed(const char* text) : part_(text), write_(write_text) {}

  void write_to(std::ostream& out) const { write_(out, part_); }

 private:
  template <class Part>
  static void write(std::ostream& out, const void* part) {
    out << *reinterpret_cast<const Part*>(const_cast<void*>(part));  // It may be a function.
  }
  static void write_text(std::ostream& out, const void* text) {
    out << static_cast<const char*>(text);
  }

  const void* part_;
  void (*write_)(std::ostream&, const void*);
};

using StreamedParts = std::initializer_list<Streamed>;

[[gnu::noinline]] inline std::string text_of(StreamedParts parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const Streamed& part : parts) part.write_to(text);
  return text.str();
}

template <class Exception>
[[noreturn, gnu::cold, gnu::noinline]] void fail_with(StreamedParts parts) {
  throw Exception(text_of(parts));
}

/// Streams the parts into one string, whatever the global locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return text_of({Streamed(parts)...});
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
  fail_with<Exception>({Streamed(parts)...});
}

/// Throws unless `holds`. The message is only formatted on failure.
template <class Exception = InvalidArgument, class... Parts>
constexpr void require(bool holds, const Parts&... parts) {
  if (!holds) fail<Exception, std::decay_t<const Parts>...>(parts...);
}

/// `at` for an index that a user gave. `what` names one of the items.
template <class Items>
const auto& checked_at(const Items& items, Index index, std::string_view what) {
  require(0 <= index && index < std::ssize(items), "there is no ", what, ' ', index, " among ",
          items.size());
  return at(items, index);
}

/// One line that tells people what went wrong.
inline std::string cause_of(const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const std::exception& error) {
  return typeid(error) == typeid(std::bad_alloc) ? "out of memory" : printable(error.what());
} catch (...) {
  return "an exception that is not a std::exception";
}

}  // namespace detail
}  // namespace tpkit
