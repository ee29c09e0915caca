// One cell of the fault matrix: tpkit_faults TRANSPORT PLACE FAULT FOLDER. matrix.py runs them all,
// and says what each must print.

#include <cstdlib>
#include <new>

#include "cells.hpp"

// A sanitizer's own would end the process where the standard one throws.
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* block = nullptr;
  if (posix_memalign(&block, static_cast<std::size_t>(alignment), bytes) != 0)
    throw std::bad_alloc();
  return block;
}
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }

int main(int argc, char** argv) try { return faults::run_cell(argc, argv); } catch (...) {
  return 2;
}
