#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tpkit/compiled/kernels.hpp"
#include "tpkit/compiled/rows.hpp"
#include "tpkit/cpu/run.hpp"
#include "tpkit/decoder/engine.hpp"
#include "tpkit/models/families.hpp"

namespace tpkit::python {

/// An `Engine` whose ranks are threads of its own. They never touch Python: their events wait in a
/// queue until a Python thread takes them.
class EngineThreads {
 public:
  /// Returns once rank 0 has loaded its part of the model.
  EngineThreads(const Checkpoint& checkpoint, const DecoderSpec& spec, const Plan& plan,
                const MeshOptions& traffic, DType dtype, const CacheOptions& cache)
      : thread_([=, this] {
          std::exception_ptr failure;
          try {
            cpu::run_threads(plan.mesh().ranks(), [&](const cpu::Communicator& world) {
              serve(Decoder(Mesh(world, plan, traffic), checkpoint, spec, {dtype}), checkpoint,
                    cache);
            });
          } catch (...) {
            failure = std::current_exception();
          }
          update([&] {
            failure_ = failure;
            ended_ = true;
          });
        }) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return engine_ != nullptr || ended_; });
    if (failure_) std::rethrow_exception(failure_);
  }

  EngineThreads(const EngineThreads&) = delete;
  EngineThreads& operator=(const EngineThreads&) = delete;
  ~EngineThreads() { close(); }

  RequestId submit(GenerationRequest request) {
    request.on_event = [this](const ReplyEvent& event) {
      update([&] { events_.push_back(event); });
    };
    const std::lock_guard lock(mutex_);
    return running().submit(std::move(request));
  }

  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (engine_) engine_->cancel(id);
  }

  void close() {
    const std::lock_guard lock(mutex_);
    if (engine_) engine_->close();
  }

  EngineStats stats() {
    const std::lock_guard lock(mutex_);
    return running().stats();
  }

  Index longest_request() {
    const std::lock_guard lock(mutex_);
    return running().longest_request();
  }

  /// Waits for events. Returns none once the ranks have ended, or throws what ended them.
  std::vector<ReplyEvent> take_events() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !events_.empty() || ended_; });
    if (events_.empty()) require_no_failure();
    return std::exchange(events_, {});
  }

 private:
  using CpuEngine = Engine<cpu::Communicator>;

  void update(const auto& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  /// Whatever the cause was, it is no fault of the present caller's arguments.
  void require_no_failure() const {
    if (failure_) throw Error("the engine has failed: " + detail::cause_of(failure_));
  }

  CpuEngine& running() const {
    require_no_failure();
    detail::require(engine_ != nullptr, "the engine is closed");
    return *engine_;
  }

  void serve(const Decoder<cpu::Communicator>& model, const Checkpoint& checkpoint,
             const CacheOptions& cache) {
    CpuEngine engine(model, cache);
    barrier(model.mesh().world());  // Any rank's failure to load is then the constructor's.
    if (model.mesh().world().rank() != 0) return engine.run();
    checkpoint.require_unchanged();
    const auto withdraw = [this](CpuEngine*) { update([&] { engine_ = nullptr; }); };
    const std::unique_ptr<CpuEngine, decltype(withdraw)> offered(&engine, withdraw);
    update([&] { engine_ = &engine; });
    engine.run();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  CpuEngine* engine_ = nullptr;  // Rank 0's, while it runs.
  std::vector<ReplyEvent> events_;
  std::exception_ptr failure_;
  bool ended_ = false;
  std::jthread thread_;  // Last, so that it starts after the other members and is joined first.
};

}  // namespace tpkit::python
