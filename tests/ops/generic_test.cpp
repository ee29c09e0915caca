#include "tpkit/comm/threads.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/tape.hpp"
#include "tpkit/testing/conformance.hpp"

#include "ops/generic_device.hpp"
#include "support/float64.hpp"

// The generic products are tested beside the CPU's in cpu/product_test.cpp, and the generic
// attention in window_test.cpp.

namespace tests {

TEST_SUITE("ops") {
  TEST_CASE("a device with only generic kernels conforms, also to its claim to be exact") {
    CHECK_NOTHROW(run_threads(std::vector<GenericDevice>(3),
                              [](const auto& world) { check_conformance(world); }));
  }

  TEST_CASE("the generic transfer gives the CPU's bytes, in any type and with any strides") {
    Random random(1);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::e4m3, DType::i8,
                              DType::i64, DType::u16, DType::u64}) {
      for (const Shape& shape : {Shape{}, Shape{7}, Shape{3, 0}, Shape{2, 3, 1, 5}}) {
        for (int sources = 0; sources < 4; ++sources) {
          Tensors from;
          while (std::ssize(from) < sources) {
            const Tensor values =
                is_integer(dtype) ? random.integers(shape, {0, 100}) : random.normal(shape);
            from.push_back(scattered(host_clone(values, dtype), random));
          }
          for (const Reduction reduction : {Reduction::sum, Reduction::max}) {
            const Transfer got{scattered(filled(shape, 1, dtype), random), from};
            const Transfer want{host_tensor(shape, dtype), from};
            GenericDevice().transfer({&got, 1}, reduction);
            cpu::Device().transfer({&want, 1}, reduction);
            CHECK(same_bytes(got.to, want.to));
          }
        }
      }
    }
  }

  TEST_CASE("the generic attention takes heads that start inside a group, without a causal mask") {
    Random random(2);
    const Tensors qkv{random.normal({2, 5, 4, 3}), random.normal({2, 7, 2, 3}),
                      random.normal({2, 7, 2, 3})};
    const Tensor seed = random.normal(qkv[0].shape());
    const auto results = [&](const auto& device) {
      const Tape tape(device);
      const Tensors x{tape.watch(qkv[0]), tape.watch(qkv[1]), tape.watch(qkv[2])};
      const Tensor out = attention(device, x[0], x[1], x[2], {.heads = HeadShare{{1, 5}, 3}});
      tape.backward({out}, {seed});
      return Tensors{out.detached(), tape.gradient(x[0]), tape.gradient(x[1]), tape.gradient(x[2])};
    };
    const Tensors got = results(GenericDevice());
    const Tensors want = results(cpu::Device());
    for (std::size_t i = 0; i < 4; ++i) CHECK(compare(got[i], want[i], near_float64));
  }
}

}  // namespace tests
