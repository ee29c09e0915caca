// tpkit_compare_outputs GOT EXPECTED TOLERANCE [NAME] compares each tensor of one safetensors file,
// or just the one named, with its namesake in another. Floats may differ by TOLERANCE of the
// largest value, ids not at all. A NAME that ends in a dot is a prefix of the namesakes instead.

#include <iostream>

#include "tpkit/io/safetensors.hpp"
#include "tpkit/testing/compare.hpp"

int main(int argc, char** argv) try {
  using namespace tpkit;
  detail::require(argc == 4 || argc == 5,
                  "usage: tpkit_compare_outputs GOT EXPECTED TOLERANCE [NAME]");
  TensorMap got = read_safetensors(argv[1]).tensors;
  const std::string chosen = argc == 5 ? argv[4] : "";
  const std::string prefix = chosen.ends_with('.') ? chosen : "adamw_";
  if (argc == 5 && prefix != chosen) got = {{argv[4], got.at(argv[4])}};
  const TensorMap expected = read_safetensors(argv[2]).tensors;
  bool same = !got.empty();
  for (const auto& [name, tensor] : got) {
    const auto want = expected.find(expected.contains(name) ? name : prefix + name);
    detail::require(want != expected.end(), argv[2], " has no tensor ", name);
    const double tolerance = is_integer(tensor.dtype()) ? 0 : std::stod(argv[3]);
    const Comparison result = compare(tensor, want->second, {.of_largest = tolerance});
    std::cout << "  " << name << ": " << result << '\n';
    same = same && result;
  }
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
