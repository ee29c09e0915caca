// Trains a new adapter for a decoder, saves it and loads it again:
//   build/bin/text_adapter MODEL MESH DATA.safetensors STEPS FOLDER

#include <iostream>
#include <string>

#include <tpkit/all.hpp>

int main(int argc, char** argv) try {
  if (argc != 6) throw tpkit::Error("usage: text_adapter MODEL MESH DATA STEPS FOLDER");
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);
  const tpkit::Examples data = tpkit::Examples::from(tpkit::read_safetensors(argv[3]).tensors);
  const tpkit::Index steps = std::stoll(argv[4]);
  const std::string folder = argv[5];

  const tpkit::Checkpoint base(argv[1]);
  const tpkit::DecoderSpec spec = tpkit::read_decoder(base, tpkit::decoder_families());
  const tpkit::WeightSource source(base);
  spec.weights(source);
  const tpkit::Checkpoint adapted =
      base.with(tpkit::new_adapter(source.statement(), {.rank = 4, .alpha = 8}));

  tpkit::cpu::run_threads(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Mesh mesh(world, shape);
    const tpkit::Decoder model(mesh, adapted, spec);
    tpkit::Trainer trainer(mesh, model.parameters(), adapted, {.adamw = {.learning_rate = 1e-3}});
    trainer.claim(folder, adapted);
    tpkit::RowOrder order(data.rows(), /*shuffle=*/1);
    while (trainer.steps() < steps) {
      const tpkit::Examples batch = data.select(order.next(8));
      const float loss = model.backward({batch.input_ids, batch.attention_mask}, batch.labels);
      trainer.step();
      if (world.rank() == 0) std::cout << "loss " << loss << '\n';
    }
    trainer.export_weights(folder, adapted);
  });

  const tpkit::Checkpoint tuned(argv[1], {.adapters = {{folder, /*scale*/ 1}}});
  tpkit::cpu::run_threads(1, [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Decoder model(tpkit::Mesh(world, tpkit::MeshShape{}), tuned, spec);
    std::cout << "loaded " << model.loss({data.input_ids, data.attention_mask}, data.labels)
              << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
