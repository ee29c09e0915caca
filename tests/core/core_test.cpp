#include <sys/mman.h>

#include "tpkit/ops/math.hpp"

#include "support/float64.hpp"

namespace tests {
namespace {

/// Every finite code decodes by the definition, and every midpoint rounds to the even neighbour.
template <class T>
void check_every_code(int exponent_bits, int mantissa_bits, int largest_code) {
  using Bits = decltype(T::bits);
  const int sign = 1 << (exponent_bits + mantissa_bits);
  int wrong = 0;
  for (int code = 0; code <= largest_code; ++code) {
    const auto value = static_cast<float>(float64::decode(code, exponent_bits, mantissa_bits));
    wrong += T::from_bits(static_cast<Bits>(code)) != value ||
             T::from_bits(static_cast<Bits>(code | sign)) != -value;
    wrong += T(value).bits != code || T(-value).bits != (code | sign);
    if (code == largest_code) continue;
    const auto middle =
        static_cast<float>((value + float64::decode(code + 1, exponent_bits, mantissa_bits)) / 2);
    wrong += T(middle).bits != code + code % 2;
    wrong += T(std::nextafter(middle, 0.F)).bits != code ||
             T(std::nextafter(middle, INFINITY)).bits != code + 1;
  }
  CHECK(wrong == 0);
}

}  // namespace

TEST_SUITE("core") {
  TEST_CASE("narrow floats convert exactly, and round to nearest even") {
    check_every_code<BFloat16>(8, 7, 0x7f7f);
    check_every_code<Float16>(5, 10, 0x7bff);
    check_every_code<E4M3>(4, 3, 0x7e);
    check_every_code<E5M2>(5, 2, 0x7b);
    check_every_code<E2M1>(2, 1, 7);
  }

  TEST_CASE("16-bit floats overflow, smaller ones saturate, and NaN is kept where there is one") {
    CHECK(Float16(65520.F) == INFINITY);
    CHECK(BFloat16(-INFINITY) == -INFINITY);
    CHECK(E4M3(465.F) == 448);
    CHECK(E4M3(-INFINITY) == -448);
    CHECK(E5M2(INFINITY) == 57344);
    CHECK(E5M2::from_bits(0x7c) == INFINITY);
    CHECK(E2M1(-100.F) == -6);
    CHECK(E2M1(NAN) == 6);
    for (const float value :
         {float{Float16(NAN)}, float{BFloat16(NAN)}, float{E4M3(NAN)}, float{E5M2(NAN)}})
      CHECK(std::isnan(value));
  }

  TEST_CASE("the kernels' exponential follows the standard one") {
    double worst = 0;
    for (int step = -8700; step < 8800; ++step) {
      const float x = static_cast<float>(step) / 100;
      worst = std::max(worst, std::abs(detail::exponential(x) / std::exp(double{x}) - 1));
    }
    CHECK(worst < 2e-7);
    CHECK(detail::exponential(-INFINITY) == 0);
    CHECK(detail::exponential(1000) == INFINITY);
    CHECK(std::isnan(detail::exponential(NAN)));
  }

  TEST_CASE("views pick the right elements and share their owner's memory") {
    Tensor part = tabulate({2, 3, 4}, [](Index i) { return i; })
                      .slice(-1, {1, 3})
                      .select(0, 1)
                      .transpose(0, 1);
    CHECK(to_values<int>(part) == std::vector{13, 17, 21, 14, 18, 22});
    CHECK_FALSE(part.is_contiguous());
    CHECK(part.unflatten(1, {3, 1}).flatten(1, 2).strides() == Strides{1, 4});
    CHECK_FAILS(InvalidArgument, "needs a copy", part.flatten(0, 1));
    CHECK_FAILS(InvalidArgument, "[2, 5) is outside dimension 1 of shape [2, 3]",
                part.slice(1, {2, 5}));
    CHECK_FAILS(InvalidArgument, "has no dimension -3", part.size(-3));
    CHECK_FAILS(InvalidArgument, "expected elements of i32, got f32", part.data<int>());
    CHECK_FAILS(InvalidArgument, "overflows", host_tensor({Index{1} << 40, Index{1} << 40}));
  }

  TEST_CASE("a view reaches past 2^31 elements") {
    const Index tokens = 99866;
    const Index stride = 21504;
    const std::size_t bytes = detail::to_size(tokens * stride * 2);
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(pages != MAP_FAILED);
    const Tensor qkv = Tensor::borrow(static_cast<Float16*>(pages), {tokens, 3, 56, 128});
    CHECK(qkv.select(1, 0).select(0, tokens - 1).data<Float16>() - qkv.data<Float16>() ==
          2147496960);

    const Tensor values = host_clone(Random(1).normal({56, 128}), DType::f16);
    host_copy(qkv.select(1, 2).select(0, tokens - 1), values);
    const Tensor channel = qkv.select(1, 2).select(1, 55).slice(1, {120, 128});
    CHECK(same_bytes(contiguous(cpu::Device(), channel).select(0, tokens - 1),
                     values.select(0, 55).slice(0, {120, 128})));
    munmap(pages, bytes);
  }

  TEST_CASE("ranks divide the cores among them") {
    const int all = cpu::threads_per_rank();
    CHECK(all <= std::ssize(cpu::detail::allowed_cores()));
    for (const int ranks : {2, 3, 64})
      CHECK(cpu::threads_per_rank(ranks) * ranks <=
            std::max<Index>(std::ssize(cpu::detail::allowed_cores()), ranks));
  }
}

}  // namespace tests
