#pragma once

#include <functional>
#include <map>
#include <string>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/comm/require_same.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/pipeline/schedule.hpp"
#include "tpkit/testing/conformance.hpp"
#include "tpkit/train/trainer.hpp"

// The columns of the fault matrix: work for three ranks, which succeeds unless a fault strikes.

namespace faults {

using namespace tpkit;

/// Takes a rank out of its place, after which it returns as if all were well.
struct Leave {};

/// What a rank is to do. Faults change it for one rank.
struct Task {
  /// A place calls this once, where a rank is to fail.
  std::function<void()> strike = [] {};
  Shape shape{4, 8};
  DType dtype = DType::f32;
  int dim = 0;
  bool other_operation = false;
  bool other_order = false;
  bool stray_message = false;
  std::string mesh = "tp=3";
  Facts facts{{"the seed", "1"}};
  std::string folder{};  ///< Empty at the start, for a place that writes files.
};

template <Communicator Comm>
Tensor input_of(const Comm& world, const Task& task) {
  return upload(world.device(), host_zeros(task.shape, task.dtype));
}

template <Communicator Comm>
void start_up(const Comm& world, const Task& task) {
  task.strike();
  require_same(world, task.facts);
  const Mesh mesh(world, MeshShape::parse(task.mesh));
}

template <Communicator Comm>
void collective(const Comm& world, const Task& task) {
  const Tensor x = input_of(world, task);
  all_reduce(world, x);
  task.strike();
  if (task.other_order) barrier(world);
  if (task.stray_message) send(world, x, 0);
  world.device().download(task.other_operation ? all_gather_along_dim(world, x, task.dim)
                                               : reduce_scatter_along_dim(world, x, task.dim));
  if (!task.other_order) barrier(world);
}

/// Strikes between two rounds of a collective that goes through a shared window.
struct StrikingWindow : SharedWindow {
  StrikingWindow(SharedWindow* of_world, const Task& given) : inner(of_world), task(given) {}
  Index box_bytes() const override { return inner->box_bytes(); }
  std::byte* outbox(int peer) override { return inner->outbox(peer); }
  std::byte* inbox(int peer) override { return inner->inbox(peer); }
  bool try_meet() override { return inner->try_meet(); }
  void meet() override {
    task.strike();
    struck = true;
    inner->meet();
  }

  SharedWindow* inner;
  const Task& task;
  bool struck = false;
};

template <Communicator Comm>
struct WithWindow : Comm {
  SharedWindow* window() const { return own; }
  WithWindow split(int color, int key) const { return {Comm::split(color, key)}; }
  SharedWindow* own = nullptr;
};

template <Communicator Comm>
void window(const Comm& world, const Task& task) {
  if constexpr (Comm::Device::memory == Memory::host) {
    if (world.window() == nullptr) throw Error("the ranks share no memory");
    StrikingWindow striking(world.window(), task);
    const Tensor x = host_zeros({3, striking.box_bytes()});
    // On a busy machine the ranks may miss each other, and send messages.
    while (!striking.struck)
      reduce_scatter_along_dim(Comm(WithWindow<Comm>{world, &striking}), x, 0);
  }
}

/// Ranks 1 and 2 are ranks 0 and 1 of a group, but must be named as the job counts them. Rank 0 has
/// nothing to do.
template <Communicator Comm>
void message(const Comm& world, const Task& task) {
  const Comm pair = world.split(world.rank() == 0 ? 0 : 1, 0);
  task.strike();
  if (world.rank() == 1) receive(pair, 1);
  if (world.rank() == 2) send(pair, input_of(world, task), 0);
}

/// Rank 2 has the middle stage, so that both others wait for it.
template <Communicator Comm>
void pipeline(const Comm& world, const Task& task) {
  const Comm stages = world.split(0, world.rank() * 2 % 3);
  const auto forward = [&](int stage, Index microbatch, const Tensors& inputs, const Tape& tape) {
    if (microbatch == 1) task.strike();
    const Tensor x = stage == 0 ? tape.watch(input_of(world, task)) : inputs[0];
    return Tensors{stage == 2 ? sum(world.device(), x) : x};
  };
  try {
    run_schedule(stages, make_schedule(ScheduleKind::one_f_one_b, 3, 3, task.shape[1]), forward);
  } catch (const Leave&) {
    return;  // `stages` would take being unwound with messages in flight for a failure.
  }
  world.device().download(input_of(world, task));
}

/// The fault strikes while rank 0 is writing the second snapshot.
template <Communicator Comm>
void snapshot(const Comm& world, const Task& task) {
  const Mesh mesh(world, MeshShape{{"fsdp", 3}});
  const Checkpoint weights(TensorMap{{"w", host_zeros(task.shape)}});
  Trainer trainer(mesh, {Parameter(mesh, weights.tensor("w"), "w")}, weights);
  trainer.save(task.folder, {{"number", "first"}});
  task.strike();
  trainer.save(task.folder, {{"number", "second"}});
}

template <Communicator Comm>
void conformance(const Comm& world, const Task& task) {
  task.strike();
  check_conformance(world);
}

template <Communicator Comm>
void run_place(const std::string& name, const Comm& world, const Task& task) {
  const std::map<std::string, void (*)(const Comm&, const Task&)> places{
      {"start_up", start_up<Comm>}, {"collective", collective<Comm>},
      {"message", message<Comm>},   {"pipeline", pipeline<Comm>},
      {"snapshot", snapshot<Comm>}, {"conformance", conformance<Comm>},
      {"window", window<Comm>},
  };
  places.at(name)(world, task);
}

}  // namespace faults
