#pragma once

#include <memory>
#include <string>
#include <utility>

#include "tpkit/comm/redistribute.hpp"

namespace tpkit {

/// Any communicator over the device `D`, behind one type. Layers built on it are compiled once and
/// can have their transport chosen at run time, for one virtual call per exchange.
template <Device D>
class AnyCommunicator {
 public:
  /// The type of device that the rank computes on.
  using Device = D;

  /// An exchange in flight on the wrapped communicator. See `tpkit::Request`.
  class Request {
   public:
    /// Takes over `request`, which the wrapped communicator returned.
    template <class R>
    Request(std::in_place_t /*tag*/, R request)
        : held_(std::make_unique<Holder<R>>(std::move(request))) {}

    /// Whether the exchange is complete. It does not block, and throws a CommError on failure.
    bool test() { return held_->test(); }
    /// Returns once work queued on the device afterwards will see the exchange complete. Throws a
    /// CommError on failure.
    void wait() { held_->wait(); }
    /// Like `wait`, but a timeout names `call`. For the library's own collectives.
    void wait_in(const detail::Call& call) { held_->wait_in(call); }

   private:
    struct Interface {
      virtual ~Interface() = default;
      virtual bool test() = 0;
      virtual void wait() = 0;
      virtual void wait_in(const detail::Call& call) = 0;
    };

    template <class R>
    struct Holder final : Interface {
      explicit Holder(R held) : request(std::move(held)) {}
      bool test() override { return request.test(); }
      void wait() override { request.wait(); }
      void wait_in(const detail::Call& call) override { detail::wait_for(request, call); }
      R request;
    };

    std::unique_ptr<Interface> held_;
  };

  /// Wraps a copy of `comm`. It does not communicate.
  template <class Comm>
    requires(!std::same_as<Comm, AnyCommunicator> && Communicator<Comm> &&
             std::same_as<typename Comm::Device, D>)
  AnyCommunicator(const Comm& comm) : held_(std::make_shared<const Holder<Comm>>(comm)) {}

  /// This rank's number, from 0 to `size()` - 1.
  int rank() const { return held_->rank; }
  /// The number of ranks in the communicator.
  int size() const { return held_->size; }
  /// The device that this rank computes on.
  const D& device() const { return held_->device; }
  /// The wrapped communicator's options, or the defaults if it has none.
  const CommOptions& options() const { return held_->options; }
  /// The routes of earlier redistributions, which `redistribute` reuses.
  detail::RouteCache& routes() const { return held_->routes; }
  /// The ranks' shared memory, or null if the wrapped communicator has none.
  SharedWindow* window() const { return held_->window(); }
  /// Starts all the messages, without blocking. `tpkit::Communicator` gives the rules.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    return held_->exchange(sends, receives);
  }
  /// Starts the messages by the wrapped communicator's `exchange_aside`, or by its `exchange` if it
  /// is no `BypassingCommunicator`.
  Request exchange_aside(std::span<const Message> sends, std::span<const Message> receives) const {
    return held_->exchange_aside(sends, receives);
  }
  /// The result of `move` by a native collective of the wrapped transport, or an absent tensor if
  /// none fits. All ranks must call it.
  Tensor native(const Move& move, Reduction reduction) const {
    return held_->native(move, reduction);
  }
  /// A communicator of the ranks that give this rank's `color`, ordered by `key`. All ranks must
  /// call it.
  AnyCommunicator split(int color, int key) const { return held_->split(color, key); }
  /// Makes the other ranks' waits fail with `reason`.
  void abort(const std::string& reason) const { held_->abort(reason); }

 private:
  struct Interface {
    template <class Comm>
    explicit Interface(const Comm& comm)
        : rank(comm.rank()),
          size(comm.size()),
          device(comm.device()),
          options(detail::options_of(comm)) {}
    virtual ~Interface() = default;
    virtual Request exchange(std::span<const Message>, std::span<const Message>) const = 0;
    virtual Request exchange_aside(std::span<const Message>, std::span<const Message>) const = 0;
    virtual SharedWindow* window() const = 0;
    virtual Tensor native(const Move& move, Reduction reduction) const = 0;
    virtual AnyCommunicator split(int color, int key) const = 0;
    virtual void abort(const std::string& reason) const = 0;

    int rank;
    int size;
    D device;
    CommOptions options;
    mutable detail::RouteCache routes;
  };

  template <class Comm>
  struct Holder final : Interface {
    explicit Holder(const Comm& held) : Interface(held), comm(held) {}
    Request exchange(std::span<const Message> sends,
                     std::span<const Message> receives) const override {
      return {std::in_place, comm.exchange(sends, receives)};
    }
    Request exchange_aside(std::span<const Message> sends,
                           std::span<const Message> receives) const override {
      return {std::in_place, detail::exchange_aside(comm, sends, receives)};
    }
    SharedWindow* window() const override { return detail::window_of(comm); }
    Tensor native(const Move& move, Reduction reduction) const override {
      return detail::try_native(comm, move, reduction);
    }
    AnyCommunicator split(int color, int key) const override { return comm.split(color, key); }
    void abort(const std::string& reason) const override { comm.abort(reason); }
    Comm comm;
  };

  std::shared_ptr<const Interface> held_;
};

}  // namespace tpkit
