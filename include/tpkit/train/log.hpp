#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "tpkit/io/overwriting.hpp"

namespace tpkit {

/// One line of a `TrainingLog`.
struct LogEntry {
  Index step = 0;                           ///< The step's number, counted from one.
  double loss = 0;                          ///< On the step's batch, before the update.
  double learning_rate = 0;                 ///< The rate that the step used.
  double gradient_norm = 0;                 ///< Over all trained parameters, before any clipping.
  double tokens_per_second = 0;             ///< The batch's tokens over the step's time.
  std::optional<double> validation_loss{};  ///< Left out of the line if it is absent.
};

/// A file with one JSON object for each step, which can be read while it grows. One rank writes it.
class TrainingLog {
 public:
  /// Opens or creates the log of a run that has taken `steps` steps. Lines of later steps are
  /// dropped, because a run that resumes an earlier snapshot takes those steps again. Throws a
  /// FileError if the file is another run's log, or a model, unless `overwrite` is set. `loss`, if
  /// known, is this run's loss at step `steps`, and is used to recognise the run's own log.
  explicit TrainingLog(const Path& path, Index steps = 0, std::optional<double> loss = {},
                       bool overwrite = false)
      : path_(path),
        size_(bytes_to_keep(path, steps, loss, overwrite)),
        file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (file_.get() < 0) detail::fail_with_errno(path, "create it");
    if (ftruncate(file_.get(), size_) != 0) detail::fail_with_errno(path, "write it");
  }

  /// How many bytes of the file the constructor would keep. Throws as the constructor would, and
  /// changes nothing.
  static Index bytes_to_keep(const Path& path, Index steps, std::optional<double> loss,
                             bool overwrite) {
    if (steps > 0 && detail::work_at(path) == "a training log") {
      if (const auto own = own_bytes(detail::MappedFile(path).bytes, steps, loss)) return *own;
    }
    require_replaceable(path, overwrite);
    // A log may not replace any other kind of file either: it is never a rerun of that output.
    if (std::error_code missing; !overwrite && is_regular_file(path, missing)) {
      const detail::MappedFile file(path);
      if (!std::string_view("{\"step\": ").starts_with(file.bytes.substr(0, 9)))
        detail::refuse_to_replace(path, "some other file");
    }
    return 0;
  }

  /// Appends a line for `entry`. A number that is not finite is written as null.
  void write(const LogEntry& entry) {
    std::string line = detail::concat("{\"step\": ", entry.step);
    const auto add = [&](const char* key, double value) {
      line += detail::concat(", \"", key, "\": ", detail::to_text(value));
    };
    add("loss", entry.loss);
    add("learning_rate", entry.learning_rate);
    add("gradient_norm", entry.gradient_norm);
    add("tokens_per_second", entry.tokens_per_second);
    if (entry.validation_loss) add("validation_loss", *entry.validation_loss);
    line += "}\n";
    file_.write(size_, line.data(), std::ssize(line), path_);
    size_ += std::ssize(line);
  }

 private:
  /// The length of the whole lines at the start of `text` that are about the first `steps` steps.
  /// Absent if the lines show it to be another run's log.
  static std::optional<Index> own_bytes(std::string_view text, Index steps,
                                        std::optional<double> loss) {
    std::size_t kept = 0;
    bool proven = !loss;
    for (std::size_t end = 0; (end = text.find('\n', kept)) != std::string_view::npos;) {
      const detail::Json line = detail::try_parse_json(text.substr(kept, end - kept));
      if (!detail::is_log_line(line)) break;
      const auto ahead = line["step"].get<double>() - static_cast<double>(steps);
      if (ahead == 0 && loss) proven = line.value("loss", detail::Json()) == *loss;
      if (ahead > 1 || (ahead >= 0 && !proven)) return {};
      if (ahead > 0) break;
      kept = end + 1;
    }
    return static_cast<Index>(kept);
  }

  Path path_;
  Index size_;
  detail::Descriptor file_;
};

}  // namespace tpkit
