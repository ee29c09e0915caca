#include <iostream>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cuda/staged_communicator.cuh"
#include "tpkit/nccl/communicator.cuh"

#include "cuda.hpp"
#include "cuda_cudnn.hpp"
#include "run.hpp"

namespace cli {
namespace {

using namespace tpkit;

cuda::Device open_gpu(int gpu, const GpuOptions& options) {
#ifdef TPKIT_HAS_CUDNN
  if (options.cudnn.value_or(true))
    return cuda::Device({.gpu = gpu, .attention_library = cudnn_library()});
#else
  const std::string lack = "this tpkit was built without cudnn-frontend";
  if (options.cudnn.value_or(false)) throw InvalidArgument(lack);
#ifdef __CUDACC__  // The simulator never has it.
  if (!options.cudnn && gpu == 0)
    std::cerr << "note: tpkit's kernels replace cuDNN in attention: " + lack + '\n';
#endif
#endif
  return cuda::Device({.gpu = gpu});
}

nccl::Options nccl_options(const GpuOptions& options) {
  return {.native_collectives = options.transport == Transport::nccl_native};
}

/// All transports behind one type, so that the models are compiled once.
void run(const AnyCommunicator<cuda::Device>& world, const Job& job) {
  run_job(world, job, DType::bf16);
}

void run_beside(const Processes& host, const Job& job) {
  const GpuOptions& options = job.options.gpu;
  const int gpus = cuda::gpu_count();
  if (options.transport == Transport::staged || host.world.size() == 1) {
    const cuda::Staging staging = host.cuda_aware ? cuda::Staging::none : cuda::Staging::pinned;
    return run(
        cuda::StagedCommunicator(host.world, open_gpu(host.local_rank % gpus, options), staging),
        job);
  }
  // A scheduler may show each process only its own GPU.
  const int gpu = gpus == 1 ? 0 : host.local_rank;
  run(nccl::Communicator(host.world, open_gpu(gpu, options), nccl_options(options)), job);
}

int run_on_threads(const Job& job) {
  const int ranks = job.plan.mesh().ranks();
  const int gpus = cuda::gpu_count();
  if (ranks > gpus && job.options.gpu.transport != Transport::staged) {
    throw InvalidArgument(text("NCCL needs a GPU for each of the ", ranks,
                               " ranks, and this process sees ", gpus,
                               "; --transport staged lets ranks share one"));
  }
  return tpkit::run(
      std::vector<cuda::NoDevice>(static_cast<std::size_t>(ranks)),
      [&](const HostWorld& threads) { run_beside({threads, threads.rank(), false}, job); });
}

void run_from_rendezvous(const RunOptions& options) {
  const auto place = nccl::Placement::from_environment();
  const Job job = prepare(options, place.ranks, place.rank == 0);
  run(nccl::Communicator(place, options.gpu.rendezvous, open_gpu(place.local_rank, options.gpu),
                         nccl_options(options.gpu)),
      job);
}

}  // namespace

int run_on_gpus(const RunOptions& options, const std::optional<Processes>& processes) {
  cuda::gpu_count();  // Without a GPU, that is the one thing to say.
  if (!options.gpu.rendezvous.empty()) {
    if (processes || options.gpu.transport == Transport::staged) {
      throw InvalidArgument(
          "--rendezvous starts NCCL by itself: use it without mpirun or --transport staged");
    }
    run_from_rendezvous(options);
  } else if (processes) {
    const HostWorld& world = processes->world;
    run_beside(*processes, prepare(options, world.size(), world.rank() == 0));
  } else {
    return run_on_threads(prepare(options, {}, true));
  }
  return 0;
}

}  // namespace cli
