#pragma once

#include <cstdint>
#include <optional>

#include "tpkit/io/config.hpp"
#include "tpkit/io/files.hpp"

namespace tpkit {

/// Where `FineTuningOptions::keep_best` puts the weights of the run that is saved in `run`.
inline Path best_folder(const Path& run) { return run / "best"; }

namespace detail {

/// What is known of those weights. It lies beside them, and not in the snapshot, which may be
/// older.
struct BestRecord {
  Index step;
  double loss;
  std::uint64_t examples;  ///< The checksum of the validation set.

  static Path file_in(const Path& run) { return best_folder(run) / "validation.json"; }

  void write(const Path& run) const {
    const Json record{{"step", step}, {"validation_loss", loss}, {"checksum", concat(examples)}};
    write_file(file_in(run), to_text(record, 2) + '\n');
  }

  /// The recorded loss, if there is one for the same `examples`.
  static std::optional<double> loss_in(const Path& run, std::uint64_t examples) {
    if (!exists(file_in(run))) return {};
    const Config record = Config::read(file_in(run));
    return record.text("checksum") == concat(examples) ? record.number("validation_loss")
                                                       : std::nullopt;
  }
};

}  // namespace detail
}  // namespace tpkit
