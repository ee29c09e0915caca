#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <new>
#include <string_view>
#include <typeinfo>

#include <unistd.h>

#include "tpkit/comm/launcher.hpp"
#include "tpkit/cpu/run.hpp"

#include "commands.hpp"
#include "cuda.hpp"
#include "doctor.hpp"
#include "train_signals.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace {

int run_on_gpus([[maybe_unused]] const cli::RunOptions& options,
                [[maybe_unused]] const cli::CpuWorld* world) {
#ifdef TPKIT_HAS_CUDA
#ifdef TPKIT_HAS_MPI
  if (world != nullptr) {
    return cli::run_on_gpus(options, cli::Processes{cli::MessagesOnly(*world, {}),
                                                    tpkit::mpi::local_rank(MPI_COMM_WORLD),
                                                    tpkit::mpi::is_cuda_aware()});
  }
#endif
  return cli::run_on_gpus(options, {});
#else
  throw tpkit::InvalidArgument(
      "this tpkit was built without CUDA; install the CUDA toolkit and NCCL, and rebuild");
#endif
}

/// `world` holds a launcher's processes; without it, ranks are threads. Returns the exit status.
int execute(const cli::Arguments& arguments, const cli::CpuWorld* world) {
  const bool first = world == nullptr || world->rank() == 0;
  const bool doctor = arguments.run && arguments.run->doctor;
  if (world == nullptr && arguments.run && arguments.run->gpu.rendezvous.empty())
    tpkit::require_single_process();
  // A job that writes a file finishes it, also if nobody reads what it prints.
  if (arguments.convert || (arguments.run && !arguments.run->output.empty()))
    std::signal(SIGPIPE, SIG_IGN);
  if (doctor && first) cli::print_build();
  if (!arguments.run) {
    if (first && arguments.convert) cli::convert(*arguments.convert);
    if (first && arguments.plan) cli::plan(*arguments.plan);
    if (first) std::cout << arguments.help;
  } else if (arguments.run->device == cli::DeviceKind::cuda) {
    return run_on_gpus(*arguments.run, world);
  } else if (doctor) {
    const auto processes = world != nullptr ? std::optional(world->size()) : std::nullopt;
    const int ranks = cli::ranks_asked(*arguments.run, processes).value_or(3);
    if (world == nullptr) return tpkit::cpu::run(ranks, cli::doctor_on_cpu);
    cli::doctor_on_cpu(*world);
  } else if (world != nullptr) {
    cli::run_on_cpu(*world, cli::prepare(*arguments.run, world->size(), first));
  } else {
    const cli::Job job = cli::prepare(*arguments.run, {}, true);
    return tpkit::cpu::run(job.plan.mesh().ranks(),
                           [&](const cli::CpuWorld& threads) { cli::run_on_cpu(threads, job); });
  }
  return 0;
}

int start(int argc, char** argv) {
#ifdef TPKIT_HAS_MPI
  if (tpkit::mpi::launched()) {
    int own_status = 0;
    const int status = tpkit::mpi::run(argc, argv, [&](const cli::CpuWorld& world) {
      // One process is no job to speak of, and may still ask for threads.
      own_status = execute(cli::parse_arguments(argc, argv), world.size() == 1 ? nullptr : &world);
    });
    return std::max(status, own_status);
  }
#else
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr || std::getenv("PMI_SIZE") != nullptr) {
    throw tpkit::InvalidArgument(
        "this tpkit was built without MPI; use --ranks, or install MPI and rebuild");
  }
#endif
  return execute(cli::parse_arguments(argc, argv), nullptr);
}

/// Input files are mapped, and reading past the end of one that has shrunk raises SIGBUS.
void on_bus_error(int /*signal*/) {
  constexpr std::string_view line =
      "error: an input file was cut short or became unreadable while this job was reading it\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  _exit(1);
}

/// Prints the line that tells why the command failed, and returns the exit status.
int failure(const std::string& cause) {
  std::cout.flush();
  std::cerr << "error: " + cli::escaped(cause) + '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) try {
  // A write past the limit on file size then fails as one to a full disk does, and is reported.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGBUS, on_bus_error);
  const int status = start(argc, argv);
  if (status == 0 && cli::stop_status() != 0) return cli::stop_status();
  if (status == 0 && !std::cout.flush()) throw tpkit::FileError("cannot write the standard output");
  return status;
} catch (const std::exception& error) {
  return failure(typeid(error) == typeid(std::bad_alloc) ? "out of memory" : error.what());
} catch (...) {
  return failure("an exception that is not a std::exception");
}
