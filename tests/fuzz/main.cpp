// libFuzzer on the parser that TPKIT_FUZZ names. It writes scratch files where it is started.

#include <cstdlib>

#include "parsers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace tests::fuzz;
  const char* name = std::getenv("TPKIT_FUZZ");
  const auto* parser =
      std::ranges::find(parsers, std::string_view(name == nullptr ? "" : name), &Parser::name);
  expect(parser != parsers.end(), "set TPKIT_FUZZ to safetensors, gguf, index, config or mesh");
  parser->read({data, size}, ".");
  return 0;
}
