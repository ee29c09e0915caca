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
  /// Nothing on the host, for a transport that reads device memory: CUDA-aware MPI. It gets a copy
  /// in GPU memory that other processes can open, which that of the device's pool is not.
  none,
};

/// Device tensors over a host transport such as MPI or threads, so ranks may also share a GPU.
/// The host waits for the device at the start of each exchange; NCCL avoids that.
template <Communicator Host>
class StagedCommunicator {
  using HostRequest = decltype(std::declval<const Host&>().exchange({}, {}));

  struct Arrival {
    Tensor destination;
    Tensor staged;
  };

 public:
  /// Where the ranks compute.
  using Device = cuda::Device;

  /// An exchange in flight. What it receives reaches its tensors only once `test`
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
      for (const auto& [destination, staged] : std::exchange(arrivals_, {})) {
        if (staged.memory() == Memory::host) {
          device_.queue()->copy_from_pinned(destination, staged);
        } else {
          copy(device_, destination, staged);
        }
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
  CommOptions options() const {
    CommOptions of_host = detail::options_of(host_);
    of_host.capturable = false;
    return of_host;
  }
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
    const auto room_for = [&](const Tensor& data) {
      detail::Queue& queue = *device_.queue();
      return staging_ == Staging::pinned ? queue.pinned(data.shape(), data.dtype())
                                         : queue.sharable(data.shape(), data.dtype());
    };
    const auto staged = [&](const Tensor& data) {
      return staging_ == Staging::pinned ? device_.queue()->copy_to_pinned(data)
                                         : detail::reduce_into(device_, room_for(data), {data});
    };

    std::vector<Message> host_sends(sends.begin(), sends.end());
    for (std::size_t i = 0; i < sends.size(); ++i) {
      if (!on_gpu(sends[i])) continue;
      const Tensor& data = sends[i].data;
      const bool repeats = i > 0 && sends[i - 1].data.address() == data.address() &&
                           sends[i - 1].data.bytes() == data.bytes();  // As in a gather.
      host_sends[i].data = repeats ? host_sends[i - 1].data : staged(data);
    }
    std::vector<Message> host_receives(receives.begin(), receives.end());
    std::vector<Arrival> arrivals;
    for (Message& message : host_receives) {
      if (!on_gpu(message)) continue;
      const Tensor room = room_for(message.data);
      arrivals.push_back({std::exchange(message.data, room), room});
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
