#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "tpkit/core/definitions.hpp"

#if TPKIT_DEFINITIONS
#include <regex>
#endif

namespace tpkit::detail {

/// One of Python's regular expressions, as configs hold them.
class Pattern {
 public:
  /// Absent if `source` is no regular expression, or needs what only Python has: looking behind,
  /// named groups, inline flags or back references.
  static std::optional<Pattern> parse(const std::string& source);

  /// Whether `text` starts with a match, as `re.match` asks.
  bool matches_start(const std::string& text) const { return matches_start_(text); }

 private:
  Pattern() = default;

  std::function<bool(const std::string&)> matches_start_;
};

#if TPKIT_DEFINITIONS

TPKIT_INLINE std::optional<Pattern> Pattern::parse(const std::string& source) try {
#ifdef __GLIBCXX__  // libstdc++ would otherwise backtrack without a limit.
  constexpr auto syntax = std::regex::nosubs | std::regex_constants::__polynomial;
#else
  constexpr auto syntax = std::regex::nosubs;
#endif
  constexpr std::size_t longest = 4096;  // std::regex compiles recursively.
  if (source.size() > longest) return {};
  // Python spells the anchors otherwise, and fnmatch adds a flag that matters only for line breaks.
  // ECMAScript would give another meaning to the escapes that it lacks, and to a ] that opens a
  // set.
  std::string ecma;
  for (std::size_t i = 0; i < source.size(); ++i) {
    const std::string_view rest = std::string_view(source).substr(i);
    const std::string_view token = rest.substr(0, rest[0] == '\\'            ? 2
                                                  : rest.starts_with("(?s:") ? 4
                                                                             : 1);
    if (rest.starts_with("[]") || rest.starts_with("[^]") ||
        (token.size() == 2 && std::string_view("acNU").find(token[1]) != std::string::npos))
      return {};
    ecma += token == "\\A"                     ? "^"
            : token == "\\Z" || token == "\\z" ? "$"
            : token == "(?s:"                  ? "(?:"
                                               : token;
    i += token.size() - 1;
  }
  Pattern pattern;
  pattern.matches_start_ = [regex = std::regex(ecma, syntax)](const std::string& text) {
    return std::regex_search(text, regex, std::regex_constants::match_continuous);
  };
  return pattern;
} catch (const std::regex_error&) {
  return {};
}

#endif

}  // namespace tpkit::detail
