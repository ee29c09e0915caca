// cudnn-frontend's own validation of every kind of graph, for each architecture, without a GPU.

#include <doctest/doctest.h>

#include "cudnn_validation.hpp"

namespace {

using namespace tpkit;
using tpkit::cuda::FusedAttention;

/// Validation reads no element.
Tensor outline(const Shape& shape, DType dtype) {
  static std::byte nothing;
  return {&nothing, dtype, shape, row_major_strides(shape), Memory::device};
}

FusedAttention fused_of(DType dtype, Index head_dim, bool backward) {
  const Tensor like_q = outline({2, 300, 4, head_dim}, dtype);
  const Tensor like_k = outline({2, 517, 2, head_dim}, dtype);
  FusedAttention fused{outline({2, 300, 3, 4, head_dim}, dtype).select(2, 0), like_k, like_k,
                       like_q, outline({2, 4, 300, 1}, DType::f32).transpose(1, 2)};
  if (backward) {
    fused.d_out = fused.d_q = like_q;
    fused.d_k = fused.d_v = like_k;
  }
  return fused;
}

void validate_every_mask(FusedAttention fused, int capability) {
  using Bound = std::optional<Index>;
  const auto bias = [&](Index rows) {
    return outline({2, rows, 1, 640}, fused.q.dtype()).slice(3, {0, 517});
  };
  for (const Tensor& each : {Tensor{}, bias(1), bias(300)}) {
    for (const Bound ahead : {Bound{}, Bound{0}, Bound{217}}) {
      for (const Bound behind : {Bound{}, Bound{0}, Bound{99}}) {
        fused.bias = each;
        fused.ahead = ahead;
        fused.behind = behind;
        CHECK_NOTHROW(validate_cudnn_graph(fused, capability));
      }
    }
  }
}

}  // namespace

TEST_CASE("cudnn-frontend accepts each graph") {
  for (const int capability : {80, 90, 100, 120}) {
    for (const bool backward : {false, true}) {
      CAPTURE(capability);
      CAPTURE(backward);
      validate_every_mask(fused_of(DType::bf16, 128, backward), capability);
      validate_every_mask(fused_of(DType::f16, 64, backward), capability);
    }
  }
}

TEST_CASE("cudnn-frontend refuses what cuDNN cannot run") {
  const auto refuses = [](const FusedAttention& fused, const char* words) {
    CHECK_THROWS_WITH(validate_cudnn_graph(fused, 80), doctest::Contains(words));
  };
  refuses(fused_of(DType::bf16, 100, false), "multiple of 8");
  refuses(fused_of(DType::bf16, 256, true), "128");
}

int main(int argc, char** argv) { return doctest::Context(argc, argv).run(); }
