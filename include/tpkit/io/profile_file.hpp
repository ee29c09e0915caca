#pragma once

#include <chrono>
#include <string>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/io/config.hpp"

namespace tpkit {
namespace detail {

/// A rank's events in Chrome's trace format, each followed by a comma.
inline std::string trace_lines(int rank, const std::vector<Profile::Event>& events) {
  std::string lines;
  const auto add = [&](Json event, int lane) {
    event["pid"] = rank;
    event["tid"] = 3 * rank + lane;
    lines += to_text(event) + ",\n";
  };
  add({{"ph", "M"}, {"name", "process_name"}, {"args", {{"name", concat("rank ", rank)}}}}, 0);
  int lane = 0;
  for (const char* name : {"compute", "packing", "waiting"}) {
    add({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", name}}}}, lane++);
  }
  using Microseconds = std::chrono::duration<double, std::micro>;
  for (const Profile::Event& event : events) {
    add({{"ph", "X"},
         {"name", event.name},
         {"ts", Microseconds(event.start).count()},
         {"dur", Microseconds(event.length).count()}},
        static_cast<int>(event.activity));
  }
  return lines;
}

template <Communicator Comm>
Profile& required_profile(const Comm& world) {
  Profile* profile = profile_of(world.device());
  require(profile != nullptr, "this device keeps no profile");
  return *profile;
}

}  // namespace detail

/// Starts noting when each rank computes, packs and waits, up to a million events each, for
/// `write_profile`. All ranks must call it, each with a device of its own.
template <Communicator Comm>
void start_profile(const Comm& world) {
  barrier(world);  // Gives the ranks' clocks a common zero.
  detail::required_profile(world).start();
}

/// Ends what `start_profile` began, and has rank 0 write all ranks' events to `path` in Chrome's
/// trace format, which Perfetto opens. All ranks must call it.
template <Communicator Comm>
void write_profile(const Comm& world, const Path& path) {
  std::string lines = detail::trace_lines(world.rank(), detail::required_profile(world).stop());
  const auto& device = world.device();
  if (world.rank() != 0) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(lines.data());
    return send(world, upload(device, Tensor::borrow(bytes, {std::ssize(lines)})), 0);
  }
  for (int peer = 1; peer < world.size(); ++peer) {
    const Tensor bytes = device.download(receive(world, peer));
    lines.append(reinterpret_cast<const char*>(bytes.address()), detail::to_size(bytes.bytes()));
  }
  lines.replace(lines.size() - 2, 2, "\n]}\n").insert(0, "{\"traceEvents\": [\n");
  detail::write_file(path, lines);
}

}  // namespace tpkit
