// One cell of the fault matrix: tpkit_faults TRANSPORT PLACE FAULT FOLDER. matrix.py runs them all,
// and says what each must print.

#include <new>

#include "cells.hpp"

// The linker calls this in place of the aligned `operator new`. A sanitizer's own would end the
// process where the standard one throws.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void* __wrap__ZnwmSt11align_val_t(std::size_t bytes, std::align_val_t alignment) {
  if (void* block = operator new(bytes, alignment, std::nothrow)) return block;
  throw std::bad_alloc();
}

int main(int argc, char** argv) try { return faults::run_cell(argc, argv); } catch (...) {
  return 2;
}
