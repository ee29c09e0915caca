#pragma once

#include <cstdlib>
#include <string_view>

#include "tpkit/core/error.hpp"

namespace tpkit {

/// For a process that has no communicator to others: throws an InvalidArgument if the environment
/// says that mpirun, torchrun or Slurm started several processes. Each would run the whole job
/// alone, and all would write the same files.
inline void require_single_process() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
  };
  // Slurm sets SLURM_NTASKS in a batch script too, though the script is one process.
  const bool is_task =
      *variable("SLURM_PROCID") != '\0' && variable("ENVIRONMENT") != std::string_view("BATCH");
  // The innermost launcher comes first.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) {
    if (*variable(name) == '\0' || (name == std::string_view("SLURM_NTASKS") && !is_task)) continue;
    const long processes = std::strtol(variable(name), nullptr, 10);
    detail::require(processes <= 1, name, " says that there are ", processes,
                    " processes, but nothing joins them, so each would run the whole job alone; "
                    "start them with the mpirun of tpkit's MPI or with srun --mpi=pmix, pass "
                    "--rendezvous on GPUs, or unset ",
                    name, " if they are separate jobs");
    return;
  }
}

}  // namespace tpkit
