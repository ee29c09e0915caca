#pragma once

#include "instances/models.hpp"
#include "job.hpp"

namespace cli {

using instances::CpuWorld;

void run_on_cpu(const CpuWorld& world, const Job& job);
void convert(const ConvertCommand& command);
void plan(const PlanCommand& command);

}  // namespace cli
