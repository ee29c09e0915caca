#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tpkit::detail {

enum class Activity : std::uint8_t { compute, packing, waiting };

/// What one rank spent its time on. A device may offer one as `profile()`. See `start_profile`.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    Activity activity;
    std::string name;
    Clock::duration start;
    Clock::duration length;
  };

  /// Records its own lifetime, if the profile is on. `name` must outlive it.
  class Span {
   public:
    Span(Profile* profile, Activity activity, std::string_view name)
        : profile_(profile != nullptr && profile->on_.load(std::memory_order_relaxed) ? profile
                                                                                      : nullptr),
          activity_(activity),
          name_(name),
          start_(profile_ != nullptr ? Clock::now() : Clock::time_point()) {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() {
      if (profile_ != nullptr) profile_->add(activity_, name_, start_);
    }

   private:
    Profile* profile_;
    Activity activity_;
    std::string_view name_;
    Clock::time_point start_;
  };

  void start() {
    const std::lock_guard lock(mutex_);
    events_.clear();
    origin_ = Clock::now();
    on_ = true;
  }

  std::vector<Event> stop() {
    const std::lock_guard lock(mutex_);
    on_ = false;
    return std::exchange(events_, {});
  }

 private:
  void add(Activity activity, std::string_view name, Clock::time_point start) {
    constexpr std::size_t most_events = 1'000'000;
    const Clock::time_point now = Clock::now();
    const std::lock_guard lock(mutex_);
    if (events_.size() < most_events)
      events_.push_back({activity, std::string(name), start - origin_, now - start});
  }

  std::atomic<bool> on_ = false;
  std::mutex mutex_;
  Clock::time_point origin_;
  std::vector<Event> events_;
};

template <class D>
Profile* profile_of(const D& device) {
  if constexpr (requires { device.profile(); }) {
    return &device.profile();
  } else {
    return nullptr;
  }
}

/// A row kernel's name, without its namespace or template arguments.
template <class Kernel>
constexpr std::string_view kernel_name() {
  std::string_view name = __PRETTY_FUNCTION__;
  name.remove_prefix(name.find("Kernel = ") + 9);
  name = name.substr(0, name.find_first_of("<;]"));
  return name.substr(name.rfind(':') + 1);
}

}  // namespace tpkit::detail
