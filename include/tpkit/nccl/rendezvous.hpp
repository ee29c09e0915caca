#pragma once

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>

#include <unistd.h>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/nccl/session.hpp"

// How ranks find each other: over a host communicator, or through nothing but a file.

namespace tpkit::nccl {

/// A process's place in a job.
struct Placement {
  int rank;        ///< This process's number in the job, from 0.
  int ranks;       ///< The number of processes in the job.
  int local_rank;  ///< Its number among the job's processes on this host: usually the GPU to take.

  /// Reads the variables RANK, WORLD_SIZE and LOCAL_RANK, which torchrun and most other launchers
  /// set. Throws if one is missing or is not a whole number.
  static Placement from_environment() {
    const Placement placement{variable("RANK"), variable("WORLD_SIZE"), variable("LOCAL_RANK")};
    detail::require(placement.rank < placement.ranks, "RANK is ", placement.rank,
                    " but WORLD_SIZE is ", placement.ranks);
    return placement;
  }

 private:
  static int variable(const char* name) {
    const char* setting = std::getenv(name);
    detail::require(setting != nullptr, "the environment variable ", name, " is not set");
    const std::string_view text = setting;
    int value = -1;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    detail::require(error == std::errc{} && end == text.data() + text.size() && value >= 0, name,
                    " must be a whole number, got \"", printable(text), '"');
    return value;
  }
};

namespace detail {

inline ncclUniqueId new_id() {
  ncclUniqueId id;
  check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return id;
}

/// Rank 0 makes the id and sends it to the others.
template <Communicator Host>
ncclUniqueId shared_id(const Host& host) {
  const Tensor bytes = host_tensor({sizeof(ncclUniqueId)}, DType::u8);
  if (host.rank() == 0) {
    const ncclUniqueId id = new_id();
    std::memcpy(bytes.address(), &id, sizeof(id));
  }
  share_bytes(host, bytes, 0, Call("starting NCCL"));
  return load<ncclUniqueId>(bytes.address());
}

/// Between ranks of one process NCCL may access a peer's buffers directly, but other GPUs cannot
/// access a stream-ordered memory pool until they are granted access. Returns whether any other
/// rank is a thread of this process.
template <Communicator Host>
bool open_memory_to_threads(const Host& host, int gpu) {
  using cuda::detail::check;
  Call call("starting NCCL");
  call.values = {getpid(), gpu};
  const std::vector<Call> ranks = gather_calls(host, call);
  for (const Call& rank : ranks) {
    const auto other = static_cast<int>(rank.values[1]);
    // A process on another host may have the same id, and opening to its GPU does no harm.
    if (rank.values[0] != getpid() || other == gpu || other >= cuda::gpu_count()) continue;
    int reachable = 0;
    check(cudaDeviceCanAccessPeer(&reachable, other, gpu), "cudaDeviceCanAccessPeer");
    if (reachable == 0) continue;
    cudaMemPool_t pool = nullptr;
    check(cudaDeviceGetMemPool(&pool, gpu), "cudaDeviceGetMemPool");
    const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, other},
                                   cudaMemAccessFlagsProtReadWrite};
    check(cudaMemPoolSetAccess(pool, &access, 1), "cudaMemPoolSetAccess");
  }
  return std::ranges::count(ranks, getpid(), [](const Call& rank) { return rank.values[0]; }) > 1;
}

/// Rank 0 makes the id and writes it to a file, which the others wait for. The destructor removes
/// the file: keep this object until NCCL has started, by when all ranks have read the id.
class Rendezvous {
 public:
  Rendezvous(const std::filesystem::path& file, int rank, Seconds timeout) {
    rank == 0 ? publish(file) : await(file, rank, timeout);
  }
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous() {
    std::error_code ignored;
    if (!published_.empty()) std::filesystem::remove(published_, ignored);
  }

  const ncclUniqueId& id() const { return id_; }

 private:
  void publish(const std::filesystem::path& file) {
    std::error_code error;
    require<FileError>(!exists(std::filesystem::symlink_status(file, error)),
                       "the rendezvous file ", file, " exists already; each job needs a new one");
    id_ = new_id();
    // Write and then rename, so that readers never see a partial file.
    const std::filesystem::path draft = file.string() + ".partial";
    const bool written =
        std::ofstream(draft, std::ios::binary).write(id_.internal, sizeof(id_)).flush().good();
    if (written) std::filesystem::rename(draft, file, error);
    require<FileError>(written && !error, "cannot write the rendezvous file ", file);
    published_ = file;
  }

  void await(const std::filesystem::path& file, int rank, Seconds timeout) {
    const Clock::time_point deadline = deadline_after(timeout);
    std::ifstream in(file, std::ios::binary);
    for (; !in.is_open(); in.open(file, std::ios::binary)) {
      require<TimeoutError>(Clock::now() < deadline, "rank ", rank, " waited ", timeout.count(),
                            " s for rank 0 to write the rendezvous file ", file);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    require<FileError>(
        in.read(id_.internal, sizeof(id_)) && in.peek() == std::ifstream::traits_type::eof(),
        "the rendezvous file ", file, " does not hold an NCCL id");
  }

  ncclUniqueId id_{};
  std::filesystem::path published_;
};

}  // namespace detail
}  // namespace tpkit::nccl
