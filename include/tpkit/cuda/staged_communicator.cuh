#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/cuda/device.cuh"

namespace tpkit::cuda {

/// What a host transport is given in place of a tensor in device memory.
enum class Staging : std::uint8_t {
  pinned,  ///< A copy in pinned host memory.
  none,    ///< The tensor itself, for a transport that reads device memory: CUDA-aware MPI.
};

/// Device tensors over a host transport such as MPI or threads, so ranks may also share a GPU.
/// The host waits for the device at the start of each exchange; NCCL avoids that.
template <Communicator Host>
class StagedCommunicator {
  using HostRequest = decltype(std::declval<const Host&>().exchange({}, {}));

  struct Arrival {
    Tensor destination;
    Tensor pinned;
  };

 public:
  /// Where the ranks compute.
  using Device = cuda::Device;

  /// An exchange in flight. What it receives through pinned memory reaches the GPU only once `test`
  /// or `wait` has seen it complete.
  class Request {
   public:
    /// Whether the exchange is complete. It does not block.
    bool test() {
      const bool done = request_.test();
      if (done) deliver();
      return done;
    }

    /// Blocks until the exchange is complete. Work queued afterwards sees what was received.
    void wait() {
      request_.wait();
      deliver();
    }

   private:
    friend StagedCommunicator;

    Request(Device device, std::vector<Arrival> arrivals, HostRequest request)
        : device_(std::move(device)),
          arrivals_(std::move(arrivals)),
          request_(std::move(request)) {}

    void deliver() {
      for (const auto& [destination, pinned] : std::exchange(arrivals_, {})) {
        device_.queue()->copy_from_pinned(destination, pinned);
      }
    }

    Device device_;
    std::vector<Arrival> arrivals_;
    HostRequest request_;
  };

  /// Joins the ranks of `host`, each with its own `device`. Does not communicate.
  StagedCommunicator(Host host, Device device, Staging staging = Staging::pinned)
      : host_(std::move(host)), device_(std::move(device)), staging_(staging) {}

  /// This rank's number in the host communicator.
  int rank() const { return host_.rank(); }
  /// The number of ranks.
  int size() const { return host_.size(); }
  /// This rank's GPU.
  const Device& device() const { return device_; }
  /// The host communicator's options.
  CommOptions options() const { return detail::options_of(host_); }
  /// The routes that redistributions have worked out, for tpkit's own use.
  detail::RouteCache& routes() const { return *routes_; }

  /// Starts all the messages; see `Communicator`. It first waits for the device's queued work, if
  /// the host transport would otherwise meet memory that is not ready.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    const auto on_gpu = [](const Message& message) {
      return message.data.memory() == Memory::device;
    };
    const auto staged = [&](const Message& message) {
      return on_gpu(message) && staging_ == Staging::pinned;
    };

    std::vector<Message> host_sends(sends.begin(), sends.end());
    for (std::size_t i = 0; i < sends.size(); ++i) {
      if (!staged(sends[i])) continue;
      const Tensor& data = sends[i].data;
      const bool repeats = i > 0 && sends[i - 1].data.address() == data.address() &&
                           sends[i - 1].data.bytes() == data.bytes();  // As in a gather.
      host_sends[i].data = repeats ? host_sends[i - 1].data : device_.queue()->copy_to_pinned(data);
    }
    std::vector<Message> host_receives(receives.begin(), receives.end());
    std::vector<Arrival> arrivals;
    for (Message& message : host_receives) {
      if (!staged(message)) continue;
      const Tensor pinned = device_.queue()->pinned(message.data.shape(), message.data.dtype());
      arrivals.push_back({std::exchange(message.data, pinned), pinned});
    }
    // The transport knows nothing of streams: what it reads must be written, what it writes unused.
    if (std::ranges::any_of(sends, on_gpu) || std::ranges::any_of(host_receives, on_gpu)) {
      device_.synchronize();
    }
    return {device_, std::move(arrivals), host_.exchange(host_sends, host_receives)};
  }

  /// Groups the ranks of one `color`, ordered by `key`, on their same devices. All ranks must call
  /// it.
  StagedCommunicator split(int color, int key) const {
    return {host_.split(color, key), device_, staging_};
  }

  /// Makes the other ranks' waits fail with `reason`.
  void abort(const std::string& reason) const { host_.abort(reason); }

 private:
  Host host_;
  Device device_;
  Staging staging_;
  std::shared_ptr<detail::RouteCache> routes_ = std::make_shared<detail::RouteCache>();
};

}  // namespace tpkit::cuda
