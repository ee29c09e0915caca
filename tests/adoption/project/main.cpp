// Usage: user MODEL OUTPUT. Runs a decoder on all ranks, holds it to the results of transformers
// that lie beside it, and writes what it computed.

#include <iostream>

#include <tpkit/all.hpp>

#ifdef TPKIT_HAS_MPI
#include <tpkit/mpi/communicator.hpp>
#endif

int main(int argc, char** argv) {
  const auto run = [&](const auto& world) {
    if (argc != 3) throw tpkit::InvalidArgument("usage: user MODEL OUTPUT");
    const tpkit::Path folder = argv[1];
    const tpkit::Checkpoint checkpoint(folder / "model.safetensors");
    const tpkit::Decoder model(tpkit::Mesh(world, tpkit::MeshShape{{"tp", world.size()}}),
                               checkpoint, read_decoder(checkpoint, tpkit::decoder_families()));
    const tpkit::DecoderInputs prompt{
        .input_ids = tpkit::Checkpoint(folder / "case.safetensors").tensor("input_ids")};
    const tpkit::Tensor logits = model.forward(prompt);
    const tpkit::Tensor reply = generate(model, prompt, {.count = 12});

    const tpkit::Checkpoint expected(folder / "expected.safetensors");
    if (!compare(logits, expected.tensor("logits"), {.of_largest = 1e-4}) ||
        !compare(reply, expected.tensor("greedy")))
      throw tpkit::Error("the ranks do not give the answer of transformers");
    if (world.rank() != 0) return;
    tpkit::write_safetensors(argv[2], {{"logits", logits}, {"reply", reply}});
    std::cout << world.size() << " ranks: " << reply.shape() << '\n';
  };
#ifdef TPKIT_HAS_MPI
  return tpkit::mpi::run(argc, argv, run);
#else
  return tpkit::cpu::run(3, run);
#endif
}
