#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tpkit/comm/mesh.hpp"
#include "tpkit/decoder/generation_config.hpp"
#include "tpkit/diffusion/denoising.hpp"
#include "tpkit/io/checkpoint.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/partition/experts.hpp"

#include "train_options.hpp"

namespace cli {

inline constexpr int max_threads = 4096;

enum class DeviceKind : std::uint8_t { cpu, cuda };

/// How tensors get from one GPU to another.
enum class Transport : std::uint8_t { nccl, nccl_native, staged };

struct GpuOptions {
  Transport transport = Transport::nccl;
  std::string rendezvous;
  std::optional<bool> cudnn;  ///< Without it, cuDNN is used if the build has it.
  bool no_graphs = false;
  bool no_cuda_aware = false;
};

struct GenerateFlags {
  std::optional<tpkit::Index> count;  ///< Without it, nothing is generated.
  std::optional<double> temperature;
  std::optional<tpkit::Index> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<std::uint64_t> seed;
  bool sample = false;
  bool no_generation_config = false;
  bool stop = false;
  bool no_logits = false;

  /// The model's own settings, changed by the flags. The choice is greedy unless a flag asks to
  /// sample.
  tpkit::Sampling sampling(const tpkit::Checkpoint& checkpoint) const {
    const bool draws = temperature ? *temperature > 0 : sample || top_k || top_p || min_p;
    const tpkit::Sampling own = no_generation_config
                                    ? tpkit::Sampling{.temperature = draws ? 1.0 : 0}
                                    : read_sampling(checkpoint, draws);
    return {temperature.value_or(own.temperature),
            top_k.value_or(own.top_k),
            top_p.value_or(own.top_p),
            seed.value_or(0),
            min_p.value_or(own.min_p),
            repetition_penalty.value_or(own.repetition_penalty)};
  }
};

/// Of `run`, `sample`, `train` and `doctor`.
struct RunOptions {
  std::string model;
  std::string input;
  std::string output;
  std::string trace;
  std::optional<std::string> mesh;
  std::vector<double> shares;
  std::optional<int> ranks;
  std::optional<tpkit::DType> dtype;
  std::optional<tpkit::Index> tokens;
  GenerateFlags generate;
  tpkit::CheckpointOptions reading;
  DeviceKind device = DeviceKind::cpu;
  GpuOptions gpu;
  tpkit::MeshOptions traffic;
  tpkit::ExpertOptions experts;
  bool check = false;
  bool overwrite = false;
  bool offload = false;
  std::optional<tpkit::ClipOptions> clip;  ///< Of `sample`.
  std::optional<TrainOptions> train;
  bool doctor = false;
};

struct ConvertCommand {
  std::string input;
  std::string output;
  tpkit::CheckpointOptions reading;
  tpkit::ConvertOptions converting;
};

struct PlanCommand {
  std::string model;
  std::optional<std::string> mesh;
  std::vector<double> shares;
  tpkit::ExpertOptions experts;
  std::optional<int> ranks;
  std::optional<tpkit::Index> tokens;
  std::optional<tpkit::DType> dtype;
  DeviceKind device = DeviceKind::cpu;
  std::optional<double> memory;  ///< In bytes.
  std::optional<double> teraflops;
  std::optional<double> link;     ///< In GB/s.
  std::optional<double> latency;  ///< In microseconds.
  int ranks_per_host = 0;
  std::optional<double> network;  ///< In GB/s.
  tpkit::ClipOptions clip;        ///< It has no width unless a clip is planned.
  tpkit::Index prompt_tokens = 512;
  tpkit::Index keyframes = 0;
  std::optional<tpkit::DType> weights;  ///< With u8 for NVFP4.
  bool offload = false;
  std::optional<double> fetch;  ///< In GB/s.
  bool exact = false;
  bool json = false;
};

struct Arguments {
  std::optional<RunOptions> run{};
  std::optional<ConvertCommand> convert{};
  std::optional<PlanCommand> plan{};
  std::string help{};  ///< If none is set.
};

/// Throws tpkit::InvalidArgument.
Arguments parse_arguments(int argc, char** argv);

}  // namespace cli
