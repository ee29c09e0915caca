#pragma once

#include <optional>

#include "tpkit/comm/redistribute.hpp"
#include "tpkit/nccl/session.hpp"

namespace tpkit::nccl::detail {

/// A redistribution that is one of NCCL's own collectives. Every rank picks the same one, since the
/// choice depends on the layouts alone.
class NativeCollective {
 public:
  static std::optional<NativeCollective> of(const Move& move, Reduction reduction, int ranks) {
    const Shape& shape = move.from.shape();
    if (ranks == 1 || shape.count() == 0 || shape != move.to.shape()) return {};
    const Cut from = cut_of(move.from, ranks);
    const Cut to = cut_of(move.to, ranks);
    if (from == Cut::even && to == Cut::whole) return NativeCollective(Kind::all_gather, ncclUint8);
    const std::optional<ncclDataType_t> type = summed_as(move.local.dtype());
    if (from != Cut::whole || to == Cut::other || reduction != Reduction::sum || !type) return {};
    return NativeCollective(to == Cut::even ? Kind::reduce_scatter : Kind::all_reduce, *type);
  }

  /// Both tensors are contiguous.
  ncclResult_t post(const Tensor& out, const Tensor& in, ncclComm_t comm,
                    cudaStream_t stream) const {
    if (kind_ == Kind::all_gather) {
      return ncclAllGather(in.address(), out.address(), to_size(in.bytes()), type_, comm, stream);
    }
    const auto reduce = kind_ == Kind::all_reduce ? ncclAllReduce : ncclReduceScatter;
    return reduce(in.address(), out.address(), to_size(out.count()), type_, ncclSum, comm, stream);
  }

 private:
  enum class Kind : std::uint8_t { all_gather, reduce_scatter, all_reduce };
  /// `even`: rank r holds the r-th of equal, contiguous parts of the tensor's memory.
  enum class Cut : std::uint8_t { whole, even, other };

  NativeCollective(Kind kind, ncclDataType_t type) : kind_(kind), type_(type) {}

  static Cut cut_of(const Layout& layout, int ranks) {
    tpkit::detail::require_ranks(layout, ranks);
    Cut cut = Cut::whole;
    Index outer = 1;
    for (int dim = 0; dim < layout.shape().dims(); outer *= layout.shape()[dim++]) {
      if (!layout.is_split(dim)) continue;
      const Index size = layout.shape()[dim];
      if (outer != 1 || size % ranks != 0) return Cut::other;
      for (int rank = 0; rank < ranks; ++rank) {
        if (layout.share(rank, dim) != Ranges{Range{rank, rank + 1}.scaled(size / ranks)})
          return Cut::other;
      }
      cut = Cut::even;
    }
    return cut;
  }

  static std::optional<ncclDataType_t> summed_as(DType dtype) {
    switch (dtype) {
      case DType::f32: return ncclFloat32;
      case DType::bf16: return ncclBfloat16;
      case DType::f16: return ncclFloat16;
      default: return {};
    }
  }

  Kind kind_;
  ncclDataType_t type_;
};

}  // namespace tpkit::nccl::detail
