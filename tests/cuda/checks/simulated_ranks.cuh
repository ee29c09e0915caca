#pragma once

#include <filesystem>
#include <functional>
#include <thread>

#include <unistd.h>

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/cuda/staged_communicator.cuh"
#include "tpkit/nccl/run.cuh"

#include "checks/h3_block.cuh"
#include "checks/ranks.cuh"
#include "simulator/control.hpp"

// Communicators on simulated GPUs, whose ranks are threads: the order of streams, and failures.

namespace tpkit::checks {

using Host = ThreadCommunicator<cuda::NoDevice>;

inline void on_threads(int ranks,
                       const std::function<void(const Host&, const cuda::Device&)>& body) {
  run_threads(std::vector<cuda::NoDevice>(detail::to_size(ranks)),
              [&](const Host& host) { body(host, cuda::Device({.gpu = host.rank()})); });
}

inline void in_both_orders(const std::function<void()>& body) {
  for (const auto order :
       {simulator::Order::other_streams_first, simulator::Order::own_stream_first}) {
    simulator::reset({.order = order});
    body();
  }
}

inline std::filesystem::path rendezvous_file() {
  return std::filesystem::temp_directory_path() / concat("tpkit-rendezvous-", getpid());
}

TPKIT_CHECK(nccl, conforms) {
  in_both_orders([] {
    for (const int ranks : {1, 2, 3}) nccl::run_threads(ranks, expect_working<nccl::Communicator>);
  });
  nccl::run_threads(4, expect_working<nccl::Communicator>, {.check_agreement = true});
  expect(simulator::counters().nccl_collectives == 0, "NCCL's own collectives are opt-in");
}

TPKIT_CHECK(nccl, own_collectives_serve_even_shares) {
  in_both_orders([] {
    nccl::run_threads(3, expect_native_collectives, {.native_collectives = true});
    // On each rank and for each type: a gather and a scatter along dimension 0, and an all-reduce.
    const Index calls = simulator::counters().nccl_collectives;
    expect(calls == Index{3} * 3 * 3, calls, " native collectives");
  });
}

TPKIT_CHECK(nccl, threads_open_their_memory_to_each_other) {
  nccl::run_threads(3, [](const auto&) {});
  const Index opened = simulator::counters().pools_opened;
  expect(opened == Index{3} * 2, "three GPUs opened their pools ", opened, " times");
}

TPKIT_CHECK(nccl, starts_from_a_file) {
  const std::filesystem::path file = rendezvous_file();
  on_threads(3, [&](const Host& host, const cuda::Device& gpu) {
    expect_working(nccl::Communicator({host.rank(), 3, host.rank()}, file, gpu));
  });
  expect(!exists(file), "the rendezvous file was left behind");

  const nccl::Options brief{.timeout = Seconds(0.05)};
  expect_throw<TimeoutError>("for rank 0 to write",
                             [&] { nccl::Communicator({1, 2, 1}, file, device, brief); });
  expect_throw<TimeoutError>("in start-up",
                             [&] { nccl::Communicator({0, 2, 0}, file, device, brief); });
  std::ofstream(file) << "left by a job that was killed";
  expect_throw<FileError>("exists already", [&] { nccl::Communicator({0, 2, 0}, file, device); });
  expect_throw<FileError>("does not hold", [&] { nccl::Communicator({1, 2, 1}, file, device); });
  remove(file);
}

TPKIT_CHECK(nccl, reads_its_place_from_the_environment) {
  const auto read = [](const char* rank) {
    setenv("RANK", rank, 1);
    setenv("WORLD_SIZE", "6", 1);
    setenv("LOCAL_RANK", "1", 1);
    return nccl::Placement::from_environment();
  };
  const auto [rank, ranks, local_rank] = read("5");
  expect(rank == 5 && ranks == 6 && local_rank == 1, "read ", Shape{rank, ranks, local_rank});
  expect_throw<InvalidArgument>("RANK is 6 but WORLD_SIZE is 6", [&] { read("6"); });
  expect_throw<InvalidArgument>("whole number", [&] { read("2x"); });
  unsetenv("RANK");
  expect_throw<InvalidArgument>("RANK is not set", nccl::Placement::from_environment);
}

TPKIT_CHECK(nccl, adopts_the_callers_communicator) {
  const ncclUniqueId id = nccl::detail::new_id();
  on_threads(2, [&](const Host& host, const cuda::Device& gpu) {
    const cuda::detail::UsingGpu current(gpu.gpu());
    ncclComm_t handle = nullptr;
    nccl::detail::check(ncclCommInitRankConfig(&handle, 2, id, host.rank(), nullptr),
                        "starting NCCL");
    expect_throw<InvalidArgument>("but the device is GPU 5", [&] {
      nccl::Communicator::adopt(handle, cuda::Device({.gpu = 5}));
    });
    expect_working(nccl::Communicator::adopt(handle, gpu));
    nccl::detail::check(ncclCommDestroy(handle), "destroying it, which is still the caller's job");
  });
}

TPKIT_CHECK(nccl, packs_once_and_never_waits) {
  on_threads(3, [](const Host& host, const cuda::Device& gpu) {
    const nccl::Communicator world(host, gpu);
    const SequenceParallelContext context(world, {.tokens = 17, .heads = 7, .head_dim = 8});
    const Ranges shares = balanced_ranges(17, 3);
    const Tensor x = gpu.empty({at(shares, host.rank()).size(), 7, 8});
    context.seq_to_heads(x, x, x);  // The ranks compare a call that is new.
    barrier(host);
    const simulator::Counters before = simulator::counters();
    barrier(host);
    context.seq_to_heads(x, x, x);
    barrier(host);
    const simulator::Counters after = simulator::counters();
    barrier(host);
    expect(after.host_waits == before.host_waits, "the host waited for the GPU");
    expect(after.launches - before.launches == Index{2} * 3, after.launches - before.launches,
           " launches on three ranks, expected one pack and one unpack each");
  });
}

TPKIT_CHECK(nccl, a_block_never_waits_and_gives_the_one_rank_answer) {
  const auto run = [](const char* axes) {
    const MeshShape shape = MeshShape::parse(axes);
    Values result;
    on_threads(shape.ranks(), [&](const Host& host, const cuda::Device& gpu) {
      const Mesh mesh(nccl::Communicator(host, gpu), shape);
      const H3Block block(mesh, {.tokens = 9, .hidden = 24, .heads = 3, .head_dim = 32, .ffn = 20});
      block.forward();  // The ranks compare the calls that are new.
      gpu.synchronize();
      barrier(host);
      const Index waits = simulator::counters().host_waits;
      const Tensor own = block.forward();
      expect(simulator::counters().host_waits == waits, "the host waited for the GPU on ", axes);
      barrier(host);
      const Values all = values_of(gpu, all_tokens(mesh, own, block.tokens()));
      if (host.rank() == 0) result = all;
    });
    return result;
  };
  const Values alone = run("tp=1");
  for (const char* axes : {"tp=2", "sp=2", "ring=2"}) expect_close(run(axes), alone, 2e-2, axes);
}

TPKIT_CHECK(nccl, a_gpu_gets_only_portions_that_fill_it) {
  nccl::run_threads(2, [](const nccl::Communicator& world) {
    const Mesh mesh(world, MeshShape{{"sp", 2}});
    const auto portions = [&](Index total) {
      return attention_route(mesh, HeadShare{{0, 14}, 1}, total).portions.size();
    };
    // A rank attends with 7 heads, so 32,768 tokens are 1792 tiles.
    expect(
        portions(256) == 1 && portions(4096) == 2 && portions(32768) == 3 && portions(1 << 20) == 7,
        "32,768 tokens went in ", portions(32768), " portions");
  });
}

TPKIT_CHECK(nccl, an_abandoned_send_keeps_its_buffer) {
  in_both_orders([] {
    nccl::run_threads(2, [](const nccl::Communicator& world) {
      const cuda::Device& gpu = world.device();
      const Tensor host = random_tensor({50}, DType::f32, 1);
      if (world.rank() == 0) {
        world.exchange(std::array{Message{1, upload(gpu, host)}}, {});
        gpu.download(zeros(gpu, {50}));  // In the block that the message was in.
        barrier(world);
      } else {
        const Message message{0, gpu.empty({50})};
        auto request = world.exchange({}, {&message, 1});
        request.wait();
        barrier(world);
        expect_close(values_of(gpu, message.data), to_values<double>(host), 0, "the message");
      }
    });
  });
}

TPKIT_CHECK(nccl, sends_may_cross) {
  const auto body = [](const nccl::Communicator& world) {
    expect_crossing_sends(world);
    expect_crossing_sends(AnyCommunicator<cuda::Device>(world).split(0, -world.rank()));
  };
  for (const int ranks : {2, 3}) nccl::run_threads(ranks, body, {.timeout = Seconds(20)});
}

TPKIT_CHECK(nccl, a_started_send_arrives_while_its_rank_waits_for_another) {
  nccl::run_threads(3, [](const nccl::Communicator& world) {
    const cuda::Device& gpu = world.device();
    const int rank = world.rank();
    if (rank > 0) return send(world, receive(world, rank - 1), (rank + 1) % 3);
    auto sending = start_send(world, upload(gpu, from_values<float>({3, 4})), 1);
    expect_close(values_of(gpu, receive(world, 2)), {3, 4}, 0, "what came round");
    sending.wait();
  });
}

/// Posts this rank's half of a swap with the other of two ranks.
inline nccl::Communicator::Request start_swap(const nccl::Communicator& pair, const Tensor& into) {
  const int peer = 1 - pair.rank();
  const Tensor mine = upload(pair.device(), from_values<float>({static_cast<float>(pair.rank())}));
  return pair.exchange(std::array{Message{peer, mine}}, std::array{Message{peer, into}});
}

TPKIT_CHECK(nccl, communicators_launch_in_one_order) {
  nccl::run_threads(2, [](const nccl::Communicator& world) {
    const nccl::Communicator reversed = world.split(0, -world.rank());
    const Tensor got = world.device().empty({2});
    auto first = start_swap(world, got.slice(0, {0, 1}));
    auto second = start_swap(reversed, got.slice(0, {1, 2}));
    first.wait();
    second.wait();
    expect_close(values_of(world.device(), got), {1. - world.rank(), 1. * world.rank()}, 0, "both");
  });
}

/// Rank 1 calls `meanwhile` when rank 0's kernel is already waiting for it.
inline void keep_peer_waiting(const Host& host, const nccl::Communicator& world,
                              const std::function<void()>& meanwhile) {
  barrier(world);
  if (world.rank() == 1) {
    barrier(host);
    meanwhile();
  }
  const Tensor got = world.device().empty({1});
  start_swap(world, got).wait();
  if (world.rank() == 0) barrier(host);
  expect_close(values_of(world.device(), got), {1. - world.rank()}, 0, "the peer's rank");
}

TPKIT_CHECK(nccl, dropping_a_communicator_waits_for_no_gpu) {
  on_threads(2, [](const Host& host, const cuda::Device& gpu) {
    const nccl::Communicator world(host, gpu);
    std::optional part = world.split(host.rank(), 0);
    keep_peer_waiting(host, world, [&] { part.reset(); });
  });
}

TPKIT_CHECK(nccl, copies_beyond_the_pinned_reserve_wait_for_no_other_gpu) {
  on_threads(2, [](const Host& host, const cuda::Device& gpu) {
    keep_peer_waiting(host, nccl::Communicator(host, gpu, {.pinned_bytes = 4096}), [&] {
      const Tensor values = random_tensor({2000}, DType::f32, 1);
      expect_close(values_of(gpu, upload(gpu, values)), to_values<double>(values), 0,
                   "a large copy");
    });
  });
  expect(simulator::counters().pageable_copies == 2, "only the large copies should be pageable");
}

struct Unheard {
  static constexpr int threads = 32;
  void operator()() const {}
};

TPKIT_CHECK(nccl, a_first_launch_waits_for_no_gpu) {
  on_threads(2, [](const Host& host, const cuda::Device& gpu) {
    keep_peer_waiting(host, nccl::Communicator(host, gpu), [&] {
      const cuda::detail::UsingGpu current(gpu.gpu());
      cuda::detail::launch(Unheard{}, 1, 0, gpu.stream());
    });
  });
}

TPKIT_CHECK(simulator, pinning_and_loading_wait_for_all_gpus) {
  const auto hangs = [](std::string_view words, const std::function<void()>& call) {
    simulator::reset({.patience = 0.2});
    expect_throw<Error>(words, [&] {
      on_threads(2, [&](const Host& host, const cuda::Device& gpu) {
        keep_peer_waiting(host, nccl::Communicator(host, gpu), call);
      });
    });
    simulator::reset({});
  };
  hangs("cudaHostAlloc waits", [] { cudaFreeHost(cuda::detail::PinnedMemory{1}.allocate(8)); });
  hangs("loading a kernel waits", [] {
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, static_cast<const void*>("no kernel that tpkit lists"));
  });
}

TPKIT_CHECK(nccl, a_failure_in_a_capture_does_not_wait_for_that_capture) {
  simulator::reset({.patience = 5});
  expect_throw<CommError>("network", [] {
    on_threads(2, [](const Host& host, const cuda::Device& gpu) {
      const nccl::Communicator world(host, gpu);
      const Tensor got = gpu.empty({1});
      start_swap(world, got).wait();
      gpu.synchronize();
      gpu.capture([&] {
        start_swap(world, got).wait();
        barrier(host);
        simulator::cut_network();
        start_swap(world, got).wait();
      });
    });
  });
}

/// The graph outlives the communicator, whose end must not wait for it.
TPKIT_CHECK(nccl, a_replayed_exchange_has_a_deadline) {
  expect_throw<TimeoutError>("for rank 1 in the replay of a graph", [] {
    on_threads(2, [](const Host& host, const cuda::Device& gpu) {
      std::function<bool()> replay;
      const nccl::Communicator world(host, gpu, {.timeout = Seconds(2)});
      const Tensor got = gpu.empty({1});
      start_swap(world, got).wait();
      replay = gpu.capture([&] { start_swap(world, got).wait(); });
      replay();
      expect_close(values_of(gpu, got), {1. - world.rank()}, 0, "the peer's rank");
      if (world.rank() == 1) return std::this_thread::sleep_for(Seconds(3.5));
      replay();
      gpu.synchronize();
    });
  });
}

TPKIT_CHECK(nccl, a_dropped_communicator_serves_the_next_split) {
  nccl::run_threads(3, [](const nccl::Communicator& world) {
    std::optional<nccl::Communicator> kept;
    for (int round = 0; round < 4; ++round) {
      const nccl::Communicator part = world.split(world.rank() % 2, -world.rank());
      expect_collectives(part, {5}, DType::f32);
      if (world.rank() == 2 && round == 0) kept = part;
    }
  });
  // The pair needs a second one, since rank 2 still holds the first.
  const Index made = simulator::counters().nccl_communicators;
  expect(made == 1 + 2 * 2, "twelve splits made ", made, " communicators");
}

TPKIT_CHECK(nccl, works_without_a_thread_for_each_exchange) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  const std::shared_ptr<void> restore(nullptr, [](void*) { unsetenv("NCCL_COMM_BLOCKING"); });
  nccl::run_threads(3, expect_working<nccl::Communicator>);
  expect(simulator::counters().nccl_threads == 0, "blocking communicators started threads");
}

/// Rank 0 waits for a message that rank 1 does not send, and rank 1 does `other` instead.
inline void wait_in_vain(const nccl::Options& options,
                         const std::function<void(const nccl::Communicator&)>& other) {
  on_threads(2, [&](const Host& host, const cuda::Device& gpu) {
    const nccl::Communicator world(host, gpu, options);
    barrier(world);  // Connects them, so that it is a kernel that waits.
    if (world.rank() == 1) return other(world);
    const Message message{1, gpu.empty({4})};
    world.exchange({}, {&message, 1}).wait();
    gpu.download(message.data);
    expect(false, "a download returned what never arrived");
  });
}

TPKIT_CHECK(nccl, a_silent_peer_ends_at_the_deadline) {
  expect_throw<TimeoutError>("rank 0 waited 2 s for rank 1", [] {
    wait_in_vain({.timeout = Seconds(2)},
                 [](const auto&) { std::this_thread::sleep_for(Seconds(3.5)); });
  });
}

TPKIT_CHECK(nccl, a_failing_peer_stops_the_others) {
  expect_throw<FileError>("no such weights", [] {
    wait_in_vain({}, [](const auto&) {
      std::this_thread::sleep_for(Seconds(0.2));  // Its clean-up then meets a waiting kernel.
      throw FileError("no such weights");
    });
  });
  expect_throw<PeerError>("rank 1 failed: gave up", [] {
    wait_in_vain({}, [](const auto& world) { world.abort("gave up"); });
  });
}

TPKIT_CHECK(nccl, a_network_error_is_reported) {
  expect_throw<CommError>("network",
                          [] { wait_in_vain({}, [](const auto&) { simulator::cut_network(); }); });
}

/// The rank's own thread is stuck inside CUDA, and the communicator is gone before the download.
TPKIT_CHECK(nccl, the_watchdog_frees_a_blocked_thread) {
  on_threads(2, [](const Host& host, const cuda::Device& gpu) {
    std::optional<nccl::Communicator> world(std::in_place, host, gpu,
                                            nccl::Options{.timeout = Seconds(2)});
    barrier(*world);
    if (host.rank() == 1) return;
    const Message message{1, gpu.empty({4})};
    world->exchange({}, {&message, 1}).wait();
    cuda::detail::check(cudaStreamSynchronize(gpu.stream()), "cudaStreamSynchronize");
    world.reset();
    expect_throw<TimeoutError>("for rank 1", [&] { gpu.download(message.data); });
  });
}

/// Aborting waits for rank 1's kernel, which has a distant deadline and must hear of the failure.
TPKIT_CHECK(nccl, a_watchdog_inside_nccl_holds_up_nobody) {
  const auto start = detail::Clock::now();
  expect_throw<TimeoutError>("rank 0 waited 2 s", [] {
    on_threads(2, [](const Host& host, const cuda::Device& gpu) {
      const nccl::Communicator world(host, gpu, {.timeout = Seconds(host.rank() == 0 ? 2 : 600)});
      barrier(world);
      const Message message{1 - host.rank(), gpu.empty({4})};
      world.exchange({}, {&message, 1}).wait();
      if (host.rank() == 0) cudaStreamSynchronize(gpu.stream());
      gpu.download(message.data);
    });
  });
  expect(detail::Clock::now() - start < Seconds(25), "the ranks ended only when the machine did");
}

TPKIT_CHECK(nccl, disagreement_is_named) {
  expect_throw<MismatchError>("ranks disagree", [] {
    nccl::run_threads(2, [](const nccl::Communicator& world) {
      all_reduce(world, zeros(world.device(), {3 + world.rank()}));
    });
  });
}

TPKIT_CHECK(nccl, disagreement_between_known_calls_is_named_when_asked) {
  expect_throw<MismatchError>("ranks disagree", [] {
    const auto body = [](const nccl::Communicator& world) {
      for (const Index size : {3, 4, 3 + world.rank()})
        all_reduce(world, zeros(world.device(), {size}));
    };
    nccl::run_threads(2, body, {.check_agreement = true});
  });
}

/// Like a CUDA-aware MPI, it opens the GPU memory that it is given to other processes.
struct OverIpc : Host {
  auto exchange(std::span<const Message> sends, std::span<const Message> receives) const {
    for (const auto messages : {sends, receives}) {
      for (const Message& message : messages) {
        cudaIpcMemHandle_t handle;
        if (message.data.memory() == Memory::device)
          cuda::detail::check(cudaIpcGetMemHandle(&handle, message.data.address()),
                              "cudaIpcGetMemHandle");
      }
    }
    return Host::exchange(sends, receives);
  }
  OverIpc split(int color, int key) const { return {Host::split(color, key)}; }
};

TPKIT_CHECK(staged, conforms) {
  for (const cuda::Staging staging : {cuda::Staging::pinned, cuda::Staging::none}) {
    on_threads(3, [&](const Host& host, const cuda::Device& gpu) {
      expect_working(cuda::StagedCommunicator(OverIpc{host}, gpu, staging));
    });
  }
  cudaIpcMemHandle_t handle;
  expect(cudaIpcGetMemHandle(&handle, device.empty({1}).address()) != cudaSuccess,
         "the pool's memory should have no IPC handle");
}

}  // namespace tpkit::checks
