#include "cases.hpp"

// Batches of unequal sequences, through a decoder with SmolLM2-135M's widths but four blocks.

namespace bench {
namespace {

Decoder<World> short_decoder(const World& world, const std::string& window) {
  return {Mesh(world, MeshShape{{"tp", world.size()}}), small_llama(4, window)};
}

/// A row for each of the `lengths`, padded on the left to the longest.
DecoderInputs padded_rows(const std::vector<Index>& lengths) {
  const Shape shape{std::ssize(lengths), std::ranges::max(lengths)};
  std::vector<Index> mask;
  for (const Index length : lengths) {
    mask.resize(mask.size() + detail::to_size(shape[1] - length), 0);
    mask.resize(mask.size() + detail::to_size(length), 1);
  }
  return {Random(1).integers(shape, {0, small_llama_vocabulary}), from_values(mask, shape)};
}

/// The sequences of those `lengths` end to end in one row.
DecoderInputs packed_row(const std::vector<Index>& lengths) {
  Ranges sequences;
  for (const Index length : lengths) sequences.push_back({0, length});
  const Tensor positions = from_values(indices_of(sequences)).with_batch();
  return {.input_ids = Random(1).integers(positions.shape(), {0, small_llama_vocabulary}),
          .position_ids = positions};
}

std::vector<Index> repeated(const std::vector<Index>& lengths, Index times) {
  std::vector<Index> all;
  for (Index i = 0; i < times; ++i) all.insert(all.end(), lengths.begin(), lengths.end());
  return all;
}

void add_batch(const World& world, const std::string& name, const std::string& window,
               const std::function<DecoderInputs()>& make) {
  add_case("ragged/generate/" + name, [=](benchmark::State& state) {
    const Decoder model = short_decoder(world, window);
    const DecoderInputs inputs = make();
    measure(state, world, [&] { generate(model, inputs, {.count = 16}); });
  })->Iterations(2);
  add_case("ragged/train/" + name, [=](benchmark::State& state) {
    const Decoder model = short_decoder(world, window);
    const DecoderInputs inputs = make();
    measure(state, world, [&] { model.backward(inputs, inputs.input_ids); });
  })->Iterations(2);
}

}  // namespace

void add_ragged_cases(const World& world) {
  std::vector<Index> mixed(32, 10);
  mixed[0] = 2000;
  const std::vector<Index> even(16, 128);
  for (const Index times : {1, 10}) {
    const auto add = [&](const char* name, const char* window,
                         const std::function<DecoderInputs()>& make) {
      add_batch(world, detail::concat(name, "/x", times), window, make);
    };
    add("long", "null", [=] { return padded_rows(repeated({2000}, times)); });
    add("mixed", "null", [=] { return padded_rows(repeated(mixed, times)); });
    add("rows", "null", [=] { return padded_rows(repeated(even, times)); });
    add("packed", "null", [=] { return packed_row(repeated({100, 156}, 8 * times)); });
    add("window", "128", [=] { return padded_rows({1500 * times, 500 * times}); });
  }
}

}  // namespace bench
