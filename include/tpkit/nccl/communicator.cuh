#pragma once

#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/comm/split.hpp"
#include "tpkit/cuda/staged_communicator.cuh"
#include "tpkit/nccl/first_calls.hpp"
#include "tpkit/nccl/native.hpp"
#include "tpkit/nccl/rendezvous.hpp"
#include "tpkit/nccl/session.hpp"

namespace tpkit::nccl {

/// The deadline, checks and choice of collectives of an NCCL communicator.
struct Options {
  /// The longest that an exchange may take, from when it is queued. Ten minutes, unless
  /// TPKIT_TIMEOUT gives seconds.
  Seconds timeout = detail::default_timeout();
  /// Whether ranks compare what they called before every collective, which makes the host wait for
  /// the GPU each time. By default they compare only a call that they have not made before. Must be
  /// the same on all ranks.
  bool check_agreement = false;
  /// Whether all-gathers, reduce-scatters and all-reduces of even shares use NCCL's own
  /// collectives. NCCL rounds its sums at each hop, so results then differ slightly from other
  /// transports'.
  bool native_collectives = false;
  /// How much host memory is pinned at the start. If ranks are threads of one process, pinning more
  /// could deadlock them, so a copy that finds no room there waits for the GPU instead.
  Index pinned_bytes = Index{64} << 20;
};

class Communicator;

namespace detail {
inline Session& session_of(const Communicator& comm);
}

/// Ranks with one GPU each. An exchange is one group of sends and receives on a second
/// stream, so that it overlaps with the device's work and the host never waits for it.
///
/// A GPU's exchanges run in the order they were posted, whichever communicator they are on, and the
/// first between two ranks waits until both have posted it. A failure surfaces at the next
/// `exchange`, `test`, `wait` or download.
class Communicator {
  struct Group;
  using Bypass = AnyCommunicator<cuda::Device>;

 public:
  /// The type of device that the rank computes on.
  using Device = cuda::Device;

  /// An exchange in flight on the GPU's second stream. See `tpkit::Request`.
  class Request {
   public:
    /// Takes over the other request's exchange.
    Request(Request&&) noexcept = default;
    /// Takes over the exchange of `other`. This request's own is dropped, but still takes place.
    Request& operator=(Request other) noexcept {
      std::swap(flight_, other.flight_);
      return *this;
    }

    /// Whether the exchange is complete. It does not wait for other ranks, and throws a CommError
    /// on failure.
    bool test() {
      if (!flight_) return true;
      flight_->group->device.queue()->note_host_wait();
      const std::optional<detail::Event>& end = flight_->done;
      auto& aside = flight_->aside;
      const bool done = aside ? aside->test() : !end || end->reached();
      flight_->group->session->require_healthy();
      if (done) wait();
      return done;
    }

    /// Makes later work on the device's stream wait for the exchange. The host itself waits only
    /// for messages that arrive in host memory, and for an `exchange_aside`.
    void wait() {
      if (!flight_) return;
      const Group& group = *flight_->group;
      group.session->require_not_failed();
      flight_->wait_aside();
      flight_->join();
      for (const auto& [host, staged] : flight_->to_host)
        host_copy(host, group.device.download(staged));
      flight_.reset();
    }

    /// Waits as `wait` does, and names `call` if the deadline passes, even after this has returned.
    /// Only the library's collectives need it.
    void wait_in(const detail::Call& call) {
      if (!flight_) return;
      if (!flight_->aside)
        flight_->group->session->name(flight_->group->channel, flight_->number, call);
      flight_->wait_aside(&call);
      wait();
    }

   private:
    friend Communicator;

    struct Flight {
      std::shared_ptr<Group> group;
      std::vector<Tensor> buffers{};
      std::vector<std::pair<Tensor, Tensor>> to_host{};
      std::optional<detail::Event> done{};
      Index number = 0;  // The exchange's number among the channel's operations.
      std::optional<Bypass::Request> aside{};
      std::set<int> aside_peers{};  // By their rank in the job.

      /// A peer that has returned may be blocked in its clean-up by this rank's kernels. The host
      /// communicator then does not know of the return yet, so poll the session too.
      void wait_aside(const detail::Call* call = nullptr) {
        if (!aside) return;
        const Seconds timeout = group->options.timeout;
        const auto deadline = detail::deadline_after(timeout);
        detail::poll_until([&] {
          if (aside->test()) return true;
          group->session->require_peers_alive();
          if (detail::Clock::now() < deadline) return false;
          detail::fail_timeout(group->channel.in_job(), timeout, aside_peers,
                               call ? call->description() : "");
        });
        aside->wait();
        aside.reset();
      }

      void join() {
        if (done) done->precede(group->device.queue()->stream());
        done.reset();
      }

      /// The pool reuses a freed buffer at once, so later work must wait even for a dropped
      /// exchange.
      ~Flight() {
        detail::ignoring_errors([&] { join(); });
      }
    };

    explicit Request(const std::shared_ptr<Group>& group) : flight_(new Flight{group}) {}

    std::unique_ptr<Flight> flight_;
  };

  /// Starts NCCL among the ranks of `host`, which is any communicator that carries host messages,
  /// such as MPI or threads. All ranks of `host` must call it. `host` is kept, to tell the ranks
  /// when one of them fails or returns, to ask who is missing when a deadline passes, and to carry
  /// `exchange_aside`.
  template <tpkit::Communicator Host>
  Communicator(const Host& host, const Device& device, const Options& options = {})
      : Communicator(device, options, detail::Lifeline(host)) {
    if (detail::open_memory_to_threads(host, device.gpu())) device.queue()->share_process(true);
    group_->bypass = cuda::StagedCommunicator(host.split(0, 0), device);
    join(detail::shared_id(host), host.rank(), host.size());
  }

  /// Starts NCCL with no other library, meeting through a file. `rendezvous` is a path that all
  /// ranks see and that does not exist yet; the file is gone again afterwards. All ranks must call
  /// it.
  Communicator(const Placement& place, const std::filesystem::path& rendezvous,
               const Device& device, const Options& options = {})
      : Communicator(device, options, std::nullopt) {
    const detail::Rendezvous meeting(rendezvous, place.rank, options.timeout);
    const bool had_threads = device.queue()->shares_process();
    device.queue()->share_process(true);  // Until the ranks have told each other.
    join(meeting.id(), place.rank, place.ranks);
    device.queue()->share_process(detail::open_memory_to_threads(*this, device.gpu()) ||
                                  had_threads);
  }

  /// Wraps the caller's NCCL communicator `handle`, which must be on the GPU of `device` and
  /// outlive the result. The handle stays the caller's to destroy, except that after a CommError or
  /// `abort` it has been aborted. Deadlines cover calls into NCCL only if the handle was made
  /// non-blocking.
  static Communicator adopt(ncclComm_t handle, const Device& device, const Options& options = {}) {
    int gpu = -1;
    detail::check(ncclCommCuDevice(handle, &gpu), "ncclCommCuDevice");
    detail::require(gpu == device.gpu(), "the NCCL communicator is on GPU ", gpu,
                    " but the device is GPU ", device.gpu());
    Communicator comm(device, options, std::nullopt);
    comm.group_->owned = false;
    device.queue()->share_process(true);  // There is no telling.
    detail::Channel& channel = comm.group_->channel;
    comm.group_->session->submit(channel, "adopt", [&] { channel.handle = handle; });
    comm.group_->session->submit(channel, "adopt", [&] {
      int ranks = 0;
      detail::check(ncclCommCount(handle, &ranks), "ncclCommCount");
      channel.members = detail::all_ranks(ranks);
      detail::check(ncclCommUserRank(handle, &channel.rank), "ncclCommUserRank");
    });
    return comm;
  }

  /// This rank's number, from 0 to `size()` - 1.
  int rank() const { return group_->channel.rank; }
  /// The number of ranks in the communicator.
  int size() const { return static_cast<int>(group_->channel.members.size()); }
  /// The GPU that this rank computes on.
  const Device& device() const { return group_->device; }
  /// The deadline and checks that the communicator was made with.
  CommOptions options() const {
    const Options& given = group_->options;
    return {given.timeout, given.check_agreement, !given.check_agreement, &group_->first_calls};
  }
  /// The routes of earlier redistributions, which `redistribute` reuses.
  tpkit::detail::RouteCache& routes() const { return *routes_; }

  /// Queues all the messages as one NCCL group, after the device's work so far. The request keeps
  /// their tensors alive. `tpkit::Communicator` gives the rules.
  Request exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    detail::require_messages(sends, rank(), size());
    detail::require_messages(receives, rank(), size());
    Request request(group_);
    std::vector<Tensor>& buffers = request.flight_->buffers;
    std::vector<int> to;
    std::vector<int> from;
    for (const auto& [peer, data] : sends) {
      buffers.push_back(data.memory() == Memory::host ? upload(device(), data) : data);
      to.push_back(peer);
    }
    for (const auto& [peer, data] : receives) {
      buffers.push_back(data.memory() == Memory::host ? device().empty(data.shape(), data.dtype())
                                                      : data);
      if (data.memory() == Memory::host)
        request.flight_->to_host.emplace_back(data, buffers.back());
      from.push_back(peer);
    }
    if (buffers.empty()) {
      group_->session->require_not_failed();
      request.flight_.reset();
      return request;
    }
    request.flight_->done = post(to, from, [&](ncclComm_t comm, cudaStream_t stream) {
      const Tensor* buffer = buffers.data();
      for (const Message& send : sends) {
        const std::size_t bytes = detail::to_size(buffer->bytes());
        detail::check(ncclSend(buffer++->address(), bytes, ncclUint8, send.peer, comm, stream),
                      "ncclSend");
      }
      for (const Message& receive : receives) {
        const std::size_t bytes = detail::to_size(buffer->bytes());
        detail::check(ncclRecv(buffer++->address(), bytes, ncclUint8, receive.peer, comm, stream),
                      "ncclRecv");
      }
    });
    if (!device().queue()->capturing()) request.flight_->number = group_->channel.tracked;
    return request;
  }

  /// Starts the messages through the host communicator and pinned memory, since an NCCL send holds
  /// up every later receive. With no host communicator it calls `exchange`. See
  /// `BypassingCommunicator`.
  Request exchange_aside(std::span<const Message> sends, std::span<const Message> receives) const {
    const std::optional<Bypass>& bypass = group_->bypass;
    if (!bypass) return exchange(sends, receives);
    device().queue()->note_host_wait();
    group_->session->require_not_failed();
    Request request(group_);
    request.flight_->aside = bypass->exchange(sends, receives);
    for (const auto messages : {sends, receives}) {
      for (const Message& message : messages)
        request.flight_->aside_peers.insert(detail::at(group_->channel.members, message.peer));
    }
    return request;
  }

  /// The result of `move` by one of NCCL's own collectives, or an absent tensor if none fits or
  /// `Options::native_collectives` is off. `redistribute` tries it first. All ranks must call it.
  Tensor native(const Move& move, Reduction reduction) const {
    if (!group_->options.native_collectives) return {};
    const auto collective = detail::NativeCollective::of(move, reduction, size());
    if (!collective) return {};
    detail::require_on(device(), move.local, "the input of a collective");
    detail::require_shape(move.local, move.from.local_shape(rank()), "the input of a collective");
    const detail::Call call = detail::describe_moves("a native collective", {&move, 1}, reduction);
    detail::check_agreement(*this, call);
    const Tensor in = contiguous(device(), move.local);
    Tensor out = device().empty(move.to.local_shape(rank()), in.dtype());
    std::vector<int> peers = detail::all_ranks(size());
    std::erase(peers, rank());
    post(peers, peers, [&](ncclComm_t comm, cudaStream_t stream) {
      detail::check(collective->post(out, in, comm, stream), "an NCCL collective");
    }).precede(device().queue()->stream());
    if (!device().queue()->capturing())
      group_->session->name(group_->channel, group_->channel.tracked, call);
    return out;
  }

  /// A communicator of the ranks that give this rank's `color`, which cannot be negative, ordered
  /// by `key`. All ranks must call it. NCCL's own communicator outlives the result, and serves the
  /// next split that has the same members.
  Communicator split(int color, int key) const {
    detail::require(color >= 0, "a color cannot be negative, got ", color);
    const detail::Split split(*this, group_->channel.members, color, key);
    detail::Session& session = *group_->session;
    const std::uint64_t closed = closed_on_all(split.group);
    Communicator part(
        std::make_shared<Group>(group_->device, group_->options, group_->session,
                                closed > 0 ? &session.reopen(split.group, closed) : nullptr));
    if (const auto& bypass = group_->bypass) part.group_->bypass = bypass->split(color, key);
    // NCCL may write the new handle from its own thread, until the parent's call completes.
    ncclComm_t made = nullptr;
    session.submit(group_->channel, "split", [&] {
      detail::check(ncclCommSplit(group_->channel.handle, closed > 0 ? NCCL_SPLIT_NOCOLOR : color,
                                  key, &made, nullptr),
                    "ncclCommSplit");
    });
    if (closed > 0) return part;
    session.submit(part.group_->channel, "split", [&] {
      part.group_->channel.handle = made;
      part.group_->channel.rank = split.rank;
      part.group_->channel.members = split.group;
    });
    return part;
  }

  /// Aborts all of this rank's NCCL communicators. Other ranks hear `reason` if they started from a
  /// host communicator. If not, they fail when NCCL notices the broken connection, or at their
  /// deadline.
  void abort(const std::string& reason) const {
    group_->session->abort(group_->channel.in_job(), reason);
  }

 private:
  struct Group {
    Group(Device on, const Options& given, std::shared_ptr<detail::Session> of_rank,
          detail::Channel* reopened = nullptr)
        : device(std::move(on)),
          options(given),
          session(std::move(of_rank)),
          stream(device.queue()->exchange_stream()),
          channel(reopened != nullptr ? *reopened : session->open()) {}
    Group(const Group&) = delete;
    Group& operator=(const Group&) = delete;
    ~Group() { session->close(channel, owned, std::uncaught_exceptions() > exceptions_at_start); }

    Device device;
    Options options;
    std::shared_ptr<detail::Session> session;
    detail::Stream stream;
    detail::Channel& channel;
    std::optional<Bypass> bypass;
    detail::FirstCalls first_calls;
    bool owned = true;
    int exceptions_at_start = std::uncaught_exceptions();
  };

  friend detail::Session& detail::session_of(const Communicator& comm);

  explicit Communicator(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  Communicator(const Device& device, const Options& options,
               std::optional<detail::Lifeline> lifeline)
      : group_(std::make_shared<Group>(device, options,
                                       std::make_shared<detail::Session>(
                                           device.queue(), options.timeout, std::move(lifeline)))) {
    device.queue()->watch(group_->session);
    // Later, either could wait for a kernel that waits for this rank.
    const detail::UsingGpu current(device.gpu());
    device.queue()->reserve_pinned(options.pinned_bytes);
    cuda::detail::load_kernels();
  }

  void join(const ncclUniqueId& id, int rank, int ranks) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // Only a non-blocking call can time out. That costs a thread for each exchange, which the
    // variable NCCL_COMM_BLOCKING=1 saves.
    config.blocking = 0;
    detail::Channel& channel = group_->channel;
    group_->session->submit(channel, "start-up", [&] {
      channel.rank = rank;
      channel.members = detail::all_ranks(ranks);
      detail::check(ncclCommInitRankConfig(&channel.handle, ranks, id, rank, &config),
                    "starting NCCL");
    });
  }

  /// The `closed_channels` that all of `members` have in common. All ranks must call it.
  std::uint64_t closed_on_all(const std::vector<int>& members) const {
    std::uint64_t closed = group_->session->closed_channels(members);
    detail::Call call("split");
    call.values[0] = static_cast<Index>(closed);
    const std::vector<detail::Call> calls = detail::gather_calls(*this, call);
    for (int peer = 0; peer < size(); ++peer) {
      if (std::ranges::count(members, detail::at(group_->channel.members, peer)) > 0)
        closed &= static_cast<std::uint64_t>(detail::at(calls, peer).values[0]);
    }
    return closed;
  }

  /// Queues `calls(comm, stream)` on the side stream, after the device's work so far. They send to
  /// the ranks `to` and receive from the ranks `from`.
  template <class Calls>
  detail::Event post(const std::vector<int>& to, const std::vector<int>& from, Calls calls) const {
    Group& group = *group_;
    detail::Event(device().queue()->stream()).precede(group.stream);
    cuda::detail::Graph* const graph = device().queue()->capturing();
    detail::Tally awaited = graph ? detail::Tally() : group.session->count(group.channel, to, from);
    const auto as_group = [&] {
      detail::grouped([&] { calls(group.channel.handle, group.stream.get()); });
    };
    group.session->submit(group.channel, /*what*/ {}, as_group, awaited);
    detail::Event done(group.stream);
    if (graph == nullptr) {
      group.session->track(group.channel, done, std::move(awaited));
      return done;
    }
    // The session drops the graph before it ends.
    graph->add_exchange(
        group.session.get(), [session = group.session.get(), channel = &group.channel, to,
                              from](const detail::Event& end) {
          session->track(*channel, end, session->count(*channel, to, from));
          session->name(*channel, channel->tracked, detail::Call("the replay of a graph"));
        });
    return done;
  }

  std::shared_ptr<Group> group_;
  std::shared_ptr<tpkit::detail::RouteCache> routes_ =
      std::make_shared<tpkit::detail::RouteCache>();
};

inline detail::Session& detail::session_of(const Communicator& comm) {
  return *comm.group_->session;
}

static_assert(BypassingCommunicator<Communicator>);

}  // namespace tpkit::nccl
