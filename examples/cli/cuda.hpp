#pragma once

#include <optional>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/cuda/runtime/no_device.hpp"

#include "options.hpp"

namespace cli {

/// A communicator without its device, which nvcc then need not see.
template <tpkit::Communicator Comm>
class MessagesOnly {
 public:
  using Device = tpkit::cuda::NoDevice;
  using Messages = std::span<const tpkit::Message>;

  MessagesOnly(const Comm& comm, Device device) : comm_(comm), device_(device) {}

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  const Device& device() const { return device_; }
  tpkit::CommOptions options() const { return comm_.options(); }
  auto exchange(Messages sends, Messages receives) const { return comm_.exchange(sends, receives); }
  MessagesOnly split(int color, int key) const { return {comm_.split(color, key), device_}; }
  void abort(const std::string& reason) const { comm_.abort(reason); }

 private:
  Comm comm_;
  Device device_;
};

using HostWorld = tpkit::AnyCommunicator<tpkit::cuda::NoDevice>;

/// The ranks that mpirun started.
struct Processes {
  HostWorld world;
  int local_rank;
  bool cuda_aware;
};

/// `tpkit run --device cuda`. Without `processes`, ranks are threads or meet at a rendezvous file.
/// Returns the exit status.
int run_on_gpus(const RunOptions& options, const std::optional<Processes>& processes);

}  // namespace cli
