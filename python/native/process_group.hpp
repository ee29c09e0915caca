#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "tpkit/comm/departure.hpp"
#include "tpkit/cpu/device.hpp"
#include "tpkit/shm/host_window.hpp"

#include "casters.hpp"

namespace tpkit::python {

/// The ranks of a PyTorch process group as a `Communicator` on the CPU. Its messages go through the
/// Python function `post(sends, receives)`, whose arguments list (peer, capsule) pairs. That
/// returns a function that waits for them, and gives None, or else the peer that failed and whether
/// the deadline had passed. Collectives on it must run without the interpreter's lock.
class ProcessGroup {
 public:
  using Device = cpu::Device;

  class Request {
   public:
    Request(const ProcessGroup& group, nb::object wait)
        : group_(&group), wait_(new nb::object(std::move(wait))) {}

    /// PyTorch's messages cannot be polled.
    static bool test() { return false; }

    void wait() const {
      const nb::gil_scoped_acquire lock;
      const auto failure = nb::cast<std::optional<std::pair<int, bool>>>((*wait_)());
      if (!failure) return;
      const int rank = detail::at(group_->members_, group_->rank_);
      const int peer = detail::at(group_->members_, failure->first);
      if (failure->second) detail::fail_timeout(rank, group_->options_.timeout, {peer});
      detail::fail<PeerError>("rank ", peer, " ended or gave up while rank ", rank,
                              " was still waiting for it");
    }

   private:
    struct DeleteLocked {
      void operator()(nb::object* object) const {
        const nb::gil_scoped_acquire lock;
        delete object;
      }
    };

    const ProcessGroup* group_;
    std::unique_ptr<nb::object, DeleteLocked> wait_;
  };

  /// `members` are the ranks' numbers in the whole job. Ranks on different hosts cannot open each
  /// other's memory, and so get no window. All ranks must call it.
  ProcessGroup(int rank, std::vector<int> members, nb::object post)
      : rank_(rank),
        members_(std::move(members)),
        post_(std::make_shared<nb::object>(std::move(post))) {
    const nb::gil_scoped_release unlocked;
    detail::Call call("joining the ranks");
    Index shared_bytes = call.values[0] = detail::default_shared_bytes();
    for (const detail::Call& other : detail::gather_calls(*this, call))
      shared_bytes = std::min(shared_bytes, other.values[0]);
    window_ = detail::HostWindow::open(*this, members_, shared_bytes);
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  const Device& device() const { return device_; }
  CommOptions options() const { return options_; }
  detail::RouteCache& routes() const { return *routes_; }
  SharedWindow* window() const { return window_.get(); }

  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    const nb::gil_scoped_acquire lock;
    return {*this, (*post_)(bytes_of(sends), bytes_of(receives))};
  }

  /// PyTorch makes the subgroups, and a rank that fails ends its process, which its peers notice.
  [[noreturn]] static ProcessGroup split(int /*color*/, int /*key*/) {
    detail::fail("a process group is split by torch.distributed");
  }
  static void abort(const std::string& /*reason*/) {}

 private:
  static nb::list bytes_of(std::span<const Message> messages) {
    nb::list pairs;
    for (const auto& [peer, data] : messages) {
      const Tensor bytes(data.address(), DType::u8, {data.bytes()}, {1}, Memory::host,
                         data.owner());
      pairs.append(nb::make_tuple(peer, capsule_of(bytes)));
    }
    return pairs;
  }

  int rank_;
  std::vector<int> members_;
  std::shared_ptr<nb::object> post_;
  CommOptions options_;
  Device device_{cpu::Options{.threads = 1}};
  std::shared_ptr<detail::RouteCache> routes_ = std::make_shared<detail::RouteCache>();
  std::shared_ptr<detail::HostWindow> window_;
};

}  // namespace tpkit::python
