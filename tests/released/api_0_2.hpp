// What the programs against release 0.2 share. Never edit it.

#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <doctest/doctest.h>
#include <unistd.h>

#include "tpkit/all.hpp"

namespace released_0_2 {

using namespace tpkit;
using Comm = AnyCommunicator<cpu::Device>;
using Floats = std::vector<float>;
using Indices = std::vector<Index>;

inline Path fixture(const std::string& name) { return Path(TPKIT_FIXTURES) / name; }
inline TensorMap stored(const std::string& name) {
  return read_safetensors(fixture(name + ".safetensors")).tensors;
}
inline Tensor ones(const Shape& shape) { return Random(1).normal(shape, 0, 1); }
inline float first(const Tensor& x) { return to_values<float>(x).at(0); }
inline Comparison near(const Tensor& got, const Tensor& want) {
  return compare(got, want, Tolerance{.of_largest = 1e-4});
}

struct Scratch {
  Scratch() { create_folder(path); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::filesystem::remove_all(path, ignored); }

  Path path = std::filesystem::temp_directory_path() / ("tpkit-0.2-" + std::to_string(getpid()));
  std::error_code ignored;
};

inline Decoder<Comm> decoder_of(const Mesh<Comm>& mesh, const Checkpoint& checkpoint,
                                const ModelOptions& options = {}) {
  return {mesh, checkpoint, read_decoder(checkpoint, decoder_families()), options};
}

}  // namespace released_0_2
