#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <CLI/CLI.hpp>

// The kinds of flag that the commands share.

namespace cli {

/// An option that takes one of some words.
template <class Value, class Target>
CLI::Option* add_choice(CLI::App& app, const std::string& flag, Target& target,
                        const std::vector<std::pair<std::string, Value>>& choices,
                        const std::string& help) {
  std::string words;
  for (const auto& [word, value] : choices) words += (words.empty() ? "" : "|") + word;
  const auto store = [=, &target](std::string word) {
    std::ranges::replace(word, '_', '-');
    const auto found = std::ranges::find(choices, word, &std::pair<std::string, Value>::first);
    if (found == choices.end())
      throw CLI::ValidationError(flag, "expected " + words + ", got " + word);
    target = found->second;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name(words);
}

template <class Number, class Target>
CLI::Option* add_count(CLI::App& app, const std::string& flag, Target& target, Number least,
                       Number most, const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size() || value < least || value > most) {
      throw CLI::ValidationError(flag, "expected a whole number from " + std::to_string(least) +
                                           " to " + std::to_string(most) + ", got " + text);
    }
    target = value;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("N");
}

template <class Target>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Target& target,
                        const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || end != text.data() + text.size() || !(value >= 0 && value < 1e38)) {
      throw CLI::ValidationError(flag,
                                 "expected a finite number that is not negative, got " + text);
    }
    target = value;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("X");
}

inline CLI::Option* add_bytes(CLI::App& app, const std::string& flag, std::optional<double>& target,
                              const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    const std::map<std::string, double> units{{"B", 1},        {"KB", 1e3},     {"MB", 1e6},
                                              {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10},
                                              {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
    double value = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
    const auto unit = units.find(end + std::strspn(end, " "));
    if (unit == units.end() || !(value > 0 && value * unit->second < 0x1p62)) {
      throw CLI::ValidationError(flag, "expected a size such as 24GiB or 500MB, got " + text);
    }
    target = value * unit->second;
  };
  return app.add_option_function<std::string>(flag, store, help)->type_name("SIZE");
}

inline void add_overwrite(CLI::App& app, bool& overwrite) {
  app.add_flag(
      "--overwrite", overwrite,
      "Replace a model, adapter, snapshot or training log that lies where this call writes");
}

/// A flag whose value is missing, as after a shell variable that was not set, would take the next
/// argument for it. Throws a CLI::ParseError if that is a flag, or was not meant as the value.
inline void refuse_missing_values(const CLI::App& app, int argc, char** argv) {
  const auto takes_value = [&](const std::string& flag) {
    return std::ranges::any_of(app.get_subcommands({}), [&](const CLI::App* command) {
      const CLI::Option* option = command->get_option_no_throw(flag);
      return flag.starts_with("--") && option != nullptr && option->get_items_expected_min() > 0;
    });
  };
  for (int i = 1; i < argc; ++i) {
    const std::string flag = argv[i];
    const std::string next = i + 1 < argc ? argv[i + 1] : "";
    if (flag.ends_with('=') && takes_value(flag.substr(0, flag.size() - 1)))
      throw CLI::ArgumentMismatch(flag + " has no value");
    if (takes_value(flag) && (next.starts_with("--") || next == "-h")) {
      throw CLI::ArgumentMismatch(
          std::string(flag).append(" needs a value, but is followed by the flag ").append(next));
    }
  }
}

}  // namespace cli
