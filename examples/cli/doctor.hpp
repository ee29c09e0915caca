#pragma once

#include <array>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/comm/require_same.hpp"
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
    if (!failed_.empty()) {
      throw tpkit::Error(
          text(failed_.size(), " of ", attempts_, " checks failed: ", comma_list(failed_)));
    }
    print_link();
    say(text("all ", attempts_, " checks passed\n"));
  }

 private:
  /// What one rank found in one check.
  struct Verdict {
    double difference = 0;
    bool failed = false;
  };

  void say(const std::string& words) const {
    if (world_.rank() == 0) std::cout << words << std::flush;
  }

  /// Each rank's `own`. They travel as host messages, which need no kernel to work.
  template <class Note>
  std::vector<Note> from_all_ranks(const Note& own) const {
    const tpkit::Tensor bytes =
        tpkit::host_tensor({world_.size(), tpkit::Index{sizeof own}}, tpkit::DType::u8);
    const tpkit::Tensor mine = bytes.select(0, world_.rank());
    std::memcpy(mine.address(), &own, sizeof own);
    std::vector<tpkit::Message> sends;
    std::vector<tpkit::Message> receives;
    for (int peer = 0; peer < world_.size(); ++peer) {
      if (peer == world_.rank()) continue;
      sends.push_back({peer, mine});
      receives.push_back({peer, bytes.select(0, peer)});
    }
    world_.exchange(sends, receives).wait();
    std::vector<Note> all(static_cast<std::size_t>(world_.size()));
    std::memcpy(static_cast<void*>(all.data()), bytes.address(), all.size() * sizeof own);
    return all;
  }

  void print_ranks(const std::string& device) const {
    std::array<char, 201> own{};
    text(host_name(), ", ", device).copy(own.data(), own.size() - 1);
    int rank = 0;
    for (const auto& line : from_all_ranks(own))
      say(text("rank ", rank++, ": ", escaped(line.data()), '\n'));
  }

  /// The largest difference, relative to the largest element. Throws if it is too large.
  double difference(const Trial& trial) const {
    const tpkit::Tensors got = trial.given.compute();
    const tpkit::Tensors want = trial.expected();
    double largest = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      const tpkit::Comparison result = compare(world_.device().download(got.at(i)), want[i],
                                               {.of_largest = trial.given.tolerance});
      if (!result.passed())
        throw tpkit::Error(text(std::setprecision(6), "result ", i, " has ", result));
      largest = std::max(largest, result.relative);
    }
    return largest;
  }

  /// The name is printed first, so that a crash or a hang shows where it happened.
  void attempt(const Trial& trial) {
    const std::string& name = trial.given.name;
    say(text("check ", name, ": "));
    ++attempts_;
    Verdict verdict;
    std::string fault;
    try {
      verdict.difference = difference(trial);
    } catch (const tpkit::CommError&) {
      throw;
    } catch (const std::exception& error) {
      fault = error.what();
      verdict.failed = true;
      std::cerr << text("rank ", world_.rank(), ", ", name, ": ", fault, '\n');
    }
    std::vector<Verdict> verdicts;
    try {
      // A rank that is still inside a collective must not take a verdict for its data.
      tpkit::require_same(world_, {{"the check", name}});
      verdicts = from_all_ranks(verdict);
    } catch (const std::exception&) {
      if (fault.empty()) throw;
      throw tpkit::Error(text(name, " failed: ", fault));  // It has broken the device.
    }
    double largest = 0;
    std::vector<int> failing;
    for (int rank = 0; rank < world_.size(); ++rank) {
      const Verdict& theirs = verdicts[static_cast<std::size_t>(rank)];
      largest = std::max(largest, theirs.difference);
      if (theirs.failed) failing.push_back(rank);
    }
    if (failing.empty()) return say(text("passed, difference ", largest, '\n'));
    say(text("FAILED on rank ", comma_list(failing), '\n'));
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
