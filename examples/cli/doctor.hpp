#pragma once

#include <bit>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/testing/compare.hpp"

#include "doctor_cases.hpp"

namespace cli {

/// The version, the compiler, the CPU's libraries and the settings in the environment.
void print_build();

std::string host_name();

/// The results of the kernel case `index` from the CPU's portable kernels.
tpkit::Tensors portable_results(std::size_t index, const CaseSizes& sizes, int ranks);

/// `tpkit doctor` on one rank, for any communicator and device.
template <tpkit::Communicator Comm>
class Doctor {
 public:
  Doctor(const Comm& world, const CaseSizes& sizes) : world_(world), sizes_(sizes) {}

  /// `device` describes this rank's. Throws on all ranks if a case fails on any.
  void run(const std::string& device) {
    print_ranks(device);
    const KernelCases kernels(world_.device(), sizes_);
    for (std::size_t i = 0; i < kernels.all().size(); ++i)
      attempt({kernels.all()[i], [&] { return portable_results(i, sizes_, world_.size()); }});
    for (const Trial& trial : collective_trials(world_, sizes_)) attempt(trial);
    if (failed_.empty()) print_link();
    tpkit::detail::require<tpkit::Error>(failed_.empty(), failed_.size(), " of ", attempts_,
                                         " checks failed: ", tpkit::detail::join(failed_));
    say(text("all ", attempts_, " checks passed\n"));
  }

 private:
  using Call = tpkit::detail::Call;

  void say(const std::string& words) const {
    if (world_.rank() == 0) std::cout << words << std::flush;
  }

  /// As host messages, which need no kernel to work.
  void print_ranks(const std::string& device) const {
    constexpr tpkit::Index longest = 200;
    for (int rank = 0; rank < world_.size(); ++rank) {
      const tpkit::Tensor line = tpkit::from_values(std::vector<std::uint8_t>(longest + 1));
      char* letters = reinterpret_cast<char*>(line.address());
      text(host_name(), ", ", device).copy(letters, longest);
      tpkit::detail::share_bytes(world_, line, rank, Call("doctor"));
      say(text("rank ", rank, ": ", escaped(letters), '\n'));
    }
  }

  /// The largest difference, relative to the largest element. Throws if it is too large.
  double difference(const Trial& trial) const {
    const tpkit::Tensors got = trial.given.compute();
    const tpkit::Tensors want = trial.expected();
    double largest = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      const tpkit::Comparison result = compare(world_.device().download(got.at(i)), want[i],
                                               {.of_largest = trial.given.tolerance});
      tpkit::detail::require<tpkit::Error>(result.passed(), "result ", i, " has ", result);
      largest = std::max(largest, result.relative);
    }
    return largest;
  }

  /// The name is printed first, so that a crash or a hang shows where it happened.
  void attempt(const Trial& trial) {
    const std::string& name = trial.given.name;
    say(text("check ", name, ": "));
    ++attempts_;
    Call verdict(name);
    std::string fault;
    try {
      verdict.values[0] = std::bit_cast<tpkit::Index>(difference(trial));
    } catch (const tpkit::CommError&) {
      throw;
    } catch (const std::exception& error) {
      fault = error.what();
      verdict.values[1] = 1;
      std::cerr << text("rank ", world_.rank(), ", ", name, ": ", fault, '\n');
    }
    std::vector<Call> verdicts;
    try {
      verdicts = gather_calls(world_, verdict);
    } catch (const std::exception&) {
      if (fault.empty()) throw;
      throw tpkit::Error(text(name, " failed: ", fault));  // It has broken the device.
    }
    double largest = 0;
    std::vector<int> failing;
    for (int rank = 0; rank < world_.size(); ++rank) {
      const auto& values = tpkit::detail::at(verdicts, rank).values;
      largest = std::max(largest, std::bit_cast<double>(values[0]));
      if (values[1] != 0) failing.push_back(rank);
    }
    if (failing.empty()) return say(text("passed, difference ", largest, '\n'));
    say(text("FAILED on rank ", tpkit::detail::join(failing), '\n'));
    failed_.push_back(name);
  }

  /// All ranks send to the next at once.
  void print_link() const {
    const int ranks = world_.size();
    if (ranks == 1) return;
    const auto& device = world_.device();
    const tpkit::Shape shape{16, sizes_.tokens, sizes_.width};
    const tpkit::Message out{(world_.rank() + 1) % ranks, zeros(device, shape)};
    const tpkit::Message in{(world_.rank() + ranks - 1) % ranks, device.empty(shape)};
    const auto seconds_for = [&](int rounds) {
      const Stopwatch watch;
      for (int i = 0; i < rounds; ++i) world_.exchange({&out, 1}, {&in, 1}).wait();
      barrier(world_);
      return watch.seconds() / rounds;
    };
    seconds_for(1);
    const auto bytes = static_cast<double>(out.data.bytes());
    say(text("link: ", bytes / seconds_for(10) / 1e9,
             " GB/s from each rank to the next, in messages of ", bytes / 1e6, " MB\n"));
  }

  const Comm& world_;
  CaseSizes sizes_;
  int attempts_ = 0;
  std::vector<std::string> failed_;
};

}  // namespace cli
