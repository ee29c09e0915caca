// Stream capture and graphs. A graph is the calls that were captured, which each launch makes
// again.

#include <deque>
#include <utility>

#include <cuda_runtime_api.h>

#include "machine.hpp"

using namespace tpkit::simulator;

// NOLINTBEGIN(readability-identifier-naming)
struct CUgraph_st {
  std::vector<Capture::Node> nodes;
  std::size_t lanes;
  int gpu;
};

struct CUgraphExec_st : CUgraph_st {};
// NOLINTEND(readability-identifier-naming)

namespace {

void join(CUstream_st& stream, const std::shared_ptr<Capture>& capture) {
  stream.capture = capture;
  stream.lane = capture->lanes.size();
  stream.progress = {};
  capture->lanes.push_back(&stream);
}

}  // namespace

void tpkit::simulator::record_in_capture(CUevent_st& event, const CUstream_st& stream) {
  event = {stream.gpu, {}, stream.capture, std::ssize(stream.capture->nodes), stream.progress};
  stream.capture->nodes.emplace_back([number = event.number, lane = stream.lane](Replay& replay) {
    replay.events[number] = replay.lanes[lane]->last;
  });
}

cudaError_t tpkit::simulator::wait_in_capture(CUstream_st& stream, const CUevent_st& event) {
  if (!event.capture || event.capture->lanes.empty() ||
      (stream.capture && stream.capture != event.capture))
    return refuse(cudaErrorStreamCaptureIsolation, "a wait crosses the border of a capture");
  if (!stream.capture) join(stream, event.capture);
  for (const auto& [lane, count] : event.progress)
    stream.progress[lane] = std::max(stream.progress[lane], count);
  stream.capture->nodes.emplace_back([number = event.number, lane = stream.lane](Replay& replay) {
    machine().enqueue(*replay.lanes[lane], {})->awaited = replay.events.at(number);
  });
  return cudaSuccess;
}

// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const std::lock_guard lock(machine().mutex);
  if (handle == nullptr || machine().find(handle) == nullptr || handle->capture)
    return refuse(cudaErrorStreamCaptureUnsupported, "this stream cannot be captured");
  if (mode != cudaStreamCaptureModeRelaxed)
    return refuse(cudaErrorNotSupported, "only a relaxed capture is simulated");
  join(*handle, std::make_shared<Capture>());
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const std::lock_guard lock(machine().mutex);
  *graph = nullptr;
  const std::shared_ptr<Capture> capture = handle->capture;
  if (!capture || handle->lane != 0)
    return refuse(cudaErrorStreamCaptureUnmatched, "no capture began on this stream");
  CUgraph_st made{std::exchange(capture->nodes, {}), capture->lanes.size(), handle->gpu};
  bool joined = true;
  for (CUstream_st* lane : std::exchange(capture->lanes, {})) {
    joined = joined && handle->progress[lane->lane] == lane->progress[lane->lane];
    lane->capture = {};
  }
  if (!joined)
    return refuse(cudaErrorStreamCaptureUnjoined, "a stream has not joined the capture's first");
  ++machine().counters.captures;
  *graph = new CUgraph_st(std::move(made));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  const std::lock_guard lock(machine().mutex);
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  const std::lock_guard lock(machine().mutex);
  delete executable;
  machine().changed.notify_all();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  const std::lock_guard lock(machine().mutex);
  CUstream_st* stream = machine().find(handle);
  if (stream == nullptr || stream->gpu != executable->gpu || stream->capture)
    return refuse(cudaErrorInvalidResourceHandle, "a graph cannot be launched on this stream");
  std::deque<CUstream_st> others(executable->lanes - 1, CUstream_st{stream->gpu, {}});
  Replay replay{{stream}, {}};
  for (CUstream_st& other : others) replay.lanes.push_back(&other);
  for (const Capture::Node& node : executable->nodes) node(replay);
  ++machine().counters.graph_launches;
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming)
