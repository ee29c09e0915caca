#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include <regex.h>

namespace tpkit::detail {

/// Whether `text` starts with a match of one of Python's regular expressions, as configs hold them.
/// Absent if the `pattern` needs more than the part of their syntax that POSIX has too, and \d.
inline std::optional<bool> starts_with_pattern(const std::string& text,
                                               const std::string& pattern) {
  std::string posix = "^(" + pattern + ")";
  for (std::size_t at = 0; (at = posix.find("\\d", at)) != std::string::npos;)
    posix.replace(at, 2, "[0-9]");
  // Counts and nested repeats make the compiled form grow exponentially.
  bool plain = pattern.size() <= 1000 && pattern.find('{') == std::string::npos &&
               std::ranges::count(pattern, '+') <= 8;
  for (std::size_t at = 0; (at = posix.find('\\', at)) != std::string::npos; at += 2)
    plain = plain && (posix[at + 1] == '.' || posix[at + 1] == 'w');
  regex_t compiled;
  if (!plain || regcomp(&compiled, posix.c_str(), REG_EXTENDED | REG_NOSUB) != 0) return {};
  const bool matches = regexec(&compiled, text.c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return matches;
}

}  // namespace tpkit::detail
