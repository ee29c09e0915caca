#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/mpi/ending.hpp"
#include "tpkit/mpi/request.hpp"

namespace tpkit::mpi {

struct Options {
  Seconds timeout = detail::default_timeout();  ///< As in `CommOptions`.
  bool check_agreement = true;                  ///< Likewise.
  /// Longer messages go in pieces, since MPI counts in `int`. Must be the same on all ranks.
  Index max_piece_bytes = Index{1} << 30;
};

/// MPI as a communicator for the device `D`. It uses only point-to-point messages, so results match
/// those of any other transport to the bit. Unless MPI was started with MPI_THREAD_MULTIPLE, as
/// `run` does, messages move only while a request's `test` or `wait` runs.
template <Device D>
class Transport {
 public:
  using Device = D;
  using Request = detail::Request;

  /// Adopts the ranks of `comm`, which stays the caller's: tpkit works on duplicates. All of its
  /// ranks must call this.
  Transport(MPI_Comm comm, D device, const Options& options = {})
      : group_(std::make_shared<const detail::Group>(
            detail::Handle::duplicate(comm, options.timeout), std::vector<int>{})),
        alarm_(std::make_shared<detail::Alarm>(comm, options.timeout)),
        device_(std::move(device)),
        options_(options) {
    // Until the ranks are known to cut messages alike, they do not cut them.
    options_.max_piece_bytes = std::numeric_limits<int>::max();
    detail::require(
        options.max_piece_bytes >= 1 && options.max_piece_bytes <= options_.max_piece_bytes,
        "max_piece_bytes must be from 1 to 2^31 - 1, got ", options.max_piece_bytes);
    detail::gather_calls(
        *this, detail::Call(detail::concat("adopt(check_agreement = ", options.check_agreement,
                                           ", max_piece_bytes = ", options.max_piece_bytes, ')')));
    options_ = options;
  }

  int rank() const { return group_->handle.rank(); }
  int size() const { return group_->handle.size(); }
  const D& device() const { return device_; }
  CommOptions options() const { return {options_.timeout, options_.check_agreement}; }
  detail::RouteCache& routes() const { return *routes_; }

  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_running();
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    if (sends.empty() && receives.empty())
      alarm_->listen();  // How NCCL asks after the other ranks.
    alarm_->throw_if_raised();
    return {group_, alarm_, *pump_, options_.timeout, options_.max_piece_bytes, sends, receives};
  }

  Transport split(int color, int key) const {
    // MPI_Comm_split has no deadline, so the ranks first meet in an exchange that has one.
    const detail::Split split(*this, group_->members, color, key);
    std::optional<detail::Watchdog> watchdog;
    if (alarm_->owns_process)
      watchdog = detail::watch_over("split", group_->in_job(), options_.timeout);
    MPI_Comm part = MPI_COMM_NULL;
    detail::check(MPI_Comm_split(group_->handle.get(), split.group[0], split.rank, &part),
                  "MPI_Comm_split");
    Transport group = *this;
    group.group_ = std::make_shared<const detail::Group>(part, split.group);
    return group;
  }

  void abort(const std::string& reason) const { alarm_->raise(reason); }

  /// For `run`.
  detail::Alarm& alarm() const { return *alarm_; }

 private:
  std::shared_ptr<const detail::Group> group_;
  std::shared_ptr<detail::Alarm> alarm_;
  std::shared_ptr<detail::Pump> pump_ = std::make_shared<detail::Pump>();
  std::shared_ptr<detail::RouteCache> routes_ = std::make_shared<detail::RouteCache>();
  D device_;
  Options options_;
};

}  // namespace tpkit::mpi
