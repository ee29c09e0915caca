#include <csignal>
#include <cstdlib>
#include <thread>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/cpu/run.hpp"

#include "cells.hpp"
#include "places.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif
#ifdef TPKIT_HAS_SIMULATOR
#include "tpkit/nccl/run.cuh"

#include "simulator/control.hpp"
#endif

namespace faults {
namespace {

constexpr int ranks = 3;
constexpr int victim = 2;

void stall() { std::this_thread::sleep_for(std::chrono::hours(1)); }

/// What the victim does when its place calls `strike`.
template <Communicator Comm>
void suffer(const std::string& fault, const Comm& world) {
  if (fault == "throw" || fault == "throw_beside_a_busy_rank" || fault == "all_throw")
    throw std::runtime_error("the first \x1b[2Jcause");
  if (fault == "throw_a_number") throw 7;
  if (fault == "abort") world.abort("it gave up");
  if (fault == "return") throw Leave{};
  if (fault == "allocation") world.device().empty({Index{1} << 50});
  if (fault == "exit") std::exit(0);
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "freeze") std::raise(SIGSTOP);
  if (fault == "stall") stall();
#ifdef TPKIT_HAS_SIMULATOR
  if (fault == "cut_network") simulator::cut_network();
#endif
}

void disagree(const std::string& fault, Task& task) {
  if (fault == "other_shape" || fault == "other_shape_unchecked") task.shape = {4, 9};
  if (fault == "other_dtype") task.dtype = DType::i32;
  if (fault == "other_dimension") task.dim = 1;
  if (fault == "other_operation") task.other_operation = true;
  if (fault == "other_order") task.other_order = true;
  if (fault == "other_message") task.stray_message = true;
  if (fault == "other_mesh") task.mesh = "sp=3";
  if (fault == "other_facts") task.facts["the seed"] = "2";
}

struct Cell {
  std::string transport;
  std::string place;
  std::string fault;
  std::string folder;

  bool checks_agreement() const {
    const bool by_default = transport != "nccl";
    return fault.starts_with("other_") ? !fault.ends_with("unchecked") : by_default;
  }

  template <Communicator Comm>
  void play(const Comm& world) const {
    Task task{.folder = folder};
    if (world.rank() == victim) disagree(fault, task);
    if (world.rank() == victim || fault == "all_throw") task.strike = [&] { suffer(fault, world); };
    if (world.rank() == 0 && fault == "throw_beside_a_busy_rank") task.strike = stall;
    try {
      run_place(place, world, task);
    } catch (const Leave&) {
      return;
    }
    if (world.rank() == victim && fault == "unreceived")
      static_cast<void>(start_send(world, input_of(world, task), 0));
  }

  /// Whether the rank gets as far as making its communicator.
  bool arrives(int rank) const {
    if (rank == victim && fault == "stall_before_set_up") stall();
    return rank != victim || !fault.ends_with("before_set_up");
  }
};

int run(const Cell& cell, [[maybe_unused]] int argc, [[maybe_unused]] char** argv) {
  const auto on_cpu = [&](const AnyCommunicator<cpu::Device>& world) {
    if (cell.arrives(world.rank())) cell.play(world);
  };
  const CommOptions options{.check_agreement = cell.checks_agreement()};
  if (cell.transport == "threads") return cpu::run(ranks, on_cpu, options);
#ifdef TPKIT_HAS_MPI
  if (cell.transport == "mpi") {
    const int rank = mpi::detail::launcher_rank();
    mpi::Options own{.check_agreement = options.check_agreement};
    if (rank == victim && cell.fault == "other_options") own.max_fragment_bytes = 64;
    return cell.arrives(rank) ? mpi::run(argc, argv, on_cpu, own) : 0;
  }
#endif
#ifdef TPKIT_HAS_SIMULATOR
  if (cell.transport == "nccl") {
    using World = AnyCommunicator<cuda::Device>;
    const nccl::Options own{.check_agreement = options.check_agreement};
    if (!cell.fault.ends_with("before_set_up"))
      return nccl::run(ranks, [&](const World& world) { cell.play(world); }, own);
    return tpkit::run(std::vector<cuda::NoDevice>(ranks), [&](const auto& host) {
      if (cell.arrives(host.rank())) nccl::Communicator(host, cuda::Device({.gpu = host.rank()}));
    });
  }
#endif
  return 2;
}

}  // namespace

int run_cell(int argc, char** argv) {
  return argc == 5 ? run({argv[1], argv[2], argv[3], argv[4]}, argc, argv) : 2;
}

}  // namespace faults
