// The simulator's idea of where each lane's elements lie, against CuTe's tables for the hardware.

#include <doctest/doctest.h>
// clang-format off: the traits need the tensor header first.
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
// clang-format on

#include "simulator/twins.hpp"

using namespace tpkit::simulator;

namespace {

template <class Layout>
std::size_t index_in(std::size_t lane, std::size_t element) {
  return static_cast<std::size_t>(Layout{}(static_cast<int>(lane), static_cast<int>(element)));
}

/// Labels each element in shared memory with CuTe's number for it, and sees where the labels land.
template <class Instruction>
void check_loads(void (*twin)(Warp&)) {
  using Traits = cute::Copy_Traits<Instruction>;
  constexpr std::size_t bits = 16;
  Warp warp{};
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t i = 0; i < 8; ++i) {
      const std::size_t label = index_in<typename Traits::SrcLayout>(lane, i * bits) / bits;
      warp[lane].r[4 + i / 2] |= static_cast<std::uint32_t>(label << (i % 2 * bits));
    }
  }
  twin(warp);
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t i = 0; i < 8; ++i) {
      CHECK(half_at(warp[lane].r, i) ==
            index_in<typename Traits::DstLayout>(lane, i * bits) / bits);
    }
  }
}

}  // namespace

TEST_CASE_TEMPLATE("mma fragments", Instruction, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                   cute::SM80_16x8x16_F32F16F16F32_TN) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    for (std::size_t i = 0; i < 8; ++i) {
      const Position a = position_in_a(lane, i);
      CHECK(a.row + 16 * a.column == index_in<typename Traits::ALayout>(lane, i));
    }
    for (std::size_t i = 0; i < 4; ++i) {
      const Position b = position_in_b(lane, i);
      const Position c = position_in_c(lane, i);
      CHECK(b.column + 8 * b.row == index_in<typename Traits::BLayout>(lane, i));
      CHECK(c.row + 16 * c.column == index_in<typename Traits::CLayout>(lane, i));
    }
  }
}

TEST_CASE("ldmatrix") {
  check_loads<cute::SM75_U32x4_LDSM_N>(twin::load_matrices<false>);
  check_loads<cute::SM75_U16x8_LDSM_T>(twin::load_matrices<true>);
}

int main(int argc, char** argv) { return doctest::Context(argc, argv).run(); }
