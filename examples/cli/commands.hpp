#pragma once

#include "tpkit/compiled/models.hpp"

#include "job.hpp"

namespace cli {

/// Threads and MPI alike.
using CpuWorld = tpkit::AnyCommunicator<tpkit::cpu::Device>;

/// A summary is the same for every communicator.
inline tpkit::ModelSummary describe_model(const tpkit::WeightSource& source) {
  return read_model(source, tpkit::families<CpuWorld>());
}

inline const tpkit::ClipSummary& clips_of(const tpkit::ModelSummary& model,
                                          const std::string& work) {
  if (model.clips) return *model.clips;
  throw tpkit::InvalidArgument(
      work + " is for models whose clips tpkit makes, such as MiniMax-H3, but this is " +
      model.title);
}

void run_on_cpu(const CpuWorld& world, const Job& job);
void doctor_on_cpu(const CpuWorld& world);
void convert(const ConvertCommand& command);
void plan(const PlanCommand& command);

}  // namespace cli
