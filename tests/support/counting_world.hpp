#pragma once

#include "support/support.hpp"

namespace tests {

/// Adds up the bytes and messages that its rank sends, on every communicator split from it too.
struct CountingWorld {
  using Device = cpu::Device;

  struct Request {
    bool test() { return inner.test(); }
    void wait() {
      inner.wait();
      buffers.clear();
    }

    Tensors buffers;
    World::Request inner;
  };

  int rank() const { return inner.rank(); }
  int size() const { return inner.size(); }
  const Device& device() const { return own; }
  CommOptions options() const { return {.check_agreement = checks}; }
  CountingWorld split(int color, int key) const {
    return {inner.split(color, key), own, sent, messages, checks};
  }
  void abort(const std::string& reason) const { inner.abort(reason); }

  /// Threads get only the addresses, or a slow one would keep this rank's buffers in use.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    Tensors buffers;
    const auto borrowed = [&](std::span<const Message> owned) {
      std::vector<Message> views;
      for (const auto& [peer, data] : owned) {
        buffers.push_back(data);
        views.push_back({peer, Tensor(data.address(), data.dtype(), data.shape(), data.strides())});
      }
      return views;
    };
    for (const Message& message : sends) *sent += message.data.bytes();
    *messages += std::ssize(sends);
    World::Request request = inner.exchange(borrowed(sends), borrowed(receives));
    return {std::move(buffers), std::move(request)};
  }

  World inner;
  Device own{cpu::Options{.threads = 1}};  // A new one, whose peak is this run's.
  std::shared_ptr<Index> sent = std::make_shared<Index>(0);
  std::shared_ptr<Index> messages = std::make_shared<Index>(0);
  bool checks = false;
};

}  // namespace tests
