// Compiled twice with different settings, once as FIRST, and linked into one program.

#include <iostream>

#include <tpkit/cpu/device.hpp>

void describe_in_second();
void describe_in_second(const tpkit::cpu::Device& device);

namespace {

void describe(const tpkit::cpu::Device& device) {
  std::cout << "threads " << device.options().threads << ", library "
            << (device.options().library != nullptr) << '\n';
}

}  // namespace

#ifdef FIRST
int main() {
  const tpkit::cpu::Device device({.threads = 2});
  describe(device);
#ifdef PASS_THE_DEVICE
  describe_in_second(device);
#else
  describe_in_second();
#endif
}
#else
void describe_in_second() { describe(tpkit::cpu::Device({.threads = 2})); }
void describe_in_second(const tpkit::cpu::Device& device) { describe(device); }
#endif
