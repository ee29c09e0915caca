// Needs nothing but the include folder.

#include <iostream>

#include <tpkit/partition/plan.hpp>
#include <tpkit/partition/segments.hpp>
#include <tpkit/quant/linear.hpp>

int main() {
  const tpkit::Nvfp4Linear whole{{tpkit::host_zeros({5, 40}, tpkit::DType::u8),
                                  tpkit::host_zeros({5, 5}, tpkit::DType::e4m3),
                                  tpkit::GlobalScale::of(1), 80}};
  for (const tpkit::Range range : tpkit::aligned_balanced_ranges(80, 3, tpkit::nvfp4_block)) {
    std::cout << slice_inputs(whole, range).linear.weight.codes.shape();
  }
}
