#pragma once

#include "tpkit/ops/loss.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/tpkit.hpp"

#include "instances/kernels.hpp"

namespace instances {

using Cpu = tpkit::cpu::Device;
/// Threads and MPI alike.
using CpuWorld = tpkit::AnyCommunicator<Cpu>;

}  // namespace instances

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a keyword, or nothing.
#define TPKIT_LAYER_INSTANCES(EXTERN)                                                              \
  namespace tpkit {                                                                                \
  EXTERN template Tensor activate(const instances::Cpu&, const Tensor&, Activation,                \
                                  const Tensor&);                                                  \
  EXTERN template Tensor add(const instances::Cpu&, const Tensor&, const Tensor&,                  \
                             const TaggedRows&);                                                   \
  EXTERN template Tensor concatenate(const instances::Cpu&, const Tensors&, int);                  \
  EXTERN template Tensor normalize(const instances::Cpu&, const Tensor&, const NormWeights&,       \
                                   const Modulation&);                                             \
  EXTERN template Tensor normalize_and_rotate(const instances::Cpu&, const Tensor&,                \
                                              const HeadNorm&, const Rotation&);                   \
  EXTERN template Tensor softmax(const instances::Cpu&, const Tensor&);                            \
  EXTERN template TopK top_k(const instances::Cpu&, const Tensor&, Index);                         \
  EXTERN template Tensor sum(const instances::Cpu&, const Tensor&, float);                         \
  EXTERN template Tensor take_rows(const instances::Cpu&, const Tensor&, const Tensor&, Index,     \
                                   std::optional<Index>);                                          \
  EXTERN template Tensor linear(const instances::Cpu&, const Tensor&, const Linear&,               \
                                std::optional<DType>);                                             \
  EXTERN template Tensor recompute(const instances::Cpu&, const Tensors&,                          \
                                   const std::function<Tensor(const Tensors&)>&);                  \
  EXTERN template Tensor detail::affine(const instances::Cpu&, const Tensor&, const Tensor&,       \
                                        const Tensor&, DType);                                     \
  EXTERN template PartialAttention detail::attend(const instances::Cpu&, const Tensor&,            \
                                                  const Tensor&, const Tensor&,                    \
                                                  const AttentionOptions&, DType);                 \
  EXTERN template PartialAttention merge_attention(const instances::Cpu&, const PartialAttention&, \
                                                   const PartialAttention&);                       \
  EXTERN template Tensor redistribute(const instances::CpuWorld&, const Move&, Reduction,          \
                                      std::string_view);                                           \
  EXTERN template void run_schedule(const instances::CpuWorld&, const Schedule&,                   \
                                    const StageForward&, Pass);                                    \
  EXTERN template class Pending<instances::CpuWorld>;                                              \
  EXTERN template class Mesh<instances::CpuWorld>;                                                 \
  EXTERN template class detail::LinearShare<instances::CpuWorld>;                                  \
  EXTERN template class ReplicatedLinear<instances::CpuWorld>;                                     \
  EXTERN template class ColumnParallelLinear<instances::CpuWorld>;                                 \
  EXTERN template class RowParallelLinear<instances::CpuWorld>;                                    \
  EXTERN template class Norm<instances::CpuWorld>;                                                 \
  EXTERN template class Mlp<instances::CpuWorld>;                                                  \
  EXTERN template class detail::AttentionHeads<instances::CpuWorld>;                               \
  EXTERN template class CrossAttention<instances::CpuWorld>;                                       \
  EXTERN template class Attention<instances::CpuWorld>;                                            \
  EXTERN template class VocabParallelEmbedding<instances::CpuWorld>;                               \
  EXTERN template class VocabParallelHead<instances::CpuWorld>;                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_LAYER_INSTANCES(extern)
