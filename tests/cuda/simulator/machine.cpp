#include <chrono>
#include <cstdlib>
#include <iostream>
#include <utility>

#include "machine.hpp"

namespace tpkit::simulator {
namespace {

void read_setting(const char* name, int& setting) {
  if (const char* text = std::getenv(name)) setting = std::stoi(text);
}

void print_counts() {
  const Counters counted = counters();
  std::cerr << "simulator: " << counted.launches << " launches, " << counted.tensor_core_launches
            << " on tensor cores, " << counted.graph_launches << " graphs replayed\n";
}

}  // namespace

Machine& machine() {
  static Machine& one = []() -> Machine& {
    Machine& made = *new Machine;  // Never destroyed: it must outlive every static that uses it.
    read_setting("TPKIT_SIMULATED_GPUS", made.settings.gpus);
    read_setting("TPKIT_SIMULATED_SM", made.settings.compute_capability);
    read_setting("TPKIT_SIMULATED_FAULTY_GPU", made.settings.faulty_gpu);
    if (std::getenv("TPKIT_SIMULATED_COUNTS") != nullptr) std::atexit(print_counts);
    return made;
  }();
  return one;
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

Index& host_waits() {
  thread_local Index count = 0;
  return count;
}

CUstream_st* Machine::find(cudaStream_t handle) {
  if (handle != nullptr) return streams.contains(handle) ? handle : nullptr;
  return &default_streams.try_emplace(current_gpu(), CUstream_st{current_gpu(), {}}).first->second;
}

std::shared_ptr<Work> Machine::enqueue(CUstream_st& stream, std::function<bool()> attempt) {
  stream.last = std::make_shared<Work>(Work{stream.last, {}, std::move(attempt)});
  changed.notify_all();
  return stream.last;
}

void Machine::submit(CUstream_st& stream, const std::function<void(CUstream_st&)>& post) {
  if (!stream.capture) return post(stream);
  ++stream.progress[stream.lane];
  stream.capture->nodes.emplace_back(
      [post, lane = stream.lane](Replay& replay) { post(*replay.lanes[lane]); });
}

void Machine::submit_work(CUstream_st& stream, const std::function<void()>& work) {
  submit(stream, [this, work](CUstream_st& on) { enqueue(on, [work] { return work(), true; }); });
}

bool Machine::advance(const std::shared_ptr<Work>& work) {
  if (!work || work->done) return true;
  if (std::exchange(work->tried_in_pass, pass) == pass) return false;
  const bool others_first = settings.order == Order::other_streams_first;
  const bool first = advance(others_first ? work->awaited : work->previous);
  const bool second = advance(others_first ? work->previous : work->awaited);
  if (!first || !second || (work->attempt && !work->attempt())) return false;
  *work = {.previous = {}, .awaited = {}, .attempt = {}, .done = true};
  return true;
}

void Machine::wait_for_all_gpus(std::unique_lock<std::mutex>& lock, const std::string& call) {
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(settings.patience);
  for (const auto& [gpu, kernel] : std::map(last_nccl_kernel)) {
    for (++pass; fault.empty() && !advance(kernel); ++pass) {
      changed.wait_for(lock, std::chrono::milliseconds(10));
      if (std::chrono::steady_clock::now() > deadline)
        report(call + " waits for an NCCL kernel on GPU " + std::to_string(gpu));
    }
  }
}

bool Machine::holds(int gpu, const void* address, std::size_t bytes) const {
  const auto* start = static_cast<const std::byte*>(address);
  auto found = allocations.upper_bound(start);
  if (found == allocations.begin()) return false;
  const auto& [base, allocation] = *--found;
  return allocation.gpu == gpu && start + bytes <= base + allocation.bytes;
}

void Machine::report(const std::string& what) {
  if (fault.empty()) fault = refuse(what, what);
  changed.notify_all();
}

Settings settings() {
  const std::lock_guard lock(machine().mutex);
  return machine().settings;
}

void reset(const Settings& settings) {
  const std::lock_guard lock(machine().mutex);
  machine().settings = settings;
  machine().counters = {};
  host_waits() = 0;
  machine().fault.clear();
  machine().last_nccl_kernel.clear();
  machine().network_cut = false;
}

Counters counters() {
  const std::lock_guard lock(machine().mutex);
  Counters counted = machine().counters;
  counted.host_waits = host_waits();
  return counted;
}

void cut_network() {
  const std::lock_guard lock(machine().mutex);
  machine().network_cut = true;
}

}  // namespace tpkit::simulator
