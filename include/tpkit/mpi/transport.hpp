#pragma once

#include <array>
#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/mpi/ending.hpp"
#include "tpkit/mpi/request.hpp"

namespace tpkit::mpi {
namespace detail {

/// A hash of the host's name, which is the same on the ranks of one host.
inline Index host_number() {
  std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
  int length = 0;
  check(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
  Fingerprint host;
  host.add(std::string_view(name.data(), to_size(length)));
  return static_cast<Index>(host.value);
}

}  // namespace detail

/// The deadline, checks and sizes of an MPI communicator.
struct Options {
  /// The longest any one wait may take. Ten minutes, unless TPKIT_TIMEOUT gives seconds.
  Seconds timeout = detail::default_timeout();
  /// Whether ranks compare what they called before a collective moves any data. Must be the same on
  /// all ranks. Without the checks, no payload goes through shared memory.
  bool check_agreement = true;
  /// The bytes in a fragment, from 1 to 2^31 - 1. Longer messages are cut into fragments, since MPI
  /// counts in `int`. Must be the same on all ranks.
  Index max_fragment_bytes = Index{1} << 30;
  /// The most shared memory that a rank takes for each communicator whose ranks are all on one
  /// host: 1 MiB, unless TPKIT_SHARED_BYTES gives bytes. Zero turns shared memory off. If ranks
  /// give different values, the smallest is used.
  Index shared_bytes = detail::default_shared_bytes();
};

/// MPI as a communicator for the device `D`. It only moves bytes, as messages or through a host's
/// shared memory, so results match those of any other transport to the bit. Unless MPI was started
/// with MPI_THREAD_MULTIPLE, as `run` does, messages move only while a request's `test` or `wait`
/// runs.
template <Device D>
class Transport {
 public:
  /// The type of device that the rank computes on.
  using Device = D;
  /// An exchange in flight, with `test()` and `wait()`. See `tpkit::Request`.
  using Request = detail::Request;

  /// Adopts the ranks of `comm`, which stays the caller's: tpkit works on duplicates. MPI must be
  /// running, and all ranks of `comm` must call it.
  Transport(MPI_Comm comm, D device, const Options& options = {})
      : group_(std::make_shared<const detail::Group>(
            detail::Handle::duplicate(comm, options.timeout), std::vector<int>{})),
        alarm_(std::make_shared<detail::Alarm>(comm, options.timeout)),
        device_(std::move(device)),
        options_(options) {
    // Do not fragment messages until the ranks have agreed on the fragment size.
    options_.max_fragment_bytes = std::numeric_limits<int>::max();
    detail::require(options.max_fragment_bytes >= 1 &&
                        options.max_fragment_bytes <= options_.max_fragment_bytes,
                    "max_fragment_bytes must be from 1 to 2^31 - 1, got ",
                    options.max_fragment_bytes);
    detail::require(options.shared_bytes >= 0, "shared_bytes cannot be negative, got ",
                    options.shared_bytes);
    detail::Call call(detail::concat("adopt(check_agreement = ", options.check_agreement,
                                     ", max_fragment_bytes = ", options.max_fragment_bytes, ')'));
    call.values = {detail::host_number(), options.shared_bytes};
    for (const detail::Call& rank : detail::gather_calls(*this, call)) {
      hosts_->push_back(rank.values[0]);
      options_.shared_bytes = std::min(options_.shared_bytes, rank.values[1]);
    }
    options_.max_fragment_bytes = options.max_fragment_bytes;
    open_window();
  }

  /// This rank's number, from 0 to `size()` - 1.
  int rank() const { return group_->handle.rank(); }
  /// The number of ranks in the communicator.
  int size() const { return group_->handle.size(); }
  /// The device that this rank computes on.
  const D& device() const { return device_; }
  /// The deadline and checks that the communicator was made with.
  CommOptions options() const { return {options_.timeout, options_.check_agreement}; }
  /// The routes of earlier redistributions, which `redistribute` reuses.
  detail::RouteCache& routes() const { return *routes_; }
  /// The ranks' shared memory. Null unless there are several ranks, all on one host, and all got
  /// the memory.
  SharedWindow* window() const { return window_.get(); }

  /// Starts all the messages, without blocking. Those in a GPU's memory need an MPI that
  /// `is_cuda_aware()`. `tpkit::Communicator` gives the rules.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_running();
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    if (sends.empty() && receives.empty())
      alarm_->listen();  // NCCL polls for failed ranks with an empty exchange.
    alarm_->throw_if_raised();
    if (window_) window_->note(sends, receives);
    return {group_, alarm_, *pump_, options_.timeout, options_.max_fragment_bytes, sends, receives};
  }

  /// A communicator of the ranks that give this rank's `color`, ordered by `key`. All ranks must
  /// call it.
  Transport split(int color, int key) const {
    // MPI_Comm_split has no deadline, so the ranks first synchronise in an exchange that has one.
    const detail::Split split(*this, group_->members, color, key);
    std::optional<detail::Watchdog> watchdog;
    if (alarm_->owns_process)
      watchdog = detail::watch_over("split", group_->in_job(), options_.timeout);
    MPI_Comm part = MPI_COMM_NULL;
    detail::check(MPI_Comm_split(group_->handle.get(), split.group[0], split.rank, &part),
                  "MPI_Comm_split");
    Transport group = *this;
    group.group_ = std::make_shared<const detail::Group>(part, split.group);
    watchdog.reset();
    group.open_window();
    return group;
  }

  /// Makes the waits of all the job's ranks throw a PeerError that quotes `reason`.
  void abort(const std::string& reason) const { alarm_->raise(reason); }

  /// The channel that reports that a rank has failed or returned. Only `run` needs it.
  detail::Alarm& alarm() const { return *alarm_; }

 private:
  /// All ranks must call it. They all end up with a window, or none does.
  void open_window() {
    window_.reset();
    const auto is_here = [&](int member) {
      return detail::at(*hosts_, member) == detail::at(*hosts_, group_->in_job());
    };
    if (!std::ranges::all_of(group_->members, is_here)) return;
    const auto check = [alarm = alarm_] {
      detail::require_running();
      alarm->throw_if_raised();
    };
    window_ = detail::HostWindow::open(*this, group_->members, options_.shared_bytes,
                                       {[alarm = alarm_] { alarm->listen(); }, check});
  }

  std::shared_ptr<const detail::Group> group_;
  std::shared_ptr<detail::Alarm> alarm_;
  std::shared_ptr<detail::Pump> pump_ = std::make_shared<detail::Pump>();
  std::shared_ptr<detail::RouteCache> routes_ = std::make_shared<detail::RouteCache>();
  // The `host_number` of each of the job's ranks.
  std::shared_ptr<std::vector<Index>> hosts_ = std::make_shared<std::vector<Index>>();
  std::shared_ptr<detail::HostWindow> window_;
  D device_;
  Options options_;
};

}  // namespace tpkit::mpi
