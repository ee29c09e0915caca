#include "tpkit/cpu/run.hpp"

#include "support/training.hpp"

namespace tests {

TEST_SUITE("large") {
  TEST_CASE("a tiny model runs and trains a step on 1024 ranks, as on one") {
    const Path folder = fixture("llama_tied");
    const Checkpoint checkpoint(folder);
    const TensorMap batch = read_safetensors(folder / "training_case.safetensors").tensors;
    const DecoderInputs inputs{batch.at("input_ids"), batch.at("attention_mask")};
    const auto logits_after_a_step = [&](const MeshShape& shape) {
      Tensor logits;
      cpu::run_threads(shape.ranks(), [&](const World& world) {
        const Mesh mesh(world, shape);
        const Decoder<World> model(mesh, checkpoint);
        Trainer trainer(mesh, model.parameters(), checkpoint);
        model.backward(inputs, batch.at("labels"));
        trainer.step();
        const Tensor after = model.forward(inputs);
        if (world.rank() == 0) logits = after;
      });
      return logits;
    };
    const MeshShape mesh = MeshShape::parse("tp=2,sp=2,ring=16,fsdp=4,dp=2,pp=2");
    CHECK(compare(logits_after_a_step(mesh), logits_after_a_step({}), training_tolerance));
  }
}

}  // namespace tests
