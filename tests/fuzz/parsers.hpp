#pragma once

#include <array>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tpkit/models/families.hpp"
#include "tpkit/partition/mesh_shape.hpp"

// What the fuzzers do with an input, and what the tests do with those kept in inputs/. An input is
// either accepted or refused with a FileError or, for a mesh, an InvalidArgument. Anything else
// that is thrown is a fault.

namespace tests::fuzz {

using namespace tpkit;

inline void expect(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

template <class Refusal = FileError>
void accepted_or_refused(auto action) {
  try {
    action();
  } catch (const Refusal& error) {
    expect(printable(error.what()) == error.what(), "a message holds control codes");
  }
}

inline Path written(const Path& path, std::string_view content) {
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

inline void read_as_models(const Checkpoint& checkpoint) {
  accepted_or_refused([&] {
    const WeightSource source = WeightSource::shapes();
    read_decoder(checkpoint, decoder_families()).weights(source);
    unused_tensors(checkpoint, source.statement().schema());
  });
  accepted_or_refused([&] { WanConfig::read(checkpoint).weights(WeightSource::shapes()); });
  accepted_or_refused([&] { unused_tensors(checkpoint, H3Config::read(checkpoint).schema()); });
}

/// A fuzzer seldom keeps a length in step with what it counts. So an input that starts with a brace
/// is a header on one line and then the data, and is given its length here.
inline std::string with_header_length(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const std::uint64_t length = std::min(input.find('\n'), input.size());
  return std::string(reinterpret_cast<const char*>(&length), 8) +
         std::string(input).erase(length, 1);
}

inline void safetensors(std::string_view input, const Path& scratch) {
  const std::string content = with_header_length(input);
  accepted_or_refused([&] {
    // From the heap first, where a sanitizer knows the bounds to the byte.
    for (const auto& [name, tensor] : detail::parse_safetensors(content, "input").tensors)
      to_values<double>(tensor);
    const Checkpoint checkpoint(written(scratch / "input.safetensors", content));
    for (const auto& [name, tensor] : checkpoint.tensors())
      accepted_or_refused([&] { read_linear(checkpoint, name.substr(0, name.rfind('.'))); });
    read_as_models(checkpoint);
    read_adapter({scratch / "input.safetensors"});
  });
}

inline void gguf(std::string_view input, const Path& scratch) {
  accepted_or_refused([&] {
    // From the heap first, where a sanitizer knows the bounds to the byte.
    const std::string content(input);
    const detail::GgufFile file = detail::parse_gguf(content, "input");
    for (const auto& [key, value] : file.values) file.json(key);
    for (const auto& [name, matrix] :
         detail::gguf_weights(file, detail::gguf_config(file)).matrices)
      detail::host_values(matrix);
    const Checkpoint checkpoint(written(scratch / "input.gguf", input));
    accepted_or_refused([&] { read_sampling(checkpoint); });
    read_decoder(checkpoint, decoder_families()).weights(WeightSource(checkpoint));
  });
}

inline void index(std::string_view input, const Path& scratch) {
  const Path folder = scratch / "sharded";
  if (std::filesystem::create_directory(folder)) {
    write_safetensors(scratch / "outside", {{"outside", host_zeros({1})}});
    write_safetensors(folder / "1", {{"a", host_zeros({1})}, {"b", host_zeros({2})}});
    write_safetensors(folder / "2", {{"c", host_zeros({3})}});
  }
  accepted_or_refused([&] {
    const Checkpoint checkpoint(written(folder / "model.safetensors.index.json", input));
    expect(!checkpoint.contains("outside"), "an index reached outside its folder");
  });
}

inline void config(std::string_view input, const Path& /*scratch*/) {
  const H3Config small{8, 1, 12, 8, 1, 1, 4, 4, 4, 4, 4, 4};
  static const TensorMap tensors = random_weights(small.schema(), 1);
  accepted_or_refused([&] {
    const Config parsed = Config::parse(input, "input");
    expect(Config::parse(detail::to_text(parsed.json()), "copy").json() == parsed.json(),
           "a config changed by being written and read");
    read_as_models(Checkpoint(tensors, parsed));
    detail::LayerSetting(parsed, "lora_alpha", "alpha_pattern").of("model.layers.0.mlp.up_proj");
    detail::require_plain_lora(parsed);
  });
}

inline void mesh(std::string_view input, const Path& /*scratch*/) {
  accepted_or_refused<InvalidArgument>([&] {
    const MeshShape shape = MeshShape::parse(input);
    for (const Axis& axis : shape.axes()) {
      expect(shape.coordinate(shape.ranks() - 1, axis.name) == axis.size - 1,
             "the last rank is not last along every axis");
    }
    if (printable(input) == input)
      expect(MeshShape::parse(detail::concat(shape)) == shape, "a mesh does not print as it reads");
  });
}

struct Parser {
  const char* name;
  void (*read)(std::string_view input, const Path& scratch);
};

inline constexpr std::array parsers{Parser{"safetensors", safetensors}, Parser{"gguf", gguf},
                                    Parser{"index", index}, Parser{"config", config},
                                    Parser{"mesh", mesh}};

}  // namespace tests::fuzz
