#pragma once

#include <optional>
#include <ostream>
#include <string>

#include "tpkit/decoder/fine_tuning.hpp"
#include "tpkit/runtime/adapters.hpp"

#include "train_data.hpp"
#include "train_options.hpp"

namespace cli {

/// A call of `tpkit train`, with its flags, its files and the snapshot that it resumes made one.
struct TrainJob {
  TrainOptions options;
  std::optional<tpkit::Snapshot> snapshot{};
  TrainSettings settings{};
  tpkit::DType dtype = tpkit::DType::f32;  ///< Of the model's activations.
  tpkit::TrainerOptions trainer{};
  tpkit::Index first_step = 0;        ///< How many steps the snapshot has taken,
  std::optional<double> last_loss{};  ///< and the loss of the last, by which its log is known.
  tpkit::Index last_step = 0;         ///< Of this call.
  DataFile input{};
  std::optional<DataFile> validation{};
  tpkit::Index batch = 0;
  tpkit::DataPosition start{};
  tpkit::Metadata notes{};  ///< For the snapshots that this call saves.
  tpkit::Facts facts{};     ///< What processes must agree on.

  /// The `notes`, with the `loss` of the step that is saved.
  tpkit::Metadata notes_after(std::optional<double> loss) const;
  tpkit::FineTuningOptions loop_options(int pipeline_ranks) const;
};

/// Reads and checks all of that. `input` is the file of --input.
TrainJob prepare_training(const TrainOptions& options, const std::string& input,
                          const tpkit::Checkpoint& checkpoint, const CheckExamples& check,
                          std::ostream& warnings);

/// `checkpoint` with the new adapter that `settings` ask for, if they do. Throws if they ask for
/// what cannot be trained.
tpkit::Checkpoint checkpoint_to_train(const tpkit::Checkpoint& checkpoint,
                                      const tpkit::Statement& statement,
                                      const TrainSettings& settings);

}  // namespace cli
