// A transport of one's own, held to the rules: build/bin/own_communicator
// Its ranks are threads that pin messages to a board; whoever completes a pair copies the bytes.

#include <condition_variable>
#include <cstring>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <thread>

#include <tpkit/cpu/device.hpp>
#include <tpkit/testing/conformance.hpp>

namespace {

struct Board {
  struct Note {
    tpkit::Tensor data;
    std::shared_ptr<int> unfinished;  // Of its exchange.
  };

  /// From one rank to another. Messages match in order.
  struct Channel {
    std::deque<Note> sends;
    std::deque<Note> receives;
  };

  void deliver(Channel& channel) {
    if (channel.sends.empty() || channel.receives.empty()) return;
    const Note& from = channel.sends.front();
    const Note& to = channel.receives.front();
    if (from.data.bytes() != to.data.bytes()) throw tpkit::MismatchError("unequal messages");
    std::memcpy(to.data.address(), from.data.address(), static_cast<std::size_t>(to.data.bytes()));
    --*from.unfinished;
    --*to.unfinished;
    channel.sends.pop_front();
    channel.receives.pop_front();
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::tuple<std::string, int, int>, Channel> channels;  // By group, sender and receiver.
  std::optional<std::string> failure;
};

struct BoardRequest {
  bool test() const {
    const std::lock_guard lock(board->mutex);
    return done();
  }

  void wait() const {
    std::unique_lock lock(board->mutex);
    if (!board->changed.wait_for(lock, tpkit::CommOptions{}.timeout, [&] { return done(); })) {
      throw tpkit::TimeoutError("a message never came");
    }
  }

  bool done() const {
    if (board->failure) throw tpkit::PeerError(*board->failure);
    return *unfinished == 0;
  }

  Board* board;
  std::shared_ptr<int> unfinished;
};

class BoardCommunicator {
 public:
  using Device = tpkit::cpu::Device;
  using Messages = std::span<const tpkit::Message>;

  BoardCommunicator(Board& board, int rank, int size, Device device = {}, std::string group = {})
      : board_(&board),
        rank_(rank),
        size_(size),
        device_(std::move(device)),
        group_(std::move(group)) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  const Device& device() const { return device_; }

  BoardRequest exchange(Messages sends, Messages receives) const {
    const auto unfinished = std::make_shared<int>(std::ssize(sends) + std::ssize(receives));
    const std::lock_guard lock(board_->mutex);
    for (const tpkit::Message& message : sends) {
      Board::Channel& channel = board_->channels[{group_, rank_, message.peer}];
      channel.sends.push_back({message.data, unfinished});
      board_->deliver(channel);
    }
    for (const tpkit::Message& message : receives) {
      Board::Channel& channel = board_->channels[{group_, message.peer, rank_}];
      channel.receives.push_back({message.data, unfinished});
      board_->deliver(channel);
    }
    return {board_, unfinished};
  }

  BoardCommunicator split(int color, int key) const {
    // `exchange` is all that the collectives need, so they can already be used here.
    const auto of_all = [&](int mine) {
      return tpkit::to_values<int>(
          all_gather_along_dim(*this, tpkit::from_values(std::vector{mine}), 0));
    };
    const std::vector<int> colors = of_all(color);
    const std::vector<int> keys = of_all(key);
    int rank = 0;
    int size = 0;
    for (std::size_t peer = 0; peer < colors.size(); ++peer) {
      if (colors[peer] != color) continue;
      ++size;
      rank += std::pair(keys[peer], static_cast<int>(peer)) < std::pair(key, rank_) ? 1 : 0;
    }
    const std::string name = std::to_string(++*splits_) + ':' + std::to_string(color);
    return {*board_, rank, size, device_, group_ + '/' + name};
  }

  void abort(const std::string& reason) const {
    const std::lock_guard lock(board_->mutex);
    if (!board_->failure) board_->failure = reason;
    board_->changed.notify_all();
  }

 private:
  Board* board_;
  int rank_;
  int size_;
  Device device_;
  std::string group_;
  std::shared_ptr<int> splits_ = std::make_shared<int>(0);
};

static_assert(tpkit::Communicator<BoardCommunicator>);

}  // namespace

int main() {
  constexpr int ranks = 5;
  Board board;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([world = BoardCommunicator(board, rank, ranks)] {
      try {
        tpkit::check_conformance(world);
      } catch (const std::exception& error) {
        world.abort(error.what());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::cout << board.failure.value_or("the communicator conforms") << '\n';
  return board.failure ? 1 : 0;
}
