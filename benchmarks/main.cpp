// tpkit_bench takes Google Benchmark's flags. Under mpirun its ranks are the processes; each has
// one thread, unless TPKIT_BENCH_THREADS gives another number, and only rank 0 reports.

#include <cstdlib>
#include <iostream>

#include "tpkit/cpu/run.hpp"

#include "cases.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

namespace {

/// Passes results on under their plain names, or swallows them.
class Reporter : public benchmark::BenchmarkReporter {
 public:
  explicit Reporter(bool speaks)
      : inner_(speaks ? benchmark::CreateDefaultDisplayReporter() : nullptr) {}

  bool ReportContext(const Context& context) override {
    return inner_ == nullptr || inner_->ReportContext(context);
  }

  void ReportRuns(const std::vector<Run>& runs) override {
    std::vector<Run> renamed = runs;
    for (Run& run : renamed) run.run_name.time_type = run.run_name.iterations = "";
    if (inner_ != nullptr) inner_->ReportRuns(renamed);
  }

  void Finalize() override {
    if (inner_ != nullptr) inner_->Finalize();
  }

 private:
  BenchmarkReporter* inner_;  // The library keeps it.
};

/// The library matches a filter against names with its own suffixes. This lets `$` ignore them.
std::string filter_for_plain_names() {
  std::string filter;
  for (const char letter : benchmark::GetBenchmarkFilter()) {
    filter += letter == '$' ? "(/iterations:[0-9]+)?/manual_time$" : std::string(1, letter);
  }
  return filter;
}

void run_cases(const bench::World& world, int argc, char** argv) {
  std::vector<char*> arguments;
  for (char* argument : std::span(argv, static_cast<std::size_t>(argc))) {
    if (world.rank() == 0 || !std::string_view(argument).starts_with("--benchmark_out"))
      arguments.push_back(argument);
  }
  argc = static_cast<int>(arguments.size());
  benchmark::Initialize(&argc, arguments.data());
  if (argc > 1) throw tpkit::InvalidArgument(std::string("unknown argument ") + arguments[1]);
  benchmark::AddCustomContext("ranks", std::to_string(world.size()));
  bench::add_block_cases(world);
  bench::add_collective_cases(world);
  bench::add_experts_cases(world);
  bench::add_kernel_cases(world);
  bench::add_limit_cases(world);
  bench::add_mixer_cases(world);
  bench::add_peer_cases(world);
  bench::add_pipeline_cases(world);
  bench::add_ragged_cases(world);
  bench::add_training_cases(world);
  Reporter reporter(world.rank() == 0);
  benchmark::RunSpecifiedBenchmarks(&reporter, filter_for_plain_names());
  benchmark::ClearRegisteredBenchmarks();
}

}  // namespace

int main(int argc, char** argv) try {
  const char* threads = std::getenv("TPKIT_BENCH_THREADS");
  const tpkit::cpu::Device device({.threads = threads == nullptr ? 1 : std::atoi(threads)});
#ifdef TPKIT_HAS_MPI
  if (tpkit::mpi::launched()) {
    return tpkit::mpi::run(argc, argv, [&](const tpkit::mpi::Communicator&) {
      run_cases(tpkit::mpi::Communicator(MPI_COMM_WORLD, device), argc, argv);
    });
  }
#endif
  tpkit::run_threads(std::vector{device},
                     [&](const bench::World& world) { run_cases(world, argc, argv); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
