#include <array>

#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/comm/require_same.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

/// A window in which the ranks never meet, so that all goes by messages.
struct LonelyWindow : SharedWindow {
  Index box_bytes() const override { return std::ssize(box); }
  std::byte* outbox(int /*peer*/) override { return box.data(); }
  std::byte* inbox(int /*peer*/) override { return box.data(); }
  bool try_meet() override {
    ++tries;
    return false;
  }
  void meet() override { throw CommError("no meeting took place"); }

  int tries = 0;
  alignas(64) std::array<std::byte, 1024> box{};
};

/// A transport of a user's, with both optional capabilities.
struct AbleTransport {
  using Device = cpu::Device;
  using Messages = std::span<const Message>;

  int rank() const { return main.rank(); }
  int size() const { return main.size(); }
  const Device& device() const { return main.device(); }
  auto exchange(Messages sends, Messages receives) const { return main.exchange(sends, receives); }
  auto exchange_aside(Messages sends, Messages receives) const {
    return side.exchange(sends, receives);
  }
  SharedWindow* window() const { return shared; }
  AbleTransport split(int color, int key) const {
    return {main.split(color, key), side.split(color, key), nullptr};
  }
  void abort(const std::string& reason) const { main.abort(reason); }

  World main;
  World side;
  SharedWindow* shared;
};
static_assert(BypassingCommunicator<AbleTransport> && SharingCommunicator<AbleTransport>);

}  // namespace

TEST_CASE("a transport of a user's own may offer a side channel and a shared window") {
  on_ranks(2, [](const World& world) {
    LonelyWindow window;
    const AbleTransport comm{world, world.split(0, world.rank()), &window};
    const int other = 1 - comm.rank();
    auto sending = start_send(comm, from_values(std::vector<Index>{comm.rank()}), other);
    CHECK(to_values<int>(receive(comm, other)).at(0) == other);
    sending.wait();
    CHECK(send_and_receive(comm, filled({comm.rank() + 1}, 1), other, other).count() == other + 1);
    require_same(comm, Facts{{"the seed", "1"}});
    CHECK(window.tries > 0);
  });
}

}  // namespace tests
