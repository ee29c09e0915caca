// Eight staggered requests through one engine: build/bin/engine MODEL MESH
// They share a system prompt, and one is cancelled. It prints each reply as it ends, and then how
// many tokens went through the model.

#include <iostream>
#include <map>
#include <vector>

#include <tpkit/all.hpp>

int main(int argc, char** argv) try {
  if (argc != 3) throw tpkit::Error("usage: engine MODEL MESH");
  const tpkit::Checkpoint checkpoint(argv[1]);
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);

  std::map<tpkit::RequestId, std::vector<tpkit::Index>> replies;
  const auto on_event = [&](const tpkit::ReplyEvent& event) {
    if (event.id >= 0) replies[event.request].push_back(event.id);
    if (event.finish == tpkit::Finish::none) return;
    std::cout << (event.finish == tpkit::Finish::cancelled ? "cancelled:" : "finished:");
    for (const tpkit::Index id : replies[event.request]) std::cout << ' ' << id;
    std::cout << '\n';
  };
  const auto request = [&](tpkit::Index number) {
    std::vector<tpkit::Index> prompt(30, 1);  // The system prompt, then a question of two tokens.
    prompt.insert(prompt.end(), {2 + number, 2});
    return tpkit::GenerationRequest{.prompt = prompt,
                                    .count = 10,
                                    .sampling = {.temperature = 0.8, .seed = 1},
                                    .stop = {},  // Usually tpkit::EndIds::read(checkpoint).ids.
                                    .on_event = on_event};
  };

  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Decoder model(tpkit::Mesh(world, shape, {.exact = true}), checkpoint);
    tpkit::Engine engine(model, {.chunk = 256, .tokens = 4096});

    std::vector<tpkit::RequestId> ids;
    for (tpkit::Index step = 0; step < 8; ++step) {
      if (world.rank() == 0) {
        ids.push_back(engine.submit(request(step)));
        if (step == 5) engine.cancel(ids[2]);
      }
      engine.step();
    }
    while (engine.step()) {
    }

    const tpkit::EngineStats stats = engine.stats();
    if (world.rank() == 0)
      std::cout << stats.computed << " computed, " << stats.reused << " reused\n";
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
