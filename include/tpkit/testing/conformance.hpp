#pragma once

#include <array>
#include <cmath>
#include <string_view>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/core/random.hpp"
#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/matrix.hpp"
#include "tpkit/testing/compare.hpp"

namespace tpkit {

/// A communicator, or its device, broke a rule of its concept.
struct ConformanceError : Error {
  using Error::Error;
};

namespace detail {

/// With equal scores and a window of two, the fourth query averages the last two values.
template <WindowedDevice D>
void check_windows(const D& device) {
  const auto heads = [&](const std::vector<float>& numbers) {
    return upload(device, from_values(numbers, {1, std::ssize(numbers), 1, 1}));
  };
  const auto blank = [&](Index tokens) { return zeros(device, {1, tokens, 1, 1}); };
  const auto expect = [&](const Tensor& got, const Tensor& want, std::string_view rule) {
    require<ConformanceError>(
        compare(device.download(got), device.download(want), {.absolute = 1e-3}).passed(),
        "the device is a WindowedDevice, but this is broken: ", rule);
  };
  const AttentionMask mask{.causal = true, .query_offset = 3, .window = 2};
  const Tensor values = heads({1, 2, 4, 8});
  AttentionProblem problem{blank(1), blank(1).select(3, 0), blank(1), blank(4), values, mask, 1, 1,
                           0};
  device.attention(problem);
  expect(std::exchange(problem.out, {}), heads({6}), "attention honours a window");

  const Tensor d_v = blank(4);
  device.attention_gradient(
      {problem, heads({2}), heads({12}).select(3, 0), blank(1), blank(4), d_v});
  expect(d_v, heads({0, 0, 1, 1}), "attention_gradient honours a window");
}

template <FusingDevice D>
void check_fusing(const D& device) {
  const auto row = [&](float a, float b) {
    return upload(device, from_values<float>({a, b}, {1, 2}));
  };
  const Tensor out = zeros(device, {1, 2});
  const auto expect = [&](const AnyMatrix& x, const AnyMatrix& weight, bool int8, float want,
                          std::string_view what) {
    const std::array<WeightedOutput, 2> outputs{
        WeightedOutput{out.slice(1, {0, 1}), weight, {}},
        WeightedOutput{out.slice(1, {1, 2}), weight, upload(device, from_values<float>({100}))}};
    device.matmul_each(x, outputs, int8);
    const std::vector<float> got = to_values<float>(device.download(out));
    require<ConformanceError>(
        std::abs(got[0] - want) < 1e-3 && std::abs(got[1] - 100 - want) < 1e-3,
        "the device is a FusingDevice, but for ", what, " matmul_each gave ", join(got), " for ",
        want, " and ", want + 100);
  };
  expect(row(1, 10), row(1, 2), false, 21, "floats");

  // Its scales are the last two of three.
  const ScaledView scaled{upload(device, from_values<std::int8_t>({3, -1}, {1, 2})),
                          {upload(device, from_values<float>({9, 2, 5}, {1, 3})), 1, 2, 3}};
  expect(row(1, 10), scaled, false, -44, "a weight with block scales");
  expect(scaled, scaled, false, 61, "two matrices with block scales");

  // Beside 127, the input 2.4 rounds to 2. The weights are 1 and -3.
  const Nvfp4View packed{
      upload(device, from_values<std::uint8_t>({0xd2, 0, 0, 0, 0, 0, 0, 0}, {1, 8})),
      upload(device, from_values(std::vector{E4M3(1.F)}, {1, 1})),
      {upload(device, GlobalScale::of(1).value)},
      2};
  expect(row(127, 2.4F), packed, true, 121, "inputs in 8 bits");
}

template <WideningDevice D>
void check_widening(const D& device) {
  const Tensor row = from_values<float>({1 + 0x1p-12F, 10}, {1, 2});  // Not exact in 16 bits.
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor out = zeros(device, {1, 1});
    device.matmul(out, upload(device, row),
                  upload(device, from_values<float>({4096, 2}, {1, 2}), dtype), {});
    const float got = to_values<float>(device.download(out))[0];
    require<ConformanceError>(got == 4117, "the device is a WideningDevice, but f32 times ", dtype,
                              " gave ", got, " for 4117");
  }
}

template <PrefetchingDevice D>
void check_prefetching(const D& device) {
  const Tensor given = from_values<float>({1, 2, 3});
  Tensor fetched;
  const std::function<void()> uploads = [&] { fetched = upload(device, given); };
  device.prefetch(uploads)();
  require<ConformanceError>(fetched && compare(device.download(fetched), given).passed(),
                            "the device is a PrefetchingDevice, but an upload did not arrive");
}

template <ExactDevice D>
void check_exact(const D& usual) {
  const D device = usual.exact();
  Random random(1);
  const auto expect = [&](const Tensor& alone, const Tensor& among, std::string_view what) {
    require<ConformanceError>(compare(device.download(alone), device.download(among)).passed(),
                              "the device is an ExactDevice, but ", what, " depends on the others");
  };
  const Tensor x = upload(device, random.normal({37, 300}));
  const auto product = [&](Range rows, Range outputs) {
    Tensor out = device.empty({rows.size(), outputs.size()}, DType::f32);
    device.matmul(out, x.slice(0, rows), x.slice(0, outputs), {});
    return out;
  };
  expect(product({5, 6}, {3, 20}), product({0, 37}, {0, 37}).slice(0, {5, 6}).slice(1, {3, 20}),
         "a row of a product");

  const Tensor tokens = upload(device, random.normal({1, 150, 1, 8}));
  const auto last_of = [&](Range queries) {
    const Tensor q = tokens.slice(1, queries);
    const Tensor out = device.empty(q.shape(), DType::f32);
    const AttentionMask mask{.causal = true, .query_offset = queries.start};
    device.attention(
        {out, device.empty({1, q.size(1), 1}, DType::f32), q, tokens, tokens, mask, 0.5F, 1, 0});
    return out.select(1, q.size(1) - 1);
  };
  expect(last_of({149, 150}), last_of({0, 150}), "a query's attention");
}

template <Communicator Comm>
class Conformance {
 public:
  explicit Conformance(const Comm& comm) : comm_(comm), rank_(comm.rank()), size_(comm.size()) {}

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

}  // namespace detail

/// Tries a communicator, and what its device claims, against the rules that tpkit relies on, and
/// throws a ConformanceError that names the first one broken. All ranks must call it; three or more
/// test the most.
template <Communicator Comm>
void check_conformance(const Comm& comm) {
  const detail::Conformance checks(comm);
  checks.messages_match_in_order();
  checks.requests_are_independent();
  if constexpr (SharingCommunicator<Comm>) checks.windows_deliver();
  checks.split_groups_and_orders();
  checks.collectives_are_ragged();
  if constexpr (WindowedDevice<typename Comm::Device>) detail::check_windows(comm.device());
  if constexpr (FusingDevice<typename Comm::Device>) detail::check_fusing(comm.device());
  if constexpr (WideningDevice<typename Comm::Device>) detail::check_widening(comm.device());
  if constexpr (PrefetchingDevice<typename Comm::Device>) detail::check_prefetching(comm.device());
  if constexpr (ExactDevice<typename Comm::Device>) detail::check_exact(comm.device());
}

}  // namespace tpkit
