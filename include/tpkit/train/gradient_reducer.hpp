#pragma once

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "tpkit/train/shards.hpp"

namespace tpkit::detail {

/// Reduces gradients into their owners' shards in buckets, overlapping with the backward pass.
/// Results accumulate, so a parameter may be reduced any number of times in a step. Bucketing
/// depends only on state that all ranks of a stage share, never on timing.
template <Communicator Comm>
class GradientReducer {
 public:
  GradientReducer(Shards<Comm>& shards, Index bucket_bytes)
      : shards_(shards), mesh_(shards.mesh()), bucket_bytes_(bucket_bytes) {
    // Under fsdp, reduce after every microbatch, so that no unsharded gradient is kept.
    const bool eager = mesh_.axis("fsdp").size() > 1;
    for_each_part(false, [&](const Item& item) {
      item.part->parameter.state().on_gradient = [this, item, eager](bool more_follow) {
        if (eager || !more_follow) offer(item);
      };
    });
    for_each_state([&](ParameterState& state, bool frozen) {
      if (frozen) {
        state.frozen = true;
        state.gradient = {};
      }
      if (!mesh_.options().exact) return;
      state.exact_total = [device = mesh_.device(), &state](const Tensor& term) {
        add_on_grid(device, state.gradient, state.shape, term);
        return state.gradient;
      };
      if (state.gradient) state.exact_total(std::exchange(state.gradient, {}));
    });
  }

  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;

  ~GradientReducer() {
    for_each_part(false, [](const Item& item) { item.part->parameter.state().on_gradient = {}; });
    for_each_state([](ParameterState& state, bool frozen) {
      if (frozen) state.frozen = false;
      if (std::exchange(state.exact_total, {})) state.gradient = {};
    });
  }

  /// Reduces whatever is left. All ranks must call it.
  void finish() {
    for_each_part(false, [&](const Item& item) {
      if (item.part->parameter.gradient()) offer(item);
      item.part->parameter.state().open_uses = 0;
    });
    launch(mesh_.stage());
    // Weights tied across stages are reduced last: until now the stages were at different points.
    for_each_part(true, [&](const Item& item) { bucket_.push_back(item); });
    launch(mesh_.world());
    drain();
  }

  /// Waits for the buckets that are in flight.
  void drain() {
    while (!in_flight_.empty()) collect();
  }

 private:
  struct Item {
    Shard* shard;
    const Shard::Part* part;
  };

  void for_each_part(bool spanning_stages, auto visit) {
    for (Shard* shard : shards_.trained()) {
      if (shard->spans_stages != spanning_stages) continue;
      for (const Shard::Part& part : shard->parts) visit(Item{shard, &part});
    }
  }

  /// Calls `visit(state, frozen)` for each of this rank's parameters.
  void for_each_state(auto visit) {
    for (const Shard& shard : shards_) {
      for (const Shard::Part& part : shard.parts) {
        if (part.parameter) visit(part.parameter.state(), shard.frozen);
      }
    }
  }

  void offer(const Item& item) {
    if (item.part->used_as_owned)
      return add_to(*item.shard, take_gradient(item, mesh_.stage().rank()));
    if (std::ranges::find(bucket_, item.part, &Item::part) != bucket_.end()) return;
    bucket_.push_back(item);
    bytes_ += item.part->bytes;
    if (bytes_ >= bucket_bytes_) launch(mesh_.stage());
    if (!in_flight_.empty()) in_flight_.back().first.test();  // MPI progresses only when polled.
  }

  Tensor take_gradient(const Item& item, int rank) const {
    const Parameter& parameter = item.part->parameter;
    if (parameter && parameter.gradient()) return std::exchange(parameter.state().gradient, {});
    return zeros(mesh_.device(), item.part->used.local_shape(rank),
                 mesh_.options().exact ? DType::f64 : DType::f32);
  }

  void launch(const Comm& comm) {
    if (bucket_.empty()) return;
    constexpr std::size_t most_in_flight = 2;
    if (in_flight_.size() == most_in_flight) collect();
    std::vector<Move> moves;
    for (const Item& item : bucket_) {
      moves.push_back({take_gradient(item, comm.rank()), item.part->used, item.shard->owned});
    }
    in_flight_.emplace_back(Pending(comm, moves, Reduction::sum, "the reduction of the gradients"),
                            std::exchange(bucket_, {}));
    bytes_ = 0;
  }

  void collect() {
    auto [pending, items] = std::move(in_flight_.front());
    in_flight_.pop_front();
    Tensors sums = pending.wait();
    for (std::size_t i = 0; i < items.size(); ++i) add_to(*items[i].shard, std::move(sums[i]));
  }

  void add_to(Shard& shard, Tensor gradient) const {
    if (shard.gradient) {
      const bool alone = shard.gradient.owner().use_count() == 1;
      const Tensor sum =
          alone ? shard.gradient : mesh_.device().empty(gradient.shape(), gradient.dtype());
      gradient = reduce_into(mesh_.device(), sum, {shard.gradient, gradient});
    }
    shard.gradient = std::move(gradient);
  }

  Shards<Comm>& shards_;
  Mesh<Comm> mesh_;
  Index bucket_bytes_;
  std::vector<Item> bucket_;
  Index bytes_ = 0;
  std::deque<std::pair<Pending<Comm>, std::vector<Item>>> in_flight_;
};

}  // namespace tpkit::detail
