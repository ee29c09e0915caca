#pragma once

#include <array>
#include <cstring>
#include <string_view>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/testing/conformance_error.hpp"

// Whether a transport keeps the rules of `Communicator` and `SharedWindow`.

namespace tpkit::detail {

template <Communicator Comm>
class CommunicatorChecks {
 public:
  explicit CommunicatorChecks(const Comm& comm)
      : comm_(comm), rank_(comm.rank()), size_(comm.size()) {}

  /// Several messages per pair, of unequal sizes, one too large to be sent eagerly.
  void messages_match_in_order() const {
    const std::array<Index, 3> lengths{1, 70001, 13};
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const Index length : lengths) {
      for (const int peer : peers()) {
        sends.push_back({peer, upload(comm_.device(), pattern(rank_, peer, length + rank_))});
        receives.push_back({peer, comm_.device().empty({length + peer}, DType::i32)});
      }
    }
    comm_.exchange(sends, receives).wait();
    for (const Message& message : receives)
      expect_pattern(message, "messages between two ranks match in order");
  }

  /// Two exchanges in flight: the later is waited for first, and the earlier only ever tested.
  void requests_are_independent() const {
    if (size_ == 1) return;
    const int next = (rank_ + 1) % size_;
    const int previous = (rank_ + size_ - 1) % size_;
    const auto pass = [&](Index length) {
      return std::array{Message{next, upload(comm_.device(), pattern(rank_, next, length))},
                        Message{previous, comm_.device().empty({length}, DType::i32)}};
    };
    const auto first = pass(30000);
    const auto second = pass(7);
    auto early = comm_.exchange({&first[0], 1}, {&first[1], 1});
    auto late = comm_.exchange({&second[0], 1}, {&second[1], 1});
    late.wait();
    const auto deadline = deadline_after(options_of(comm_).timeout);
    while (!early.test()) expect(Clock::now() < deadline, "test() alone completes an exchange");
    early.wait();
    expect_pattern(first[1], "exchanges complete in any order");
    expect_pattern(second[1], "exchanges complete in any order");
    comm_.exchange({}, {}).wait();
  }

  void split_groups_and_orders() const {
    const Comm group = comm_.split(rank_ % 2, -rank_);
    std::vector<Index> members;
    for (int rank = size_ - 1; rank >= 0; --rank) {
      if (rank % 2 == rank_ % 2) members.push_back(rank);
    }
    expect(group.size() == std::ssize(members) && at(members, group.rank()) == rank_,
           "split groups by color and orders by key");
    expect_values(all_gather_along_dim(group, values({rank_}), 0), members,
                  "a split communicator reaches its own members");
    expect(group.split(group.rank(), 0).size() == 1, "a split communicator splits again");
  }

  /// Rank r has r elements, so that rank 0 takes part with none.
  void collectives_are_ragged() const {
    std::vector<Index> all;
    for (int rank = 0; rank < size_; ++rank) all.insert(all.end(), to_size(rank), rank);
    expect_values(all_gather_along_dim(comm_, values(std::vector<Index>(to_size(rank_), rank_)), 0),
                  all, "all_gather");
    const Index sum = Index{size_} * (size_ - 1) / 2;
    expect_values(all_reduce(comm_, values({rank_, 1})), {sum, size_}, "all_reduce");
    expect_values(reduce_scatter_along_dim(comm_, values({rank_}), 0),
                  rank_ == 0 ? std::vector{sum} : std::vector<Index>{}, "reduce_scatter");
    expect_values(broadcast(comm_, values({rank_}), size_ - 1), {size_ - 1}, "broadcast");
    if (rank_ > 0) expect_values(receive(comm_, rank_ - 1), {rank_ - 1, 7}, "send and receive");
    if (rank_ + 1 < size_) send(comm_, values({rank_, 7}), rank_ + 1);
    barrier(comm_);
  }

  /// Several meetings in a row, each with full boxes.
  void windows_deliver() const {
    SharedWindow* window = window_of(comm_);
    Call call("check_conformance");
    call.values[0] = window != nullptr ? window->box_bytes() : -1;
    for (const Call& other : calls_in_one_round(comm_, call))
      expect(other.values == call.values, "all ranks have a window of one size, or none has");
    if (window == nullptr) return;
    expect(window->box_bytes() >= 1024, "a window's boxes hold at least 1024 bytes");
    for (Index round = 0; round < 3; ++round) {
      const Index length = window->box_bytes() / 4 - round;
      for (const int peer : peers()) {
        std::memcpy(window->outbox(peer), pattern(rank_, peer, length).address(),
                    to_size(4 * length));
      }
      round == 0 ? meet_at_last(*window, call) : window->meet();
      for (const int peer : peers()) {
        const Tensor arrived(window->inbox(peer), DType::i32, {length}, {1});
        expect(to_values<Index>(arrived) == to_values<Index>(pattern(peer, rank_, length)),
               "after a meeting, an inbox holds what its sender wrote");
      }
    }
  }

 private:
  /// A busy machine may keep the ranks apart once, but hardly every time.
  void meet_at_last(SharedWindow& window, const Call& call) const {
    for (int attempt = 0; !window.try_meet(); ++attempt) {
      expect(attempt < 100, "ranks that come together meet");
      agree_by_messages(comm_, call);
    }
  }

  std::vector<int> peers() const {
    std::vector<int> others;
    for (int step = 1; step < size_; ++step) others.push_back((rank_ + step) % size_);
    return others;
  }

  static Tensor pattern(int sender, int receiver, Index length) {
    std::vector<std::int32_t> numbers;
    for (Index i = 0; i < length; ++i)
      numbers.push_back(static_cast<std::int32_t>(i * 31 + length + Index{sender} * 7 + receiver));
    return from_values(numbers);
  }

  Tensor values(const std::vector<Index>& numbers) const {
    return upload(comm_.device(), from_values(numbers));
  }

  void expect(bool holds, std::string_view rule) const {
    require<ConformanceError>(holds, "rank ", rank_, " of ", size_, " found this broken: ", rule);
  }

  void expect_values(const Tensor& got, const std::vector<Index>& want,
                     std::string_view rule) const {
    expect(to_values<Index>(comm_.device().download(got)) == want, rule);
  }

  void expect_pattern(const Message& message, std::string_view rule) const {
    expect_values(message.data,
                  to_values<Index>(pattern(message.peer, rank_, message.data.count())), rule);
  }

  const Comm& comm_;
  int rank_;
  int size_;
};

template <Communicator Comm>
void check_communicator(const Comm& comm) {
  const CommunicatorChecks checks(comm);
  checks.messages_match_in_order();
  checks.requests_are_independent();
  if constexpr (SharingCommunicator<Comm>) checks.windows_deliver();
  checks.split_groups_and_orders();
  checks.collectives_are_ragged();
}

}  // namespace tpkit::detail
