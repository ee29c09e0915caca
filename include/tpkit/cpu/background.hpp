#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <thread>

#include "tpkit/cpu/settings.hpp"

namespace tpkit::cpu::detail {

/// Starts `work` on a thread. The result waits for it and throws what it threw; so that `work`
/// never outlives it, dropping it waits too. std::async does the same, but would slow every
/// compilation.
template <class Work>
std::function<void()> in_background(const Work& work) {
  struct Job {
    std::exception_ptr failure;
    std::jthread thread;
  };
  const auto job = std::make_shared<Job>();
  job->thread = std::jthread([work, &failure = job->failure] {
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
  });
  return [job] {
    if (job->thread.joinable()) job->thread.join();
    if (job->failure) std::rethrow_exception(job->failure);
  };
}

}  // namespace tpkit::cpu::detail
