#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <unistd.h>

#include "tpkit/io/files.hpp"

namespace cli {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out << std::setprecision(3);
  (out << ... << parts);
  return out.str();
}

/// Such as "a, b, c".
template <class Items>
std::string comma_list(const Items& items) {
  std::string list;
  const char* separator = "";
  for (const auto& item : items) list += text(std::exchange(separator, ", "), item);
  return list;
}

/// Names from files must not reach the terminal as control codes.
inline std::string escaped(const std::string& name) { return tpkit::printable(name); }

/// Such as "4.2 s", "3 min 5 s" or "2 h 10 min".
inline std::string duration_text(double seconds) {
  if (!(seconds >= 60 && seconds < 1e12)) return text(seconds, " s");
  const auto whole = static_cast<tpkit::Index>(seconds);
  return whole < 3600 ? text(whole / 60, " min ", whole % 60, " s")
                      : text(whole / 3600, " h ", whole / 60 % 60, " min");
}

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// A line that counts up, once the work has proved long, and only on a terminal.
class ProgressLine {
 public:
  ProgressLine(std::string label, bool wanted) : label_(std::move(label)), wanted_(wanted) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  void operator()(tpkit::Index done, tpkit::Index total) {
    if (!wanted_ || watch_.seconds() < 0.5) return;
    // mpirun gives a rank a terminal for its standard output only.
    stream_ = isatty(STDERR_FILENO) != 0                            ? &std::cerr
              : isatty(STDOUT_FILENO) != 0 && parent_has_terminal() ? &std::cout
                                                                    : nullptr;
    if (stream_ != nullptr)
      *stream_ << text('\r', label_, ' ', done, '/', total, "\x1b[K") << std::flush;
  }

  void clear() {
    if (stream_ != nullptr) *std::exchange(stream_, nullptr) << "\r\x1b[K" << std::flush;
  }

 private:
  static bool parent_has_terminal() {
    std::error_code error;
    const std::string target =
        std::filesystem::read_symlink(text("/proc/", getppid(), "/fd/1"), error);
    return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
  }

  std::string label_;
  bool wanted_;
  std::ostream* stream_ = nullptr;
  Stopwatch watch_;
};

inline void print_table(std::ostream& out, const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  for (const auto& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      out << "  " << row[column] << std::string(widths[column] - row[column].size(), ' ');
    }
    out << "  " << row.back() << '\n';
  }
}

}  // namespace cli
