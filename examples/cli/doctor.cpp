#include <array>
#include <string_view>

#include <unistd.h>

#include "tpkit/core/version.hpp"

#include "commands.hpp"
#include "doctor.hpp"

#ifdef TPKIT_HAS_MPI
#include <mpi.h>
#endif

namespace cli {
namespace {

std::string mpi_library() {
#ifdef TPKIT_HAS_MPI
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  const std::string_view all = version.data();
  return std::string(all.substr(0, all.find_first_of(",\n")));
#else
  return "not built in";
#endif
}

}  // namespace

void print_build() {
#ifdef __clang__
  const char* compiler = __VERSION__;
#else
  const char* compiler = "GCC " __VERSION__;
#endif
#ifdef _OPENMP
  const std::string openmp = text(_OPENMP);
#else
  const std::string openmp = "not built in";
#endif
  std::cout << text(
      "tpkit: ", TPKIT_VERSION_MAJOR, '.', TPKIT_VERSION_MINOR, '.', TPKIT_VERSION_PATCH,
      ", compiled by ", compiler, "\nMPI: ", mpi_library(), "\nOpenMP: ", openmp,
      "\nOpenBLAS: ", tpkit::cpu::Options().library ? "built in" : "not built in", '\n');
  for (char** setting = environ; *setting != nullptr; ++setting) {
    for (const char* prefix : {"TPKIT_", "NCCL_", "CUDA_", "OMP_"}) {
      if (std::string_view(*setting).starts_with(prefix))
        std::cout << "setting: " << escaped(*setting) << '\n';
    }
  }
  std::cout << std::flush;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

tpkit::Tensors portable_results(std::size_t index, const CaseSizes& sizes, int ranks) {
  using namespace tpkit::cpu;
  const Device portable({.threads = threads_per_rank(ranks),
                         .isa = Isa::portable,
                         .products = Products::built_in,
                         .dot_instructions = false});
  return KernelCases(portable, sizes).all().at(index).compute();
}

void doctor_on_cpu(const CpuWorld& world) {
  const tpkit::cpu::Options& options = world.device().options();
  Doctor(world, small_cases).run(text("CPU with ", options.isa, ", threads: ", options.threads));
}

}  // namespace cli
