#include "commands.hpp"
#include "run.hpp"

namespace cli {

void run_on_cpu(const CpuWorld& world, const Job& job) {
  Runner(world, job, tpkit::DType::f32).run();
}

}  // namespace cli
