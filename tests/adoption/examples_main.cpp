// Runs the example whose name this program is called by. Examples.cmake writes the two .inl files.

#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "tpkit/all.hpp"

#include "example_sources.inl"

namespace {

using Main = std::function<int(int, char**)>;

Main with_arguments(int (*entry)(int, char**)) { return entry; }
Main with_arguments(int (*entry)()) {
  return [entry](int /*argc*/, char** /*argv*/) { return entry(); };
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, Main> examples{
#include "example_table.inl"
  };
  const auto found = examples.find(std::filesystem::path(argv[0]).filename());
  if (found != examples.end()) return found->second(argc, argv);
  std::cerr << "start this program through the link that has an example's name\n";
  return 2;
}
