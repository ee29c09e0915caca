#pragma once

#include "tpkit/compiled/models.hpp"
#include "tpkit/compiled/training.hpp"

#include "support/support.hpp"

namespace tests {

inline constexpr Tolerance training_tolerance{.of_largest = 1e-4};

/// The tensors of the fixture `name`.safetensors.
inline TensorMap fixture_tensors(const std::string& name) {
  return read_safetensors(fixture(name + ".safetensors")).tensors;
}

/// Calls `check` on each mesh, written like "dp=2,tp=2".
inline void on_meshes(const std::vector<std::string>& meshes,
                      const std::function<void(const Mesh<World>&)>& check) {
  for (const std::string& text : meshes) {
    const MeshShape shape = MeshShape::parse(text);
    on_ranks(shape.ranks(), [&](const World& world) {
      INFO("mesh ", shape);
      check(Mesh(world, shape));
    });
  }
}

/// Holds rank 0's `got` to the tensors of `want` whose names start with `prefix`.
inline void check_named(const World& world, const TensorMap& got, const TensorMap& want,
                        const std::string& prefix, Tolerance tolerance = training_tolerance) {
  if (world.rank() != 0) return;
  std::size_t count = 0;
  for (const auto& entry : want) {
    if (!entry.first.starts_with(prefix)) continue;
    INFO(entry.first);
    CHECK(compare(got.at(entry.first.substr(prefix.size())), entry.second, tolerance));
    ++count;
  }
  CHECK(got.size() == count);
}

inline H3Inputs h3_inputs(const Path& folder) {
  TensorMap in = read_safetensors(folder / "case.safetensors").tensors;
  return {in["hidden_states"], in["audio_hidden_states"], in["encoder_hidden_states"],
          in["video_indices"], in["audio_indices"],       in["text_indices"],
          in["timestep"],      in["timestep_indices"],    in["token_tags"],
          in["position_ids"]};
}

/// A Llama with seeded weights, whose config has the `sizes`, written as JSON.
inline Checkpoint seeded_llama(const char* sizes) {
  const Config config =
      Config::parse(sizes, "the config").with_defaults(R"({"model_type": "llama"})");
  const WeightSource source = WeightSource::shapes();
  llama_spec(config).weights(source);
  return Checkpoint(random_weights(source.statement().schema(), 1), config);
}

/// The outline on the CPU of the model that `config` describes.
inline ModelOutline planned_outline(const auto& config, const WeightSource& source, DType dtype) {
  config.weights(source);
  return outline_of(config.sizes(), source.statement(), dtype, cpu::Device::weight_dtype);
}

/// The options for an H3 whose fused qkv_proj has that `order`.
inline CheckpointOptions with_qkv_order(const char* order) {
  return {.hints = Metadata{{"qkv-order", order}}};
}

/// A Llama with a trainer and one batch.
struct LlamaRun {
  LlamaRun(const Mesh<World>& mesh, const Path& folder, const std::string& case_name,
           const TrainerOptions& options = {}, const ModelOptions& building = {})
      : checkpoint(folder),
        batch(read_safetensors(folder / (case_name + "case.safetensors")).tensors),
        model(mesh, checkpoint, building),
        trainer(mesh, model.parameters(), checkpoint, options) {}

  float backward(const BackwardOptions& options = {}) {
    return model.backward({batch["input_ids"], batch["attention_mask"]}, batch["labels"], options);
  }

  /// The loss before each step.
  Tensor train(Index steps, const BackwardOptions& options = {}) {
    std::vector<float> losses;
    for (Index step = 0; step < steps; ++step) {
      losses.push_back(backward(options));
      trainer.step();
    }
    return from_values(losses);
  }

  Checkpoint checkpoint;
  TensorMap batch;
  Decoder<World> model;
  Trainer<World> trainer;
};

/// A folder that all ranks of a test share, also when they are processes.
class SharedFolder {
 public:
  explicit SharedFolder(const World& world) : world_(world) {
    if (world.rank() == 0) own_.emplace();
    const std::string mine = own_ ? own_->path().native() : "";
    const Tensor letters = from_values(std::vector<std::uint8_t>(mine.begin(), mine.end()));
    const auto all = to_values<std::uint8_t>(all_gather_along_dim(world, letters, 0));
    path = std::string(all.begin(), all.end());
  }

  /// Once all ranks are done with it.
  void close() const { barrier(world_); }

  Path path;

 private:
  World world_;
  std::optional<TemporaryFolder> own_;
};

}  // namespace tests
