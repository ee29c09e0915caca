#pragma once

#include <filesystem>
#include <functional>
#include <thread>

#include <unistd.h>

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
    check_conformance(nccl::Communicator({host.rank(), 3, host.rank()}, file, gpu));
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
    check_conformance(nccl::Communicator::adopt(handle, gpu));
    nccl::detail::check(ncclCommDestroy(handle), "destroying it, which is still the caller's job");
  });
}

TPKIT_CHECK(nccl, packs_once_and_never_waits) {
  on_threads(3, [](const Host& host, const cuda::Device& gpu) {
    const nccl::Communicator world(host, gpu);
    const SequenceParallelContext context(world, {.tokens = 17, .heads = 7, .head_dim = 8});
    const Ranges shares = balanced_ranges(17, 3);
    const Tensor x = gpu.empty({at(shares, host.rank()).size(), 7, 8});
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

/// Rank 0 waits for a message that rank 1 does not send, and rank 1 does `other` instead.
inline void wait_in_vain(const nccl::Options& options,
                         const std::function<void(const nccl::Communicator&)>& other) {
  on_threads(2, [&](const Host& host, const cuda::Device& gpu) {
    const nccl::Communicator world(host, gpu, options);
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
    wait_in_vain({}, [](const auto&) { throw FileError("no such weights"); });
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
    if (host.rank() == 1) return;
    const Message message{1, gpu.empty({4})};
    world->exchange({}, {&message, 1}).wait();
    cuda::detail::check(cudaStreamSynchronize(gpu.stream()), "cudaStreamSynchronize");
    world.reset();
    expect_throw<TimeoutError>("for rank 1", [&] { gpu.download(message.data); });
  });
}

TPKIT_CHECK(nccl, disagreement_is_named_when_asked) {
  expect_throw<MismatchError>("ranks disagree", [] {
    const auto body = [](const nccl::Communicator& world) {
      all_reduce(world, zeros(world.device(), {3 + world.rank()}));
    };
    nccl::run_threads(2, body, {.check_agreement = true});
  });
}

TPKIT_CHECK(staged, conforms) {
  for (const cuda::Staging staging : {cuda::Staging::pinned, cuda::Staging::none}) {
    on_threads(3, [&](const Host& host, const cuda::Device& gpu) {
      expect_working(cuda::StagedCommunicator(host, gpu, staging));
    });
  }
}

}  // namespace tpkit::checks
