#pragma once

#include <condition_variable>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "control.hpp"

// The state that the stand-ins for the runtime, cuBLASLt and NCCL share. Each of their entry points
// holds its lock, so any host thread can advance any stream, as a GPU would on its own.

namespace tpkit::simulator {

/// An item of a stream.
struct Work {
  std::shared_ptr<Work> previous;
  std::shared_ptr<Work> awaited;  ///< In another stream.
  std::function<bool()> attempt;  ///< False while another rank holds it up.
  bool done = false;
  Index tried_in_pass = 0;
};

/// One launch of a graph: a stream for each lane, and the work at each event.
struct Replay {
  std::vector<CUstream_st*> lanes;
  std::map<Index, std::shared_ptr<Work>> events;
};

/// How many of each lane's nodes come before some point of a capture.
using Progress = std::map<std::size_t, Index>;

/// The streams of a capture are its lanes. The first is the one on which it began.
struct Capture {
  using Node = std::function<void(Replay&)>;

  std::vector<Node> nodes;
  std::vector<CUstream_st*> lanes;  ///< Empty once the capture has ended.
};

}  // namespace tpkit::simulator

struct CUstream_st {  // NOLINT(readability-identifier-naming)
  int gpu;
  std::shared_ptr<tpkit::simulator::Work> last;
  std::shared_ptr<tpkit::simulator::Capture> capture{};
  std::size_t lane = 0;
  tpkit::simulator::Progress progress{};
};

struct CUevent_st {  // NOLINT(readability-identifier-naming)
  int gpu;
  std::shared_ptr<tpkit::simulator::Work> after;
  // If it was recorded in a capture:
  std::shared_ptr<tpkit::simulator::Capture> capture{};
  tpkit::Index number = 0;
  tpkit::simulator::Progress progress{};
};

namespace tpkit::simulator {

struct Allocation {
  std::size_t bytes;
  int gpu;  ///< Or `pinned`.
  bool has_ipc_handle = false;
};

inline constexpr int pinned = -1;

struct Machine {
  std::mutex mutex;
  std::condition_variable changed;
  Settings settings;
  Counters counters;
  /// Like a real fault in a kernel, it fails every later wait.
  std::string fault;
  bool network_cut = false;
  std::map<const std::byte*, Allocation> allocations;
  Index allocated_bytes = 0;
  std::set<cudaStream_t> streams;
  std::map<int, CUstream_st> default_streams;
  std::map<int, std::shared_ptr<Work>> last_nccl_kernel;  ///< By GPU.
  Index pass = 0;

  /// Null unless `handle` is a live stream.
  CUstream_st* find(cudaStream_t handle);

  std::shared_ptr<Work> enqueue(CUstream_st& stream, std::function<bool()> attempt);

  /// Calls `post(stream)` now or, if the stream is being captured, at each launch of the graph.
  static void submit(CUstream_st& stream, const std::function<void(CUstream_st&)>& post);

  /// `submit` for work that waits for no other rank.
  void submit_work(CUstream_st& stream, const std::function<void()>& work);

  /// Runs `work` and what it depends on, as far as other ranks allow. True if it is done.
  bool advance(const std::shared_ptr<Work>& work);

  /// Pinning or freeing memory, and loading a kernel, wait for every GPU of the process, and so for
  /// NCCL kernels that wait for a peer. Where that would hang for good, this reports `call` and
  /// returns.
  void wait_for_all_gpus(std::unique_lock<std::mutex>& lock, const std::string& call);

  /// Whether the bytes lie within one allocation of `gpu`.
  bool holds(int gpu, const void* address, std::size_t bytes) const;

  void report(const std::string& what);
};

void record_in_capture(CUevent_st& event, const CUstream_st& stream);

/// A stream that waits for a captured event joins the capture.
cudaError_t wait_in_capture(CUstream_st& stream, const CUevent_st& event);

Machine& machine();
int& current_gpu();

/// Counted for each thread, so that a test of one rank does not see a watchdog's queries.
Index& host_waits();

/// Prints why a call is refused, since a status code cannot, and returns the status.
template <class Status>
Status refuse(Status status, const std::string& why) {
  std::fprintf(stderr, "simulator: %s\n", why.c_str());
  return status;
}

}  // namespace tpkit::simulator
