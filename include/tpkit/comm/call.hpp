#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "tpkit/comm/communicator.hpp"
#include "tpkit/core/fingerprint.hpp"
#include "tpkit/core/host.hpp"
#include "tpkit/core/profile.hpp"

// The description of a call, which ranks compare and errors name.

namespace tpkit::detail {

/// A call as it is sent to other ranks. Its size is fixed, so any two calls match as messages.
struct Call {
  Call() = default;

  /// `what` names the call in errors, and is truncated; `details` hashes other arguments to
  /// compare.
  explicit Call(std::string_view what, const Shape& shape = {}, DType dtype = DType::boolean,
                Fingerprint details = {})
      : details_(details.value), dims_(shape.dims()), dtype_(static_cast<Index>(dtype)) {
    what.copy(name_.data(), name_.size() - 1);
    std::ranges::copy(shape, sizes_.begin());
  }

  std::string_view name() const { return name_.data(); }
  DType dtype() const { return static_cast<DType>(dtype_); }
  Shape shape() const {
    Shape shape;
    for (Index dim = 0; dim < dims_; ++dim) shape.push_back(at(sizes_, dim));
    return shape;
  }

  std::string description() const {
    if (dims_ == 0 && dtype() == DType::boolean) return printable(name());
    return concat(printable(name()), " of ", dtype(), ' ', shape());
  }

  bool agrees_with(const Call& other) const {
    return name_ == other.name_ && details_ == other.details_ && dims_ == other.dims_ &&
           sizes_ == other.sizes_ && dtype_ == other.dtype_;
  }

  /// A payload that is not compared, and so may differ between ranks.
  std::array<Index, 3> values{};

 private:
  std::array<char, 80> name_{};
  std::uint64_t details_ = 0;
  std::array<Index, max_dims> sizes_{};
  Index dims_ = 0;
  Index dtype_ = 0;
};

/// `count` calls, owned by a tensor so that they outlive an exchange that is abandoned.
class CallBuffer {
 public:
  explicit CallBuffer(Index count) : bytes_(host_tensor({count, sizeof(Call)}, DType::u8)) {}

  const Tensor& rows() const { return bytes_; }
  Tensor row(Index slot) const { return bytes_.slice(0, {slot, slot + 1}); }
  Message message(int peer, Index slot) const { return {peer, row(slot)}; }
  Call get(Index slot) const { return load<Call>(address(slot)); }
  void set(Index slot, const Call& call) const { std::memcpy(address(slot), &call, sizeof(Call)); }

 private:
  std::byte* address(Index slot) const { return bytes_.address() + slot * Index{sizeof(Call)}; }

  Tensor bytes_;
};

[[noreturn]] inline void fail_in(const Call& call, const TimeoutError& error) {
  throw error.operation().empty() ? TimeoutError(error.what(), call.description()) : error;
}

/// Waits, and adds the name of `call` to a timeout error. A request whose failure can surface after
/// `wait` has returned offers `wait_in(call)`, and adds the name itself.
template <Request R>
void wait_for(R& request, const Call& call) {
  if constexpr (requires { request.wait_in(call); }) {
    request.wait_in(call);
  } else {
    try {
      request.wait();
    } catch (const TimeoutError& error) {
      fail_in(call, error);
    }
  }
}

/// Waits for `request` as part of `call`, and notes the wait in the profile of `device`.
template <Device D, Request R>
void wait_for(const D& device, R& request, const Call& call) {
  const Profile::Span span(profile_of(device), Activity::waiting, call.name());
  wait_for(request, call);
}

/// `window.meet()` as part of `call`, which a timeout names. The profile of `device` notes the
/// wait.
template <Device D>
void meet_in(const Call& call, const D& device, SharedWindow& window) try {
  const Profile::Span span(profile_of(device), Activity::waiting, call.name());
  window.meet();
} catch (const TimeoutError& error) {
  fail_in(call, error);
}

/// Posts an `exchange`, or an `exchange_aside` if `aside`, as part of `call`, which is named if a
/// deadline passes while the transport connects.
template <Communicator Comm>
auto exchange_in(const Call& call, const Comm& comm, std::span<const Message> sends,
                 std::span<const Message> receives, bool aside = false) {
  try {
    return aside ? exchange_aside(comm, sends, receives) : comm.exchange(sends, receives);
  } catch (const TimeoutError& error) {
    fail_in(call, error);
  }
}

[[noreturn]] inline void fail_mismatch(int rank, const Call& call, int other_rank,
                                       const Call& other) {
  const std::string first = call.description();
  const std::string second = other.description();
  fail<MismatchError>("ranks disagree: rank ", rank, " called ", first, " but rank ", other_rank,
                      " called ", first == second ? "it with other shares or arguments" : second);
}

}  // namespace tpkit::detail
