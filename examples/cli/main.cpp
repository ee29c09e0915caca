#include <cstdlib>
#include <iostream>

#include "tpkit/cpu/run.hpp"

#include "commands.hpp"
#include "cuda.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace {

void run_on_gpus([[maybe_unused]] const cli::RunOptions& options,
                 [[maybe_unused]] const cli::CpuWorld* world) {
#ifdef TPKIT_HAS_CUDA
#ifdef TPKIT_HAS_MPI
  if (world != nullptr) {
    return cli::run_on_gpus(options, cli::Processes{cli::MessagesOnly(*world, {}),
                                                    tpkit::mpi::local_rank(MPI_COMM_WORLD),
                                                    tpkit::mpi::is_cuda_aware()});
  }
#endif
  cli::run_on_gpus(options, {});
#else
  throw tpkit::InvalidArgument(
      "this tpkit was built without CUDA; install the CUDA toolkit and NCCL, and rebuild");
#endif
}

/// `world` holds a launcher's processes; without it, ranks are threads.
void execute(const cli::Arguments& arguments, const cli::CpuWorld* world) {
  const bool first = world == nullptr || world->rank() == 0;
  if (!arguments.run) {
    if (first && arguments.convert) cli::convert(*arguments.convert);
    if (first) std::cout << arguments.help;
  } else if (arguments.run->device == cli::DeviceKind::cuda) {
    run_on_gpus(*arguments.run, world);
  } else if (world != nullptr) {
    cli::run_on_cpu(*world, cli::prepare(*arguments.run, world->size(), first));
  } else {
    const cli::Job job = cli::prepare(*arguments.run, {}, true);
    tpkit::cpu::run_threads(job.plan.mesh().ranks(),
                            [&](const cli::CpuWorld& threads) { cli::run_on_cpu(threads, job); });
  }
}

int start(int argc, char** argv) {
#ifdef TPKIT_HAS_MPI
  if (tpkit::mpi::launched()) {
    return tpkit::mpi::run(argc, argv, [&](const cli::CpuWorld& world) {
      // One process is no job to speak of, and may still ask for threads.
      execute(cli::parse_arguments(argc, argv), world.size() == 1 ? nullptr : &world);
    });
  }
#else
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMI_SIZE") != nullptr) {
    throw tpkit::InvalidArgument(
        "this tpkit was built without MPI; use --ranks, or install MPI and rebuild");
  }
#endif
  execute(cli::parse_arguments(argc, argv), nullptr);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return start(argc, argv);
  } catch (const std::bad_alloc&) {
    std::cerr << "error: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
