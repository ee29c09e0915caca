#pragma once

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/cpu/device.hpp"

#include "job.hpp"

namespace cli {

/// Threads and MPI alike, so that the models are compiled once.
using CpuWorld = tpkit::AnyCommunicator<tpkit::cpu::Device>;

void run_on_cpu(const CpuWorld& world, const Job& job);
void convert(const ConvertCommand& command);
void plan(const PlanCommand& command);

}  // namespace cli
