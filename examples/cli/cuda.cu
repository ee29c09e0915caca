#include <iostream>

#include "tpkit/comm/threads.hpp"
#include "tpkit/cuda/staged_communicator.cuh"
#include "tpkit/nccl/communicator.cuh"

#include "cuda.hpp"
#include "cuda_cudnn.hpp"
#include "doctor_cuda.cuh"
#include "run.hpp"

namespace cli {
namespace {

using namespace tpkit;

cuda::Device open_gpu(int gpu, const GpuOptions& options) {
  cuda::Options chosen{.gpu = gpu, .graphs = !options.no_graphs};
#ifdef TPKIT_HAS_CUDNN
  if (options.cudnn.value_or(true)) chosen.attention_library = cudnn_library();
#else
  const std::string lack = "this tpkit was built without cudnn-frontend";
  if (options.cudnn.value_or(false)) throw InvalidArgument(lack);
#ifdef __CUDACC__  // The simulator never has it.
  if (!options.cudnn && gpu == 0)
    std::cerr << "note: tpkit's kernels replace cuDNN in attention: " + lack + '\n';
#endif
#endif
  return cuda::Device(chosen);
}

nccl::Options nccl_options(const GpuOptions& options) {
  return {.native_collectives = options.transport == Transport::nccl_native};
}

/// All transports behind one type, so that the models are compiled once.
using GpuWorld = AnyCommunicator<cuda::Device>;

struct Task {
  int ranks;
  std::function<void(const GpuWorld&)> on_rank;
};

/// The arguments are those of `prepare`.
Task task_for(const RunOptions& options, std::optional<int> processes, bool talkative) {
  if (options.doctor) {
    const int ranks = ranks_asked(options, processes).value_or(cuda::gpu_count());
    if (talkative) print_gpus();
    return {ranks, doctor_on_gpu};
  }
  const Job job = prepare(options, processes, talkative);
  return {job.plan.mesh().ranks(),
          [job](const GpuWorld& world) { run_job(world, job, DType::bf16); }};
}

void run_beside(const Processes& host, const GpuOptions& options, const Task& task) {
  const int gpus = cuda::gpu_count();
  if (options.transport == Transport::staged || host.world.size() == 1) {
    const cuda::Staging staging =
        host.cuda_aware && !options.no_cuda_aware ? cuda::Staging::none : cuda::Staging::pinned;
    return task.on_rank(
        cuda::StagedCommunicator(host.world, open_gpu(host.local_rank % gpus, options), staging));
  }
  // A scheduler may show each process only its own GPU.
  const int gpu = gpus == 1 ? 0 : host.local_rank;
  task.on_rank(nccl::Communicator(host.world, open_gpu(gpu, options), nccl_options(options)));
}

int run_on_threads(const GpuOptions& options, const Task& task) {
  const int gpus = cuda::gpu_count();
  if (task.ranks > gpus && options.transport != Transport::staged) {
    throw InvalidArgument(text("NCCL needs a GPU for each of the ", task.ranks,
                               " ranks, and this process sees ", gpus,
                               "; --transport staged lets ranks share one"));
  }
  return tpkit::run(std::vector<cuda::NoDevice>(static_cast<std::size_t>(task.ranks)),
                    [&](const HostWorld& threads) {
                      run_beside({threads, threads.rank(), false}, options, task);
                    });
}

void run_from_rendezvous(const RunOptions& options) {
  const auto place = nccl::Placement::from_environment();
  const Task task = task_for(options, place.ranks, place.rank == 0);
  task.on_rank(nccl::Communicator(place, options.gpu.rendezvous,
                                  open_gpu(place.local_rank, options.gpu),
                                  nccl_options(options.gpu)));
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
    run_beside(*processes, options.gpu, task_for(options, world.size(), world.rank() == 0));
  } else {
    return run_on_threads(options.gpu, task_for(options, {}, true));
  }
  return 0;
}

}  // namespace cli
