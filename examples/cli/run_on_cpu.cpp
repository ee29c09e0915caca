#include "tpkit/compiled/training.hpp"

#include "commands.hpp"
#include "run.hpp"

namespace cli {

void run_on_cpu(const CpuWorld& world, const Job& job) { run_job(world, job, tpkit::DType::f32); }

}  // namespace cli
