// The NCCL calls that tpkit makes, for ranks that are threads. Nothing is buffered: a send ends
// only once its receive has started, and a non-blocking call takes effect only once it is polled.
// The first message between two ranks holds up the host until both have posted it.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <tuple>
#include <vector>

#include <nccl.h>

#include "tpkit/core/scalars.hpp"

#include "machine.hpp"

using namespace tpkit;
using namespace tpkit::simulator;

namespace {

/// One rank's part in a message or a collective.
struct End {
  const std::byte* from;
  std::byte* to;
  std::size_t count;
  ncclDataType_t type;
  std::shared_ptr<Work> started{};  ///< Null until its group has been launched.
  std::shared_ptr<const bool> aborted{};
  bool captured = false;
};

enum class Kind : std::uint8_t { message, all_gather, reduce_scatter, all_reduce };

/// A message (sender, then receiver) or a collective (by rank), which runs once all ends are there.
struct Meeting {
  Kind kind;
  std::map<int, End> ends{};
  std::size_t expected = 0;
  bool done = false;
};

struct Split {
  int color;
  int key;
  int rank;
};

struct World {
  int size = 0;
  std::map<int, int> gpus;  ///< Of the ranks that have joined.
  /// By sender and receiver, or `everyone`, and by how many such came before.
  std::map<std::tuple<int, int, Index>, std::shared_ptr<Meeting>> meetings;
  std::set<std::tuple<int, int, int>> connecting;  ///< Sender, receiver, and which of them asks.
  std::map<Index, std::vector<Split>> splits;
  std::map<std::pair<Index, int>, std::shared_ptr<World>> parts;
};

constexpr int everyone = -1;

struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  Kind kind;
  int sender;
  int receiver;
  End end;
};

std::map<std::string, std::shared_ptr<World>> worlds;
thread_local int group_depth = 0;
thread_local std::vector<Call> group_calls;
thread_local bool group_aborts = false;
thread_local std::string last_error;

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<World> world;
  int rank;
  int gpu;
  bool blocking;
  /// The rest of a call that answered ncclInProgress. It gives that until it has finished.
  std::function<ncclResult_t()> unfinished{};
  ncclResult_t error = ncclSuccess;
  std::map<std::pair<int, int>, Index> posted{};
  Index splits = 0;
  std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
  std::shared_ptr<Work> last{};
  std::shared_ptr<int> graphs = std::make_shared<int>();  ///< Shared by each captured group.
};

namespace {

using Lock = std::unique_lock<std::mutex>;

ncclResult_t reject(ncclResult_t status, const std::string& why) {
  last_error = why;
  return status;
}

ncclResult_t poll(ncclComm& comm) {
  if (comm.unfinished) {
    comm.error = comm.unfinished();
    if (comm.error != ncclInProgress) comm.unfinished = {};
  }
  return machine().network_cut ? reject(ncclRemoteError, "the network is cut") : comm.error;
}

ncclResult_t begin(Lock& lock, ncclComm& comm, std::function<ncclResult_t()> rest) {
  if (comm.unfinished) return reject(ncclInvalidUsage, "the previous call is still in progress");
  comm.unfinished = std::move(rest);
  machine().changed.notify_all();
  if (!comm.blocking) return ncclInProgress;
  while (poll(comm) == ncclInProgress) machine().changed.wait(lock);
  return comm.error;
}

std::size_t size_of(ncclDataType_t type) {
  return type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 2;
}

/// Rounds after every rank, as a ring does.
template <class T>
void sum(const Meeting& meeting, std::byte* to, std::size_t first, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    T total(0.0F);
    for (const auto& [rank, end] : meeting.ends) {
      total = T(total + detail::load<T>(end.from + (first + i) * sizeof(T)));
    }
    std::memcpy(to + i * sizeof(T), &total, sizeof(T));
  }
}

void carry_out(const Meeting& meeting) {
  const End& first = meeting.ends.begin()->second;
  const std::size_t bytes = first.count * size_of(first.type);
  for (const auto& [rank, end] : meeting.ends) {
    if (end.captured != first.captured)
      return machine().report("only one end of an NCCL operation is in a graph");
    if (end.count != first.count || end.type != first.type) {
      return machine().report(
          "the ends of an NCCL operation disagree: " + std::to_string(first.count) +
          " elements against " + std::to_string(end.count));
    }
  }
  for (const auto& [rank, end] : meeting.ends) {
    const auto place = static_cast<std::size_t>(rank);
    if (meeting.kind == Kind::message) {
      if (rank == 1) std::memcpy(end.to, first.from, bytes);
    } else if (meeting.kind == Kind::all_gather) {
      for (const auto& [other, theirs] : meeting.ends)
        std::memcpy(theirs.to + place * bytes, end.from, bytes);
    } else {
      const auto add = end.type == ncclFloat32    ? sum<float>
                       : end.type == ncclBfloat16 ? sum<BFloat16>
                                                  : sum<Float16>;
      add(meeting, end.to, meeting.kind == Kind::reduce_scatter ? place * end.count : 0, end.count);
    }
  }
}

bool try_to_finish(Meeting& meeting) {
  if (meeting.done) return true;
  bool all_here = meeting.ends.size() == meeting.expected;
  for (const auto& [rank, end] : meeting.ends) {
    all_here = !*end.aborted && machine().advance(end.started) && all_here;
  }
  if (!all_here || machine().network_cut) return false;
  if (!std::exchange(meeting.done, true)) carry_out(meeting);
  return true;
}

bool connect(const ncclComm& comm, const std::vector<Call>& calls) {
  bool connected = true;
  for (const Call& call : calls) {
    if (call.kind != Kind::message) continue;
    auto& asked = comm.world->connecting;
    if (asked.emplace(call.sender, call.receiver, comm.rank).second) machine().changed.notify_all();
    const int peer = call.sender + call.receiver - comm.rank;
    connected = connected && asked.contains({call.sender, call.receiver, peer});
  }
  return connected;
}

bool comes_after(const std::shared_ptr<Work>& work, const Work* earlier) {
  std::set<const Work*> seen;
  for (std::vector<const Work*> open{work.get()}; !open.empty();) {
    const Work* next = open.back();
    open.pop_back();
    if (next == earlier) return true;
    if (next != nullptr && seen.insert(next).second)
      open.insert(open.end(), {next->awaited.get(), next->previous.get()});
  }
  return false;
}

/// Puts a group into its stream as two items: its start, which its peers wait for, and its end.
void post(ncclComm& comm, const std::vector<Call>& calls, CUstream_st& stream, bool captured) {
  const std::shared_ptr<Work> started = machine().enqueue(stream, {});
  started->awaited = comm.last;  // A communicator does one thing at a time, whatever the streams.
  // A GPU need not run two such kernels side by side, and two GPUs may start different ones.
  std::shared_ptr<Work>& latest = machine().last_nccl_kernel[comm.gpu];
  if (latest && !latest->done && !comes_after(started, latest.get()))
    machine().report("two NCCL communicators have kernels on one GPU in no fixed order");
  std::vector<std::shared_ptr<Meeting>> meetings;
  for (const Call& call : calls) {
    const std::tuple key{call.sender, call.receiver, comm.posted[{call.sender, call.receiver}]++};
    std::shared_ptr<Meeting>& meeting = comm.world->meetings[key];
    const bool message = call.kind == Kind::message;
    if (!meeting)
      meeting = std::make_shared<Meeting>(
          Meeting{call.kind, {}, message ? 2 : detail::to_size(comm.world->size)});
    if (meeting->kind != call.kind) machine().report("ranks called different NCCL collectives");
    End& end = meeting->ends[message ? int{call.receiver == comm.rank} : comm.rank] = call.end;
    end.started = started;
    end.aborted = comm.aborted;
    end.captured = captured;
    meetings.push_back(meeting);
    if (meeting->ends.size() == meeting->expected) comm.world->meetings.erase(key);
  }
  latest = comm.last = machine().enqueue(stream, [meetings, aborted = comm.aborted] {
    bool finished = true;
    for (const auto& meeting : meetings)
      finished = (*aborted || try_to_finish(*meeting)) && finished;
    return finished;
  });
}

ncclResult_t launch(ncclComm& comm, const std::vector<Call>& calls) {
  CUstream_st* stream = machine().find(calls[0].stream);
  if (stream == nullptr || stream->gpu != comm.gpu) return reject(ncclInvalidArgument, "wrong GPU");
  if (!connect(comm, calls)) return ncclInProgress;
  ++machine().counters.nccl_groups;
  Machine::submit(*stream, [&comm, calls, aborted = comm.aborted,
                            graphs = stream->capture ? comm.graphs : nullptr](CUstream_st& on) {
    if (!*aborted) post(comm, calls, on, graphs != nullptr);
  });
  return ncclSuccess;
}

/// NCCL frees a communicator only once all graphs with its kernels are gone.
void destroy(Lock& lock, ncclComm_t comm) {
  *comm->aborted = true;
  const std::weak_ptr<int> graphs = comm->graphs;
  delete comm;
  machine().changed.notify_all();
  const std::chrono::duration<double> patience(machine().settings.patience);
  if (!machine().changed.wait_for(lock, patience, [&] { return graphs.expired(); }))
    machine().report("the end of an NCCL communicator waits for a graph");
}

ncclResult_t add(const Call& call, std::size_t from_count, std::size_t to_count) {
  {
    const Lock lock(machine().mutex);
    const ncclComm& comm = *call.comm;
    const auto holds = [&](const void* data, std::size_t count) {
      return count == 0 || machine().holds(comm.gpu, data, count * size_of(call.end.type));
    };
    if (comm.unfinished) return reject(ncclInvalidUsage, "the previous call is still in progress");
    if (call.kind == Kind::message &&
        (std::min(call.sender, call.receiver) < 0 || call.sender == call.receiver ||
         std::max(call.sender, call.receiver) >= comm.world->size)) {
      return reject(ncclInvalidArgument, "no such peer");
    }
    if (!holds(call.end.from, from_count) || !holds(call.end.to, to_count)) {
      return reject(ncclInvalidArgument, "a buffer is not in the memory of this rank's GPU");
    }
    if (!group_calls.empty() &&
        (group_calls[0].comm != call.comm || group_calls[0].stream != call.stream)) {
      return reject(ncclInvalidUsage, "only groups on one communicator and stream are simulated");
    }
  }
  ncclGroupStart();
  group_calls.push_back(call);
  return ncclGroupEnd();
}

ncclResult_t collective(Kind kind, const void* from, void* to, std::size_t count,
                        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return reject(ncclInvalidArgument, "only sums are simulated");
  const std::size_t all = count * detail::to_size(comm->world->size);
  const End end{static_cast<const std::byte*>(from), static_cast<std::byte*>(to), count, type};
  const ncclResult_t status =
      add({comm, stream, kind, everyone, everyone, end}, kind == Kind::reduce_scatter ? all : count,
          kind == Kind::all_gather ? all : count);
  const Lock lock(machine().mutex);
  ++machine().counters.nccl_collectives;
  return status;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Lock lock(machine().mutex);
  const std::string name = "world " + std::to_string(worlds.size());
  worlds[name] = std::make_shared<World>();
  *id = {};
  name.copy(id->internal, name.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Lock lock(machine().mutex);
  const auto found = worlds.find(std::string(id.internal, strnlen(id.internal, sizeof(id))));
  if (found == worlds.end()) return reject(ncclInvalidArgument, "the id is not from this process");
  const std::shared_ptr<World> world = found->second;
  if (rank < 0 || rank >= ranks || (world->size != 0 && world->size != ranks) ||
      !world->gpus.emplace(rank, current_gpu()).second) {
    return reject(ncclInvalidArgument, "ranks disagree on who is who");
  }
  world->size = ranks;
  const char* setting = std::getenv("NCCL_COMM_BLOCKING");
  const bool blocking =
      setting != nullptr ? *setting == '1' : config == nullptr || config->blocking != 0;
  *comm = new ncclComm{world, rank, current_gpu(), blocking};
  return begin(lock, **comm, [world] {
    if (std::ssize(world->gpus) < world->size) return ncclInProgress;
    std::set<int> gpus;
    for (const auto& [member, gpu] : world->gpus) gpus.insert(gpu);
    return gpus.size() == world->gpus.size() ? ncclSuccess
                                             : reject(ncclInvalidUsage, "two ranks are on one GPU");
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  Lock lock(machine().mutex);
  const Index round = comm->splits++;
  comm->world->splits[round].push_back({color, key, comm->rank});
  *part = nullptr;
  return begin(lock, *comm, [=] {
    const std::vector<Split>& all = comm->world->splits[round];
    if (std::ssize(all) < comm->world->size) return ncclInProgress;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    ++machine().counters.nccl_communicators;
    std::shared_ptr<World>& world = comm->world->parts[{round, color}];
    if (!world) world = std::make_shared<World>();
    world->size = static_cast<int>(std::ranges::count(all, color, &Split::color));
    const auto rank = std::ranges::count_if(all, [&](const Split& other) {
      return other.color == color && std::pair(other.key, other.rank) < std::pair(key, comm->rank);
    });
    *part = new ncclComm{world, static_cast<int>(rank), comm->gpu, comm->blocking};
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  const Lock lock(machine().mutex);
  *status = poll(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  const Lock lock(machine().mutex);
  *count = comm->world->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = comm->rank, ncclSuccess;
}
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return *gpu = comm->gpu, ncclSuccess; }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Lock lock(machine().mutex);
  return begin(lock, *comm, [comm] {
    ++machine().pass;
    return machine().advance(comm->last) ? ncclSuccess : ncclInProgress;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Lock lock(machine().mutex);
  ++machine().pass;
  if (!machine().advance(comm->last)) machine().report("an NCCL send or receive was never matched");
  destroy(lock, comm);
  machine().wait_for_all_gpus(lock, "ncclCommDestroy");
  return ncclSuccess;
}

/// Its kernels end with their work undone. Its peers are not told, as within one host they are not.
/// Its memory is freed when the group ends.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    Lock lock(machine().mutex);
    destroy(lock, comm);
  }
  ncclGroupStart();
  group_aborts = true;
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() { return ++group_depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return reject(ncclInvalidUsage, "no group is open");
  if (--group_depth > 0) return ncclSuccess;
  Lock lock(machine().mutex);
  if (std::exchange(group_aborts, false)) machine().wait_for_all_gpus(lock, "ncclCommAbort");
  if (group_calls.empty()) return ncclSuccess;
  ncclComm& comm = *group_calls[0].comm;
  machine().counters.nccl_threads += comm.blocking ? 0 : 1;
  return begin(lock, comm,
               [&comm, calls = std::exchange(group_calls, {})] { return launch(comm, calls); });
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const End end{static_cast<const std::byte*>(from), nullptr, count, type};
  return add({comm, stream, Kind::message, comm->rank, peer, end}, count, 0);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const End end{nullptr, static_cast<std::byte*>(to), count, type};
  return add({comm, stream, Kind::message, peer, comm->rank, end}, 0, count);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(Kind::all_gather, from, to, count, type, ncclSum, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(Kind::reduce_scatter, from, to, count, type, op, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(Kind::all_reduce, from, to, count, type, op, comm, stream);
}

// NOLINTEND(readability-identifier-naming)
