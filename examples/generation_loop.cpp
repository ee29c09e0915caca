// A generation loop of one's own: build/bin/generation_loop MODEL MESH COUNT ID...
// Prints up to COUNT ids that continue the prompt of IDs. Then it goes back to the prompt, and
// prints the best continuation that starts with another id.

#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include <tpkit/all.hpp>

int main(int argc, char** argv) try {
  if (argc < 5) throw tpkit::Error("usage: generation_loop MODEL MESH COUNT ID...");
  const tpkit::MeshShape shape = tpkit::MeshShape::parse(argv[2]);
  const tpkit::Index count = std::stoll(argv[3]);
  std::vector<tpkit::Index> words;
  for (int i = 4; i < argc; ++i) words.push_back(std::stoll(argv[i]));

  const tpkit::Checkpoint checkpoint(argv[1]);
  const tpkit::DecoderSpec spec = tpkit::read_decoder(checkpoint, tpkit::decoder_families());
  const tpkit::EndIds end = tpkit::EndIds::read(checkpoint);
  const tpkit::Index length = std::ssize(words);
  const tpkit::Tensor prompt = tpkit::from_values(words, {1, length});
  const tpkit::Sampling sampling{.temperature = 0};

  return tpkit::cpu::run(shape.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::Decoder model(tpkit::Mesh(world, shape), checkpoint, spec);
    tpkit::DecoderCache cache = model.cache({.rewind = count});

    const auto go_on_from = [&](tpkit::Tensor ids) {
      for (tpkit::Index written = 1;; ++written) {
        const tpkit::Index id = tpkit::to_values<tpkit::Index>(ids)[0];
        const bool last = written >= count || end.contains(id);
        if (world.rank() == 0) std::cout << id << (last ? '\n' : ' ') << std::flush;
        if (last) return;
        ids = model.next({.input_ids = ids}, cache, sampling);
      }
    };
    const tpkit::Tensor first = model.next({.input_ids = prompt}, cache, sampling);
    go_on_from(first);

    cache.truncate(length - 1);
    const tpkit::Tensor step =
        model.step({.input_ids = prompt.slice(1, {length - 1, length})}, cache);
    const tpkit::Tensor logits = world.device().download(step);
    logits.data<float>()[*first.data<tpkit::Index>()] = -std::numeric_limits<float>::infinity();
    go_on_from(tpkit::choose_words(world.device(), tpkit::upload(world.device(), logits), sampling,
                                   cache.next_positions()));
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
