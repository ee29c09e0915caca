#pragma once

#include "tpkit/compiled/kernels.hpp"
#include "tpkit/compiled/rows.hpp"
#include "tpkit/ops/loss.hpp"
#include "tpkit/pipeline/run_schedule.hpp"
#include "tpkit/tpkit.hpp"

// What tpkit::compiled holds of the operations and layers. `AnyCommunicator` serves threads and MPI
// alike.

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a keyword, or nothing.
#define TPKIT_LAYER_INSTANCES(EXTERN)                                                              \
  namespace tpkit {                                                                                \
  EXTERN template Tensor activate(const cpu::Device&, const Tensor&, Activation, const Tensor&,    \
                                  SwigluClamp);                                                    \
  EXTERN template Tensor add(const cpu::Device&, const Tensor&, const Tensor&, const TaggedRows&); \
  EXTERN template Tensor concatenate(const cpu::Device&, const Tensors&, int);                     \
  EXTERN template Tensor normalize(const cpu::Device&, const Tensor&, const NormWeights&,          \
                                   const Modulation&);                                             \
  EXTERN template Tensor normalize_and_rotate(const cpu::Device&, const Tensor&, const HeadNorm&,  \
                                              const Rotation&);                                    \
  EXTERN template Tensor softmax(const cpu::Device&, const Tensor&);                               \
  EXTERN template TopK top_k(const cpu::Device&, const Tensor&, Index);                            \
  EXTERN template Tensor sum(const cpu::Device&, const Tensor&, float);                            \
  EXTERN template Tensor take_rows(const cpu::Device&, const Tensor&, const Tensor&, Index,        \
                                   std::optional<Index>);                                          \
  EXTERN template Tensor linear(const cpu::Device&, const Tensor&, const Linear&,                  \
                                std::optional<DType>);                                             \
  EXTERN template Tensor recompute(const cpu::Device&, const Tensors&,                             \
                                   const std::function<Tensor(const Tensors&)>&);                  \
  EXTERN template Tensor detail::affine(const cpu::Device&, const Tensor&, const Tensor&,          \
                                        const Tensor&, DType);                                     \
  EXTERN template PartialAttention detail::attend(const cpu::Device&, const Tensor&,               \
                                                  const Tensor&, const Tensor&,                    \
                                                  const AttentionOptions&, DType);                 \
  EXTERN template PartialAttention merge_attention(const cpu::Device&, const PartialAttention&,    \
                                                   const PartialAttention&);                       \
  EXTERN template Tensor redistribute(const AnyCommunicator<cpu::Device>&, const Move&, Reduction, \
                                      std::string_view);                                           \
  EXTERN template void run_schedule(const AnyCommunicator<cpu::Device>&, const Schedule&,          \
                                    const StageForward&, Pass);                                    \
  EXTERN template int run(const std::vector<cpu::Device>&,                                         \
                          const std::function<void(const ThreadCommunicator<cpu::Device>&)>&,      \
                          const CommOptions&);                                                     \
  EXTERN template void run_threads(                                                                \
      const std::vector<cpu::Device>&,                                                             \
      const std::function<void(const ThreadCommunicator<cpu::Device>&)>&, const CommOptions&);     \
  EXTERN template class Pending<AnyCommunicator<cpu::Device>>;                                     \
  EXTERN template class Mesh<AnyCommunicator<cpu::Device>>;                                        \
  EXTERN template class detail::LinearShare<AnyCommunicator<cpu::Device>>;                         \
  EXTERN template class ReplicatedLinear<AnyCommunicator<cpu::Device>>;                            \
  EXTERN template class ColumnParallelLinear<AnyCommunicator<cpu::Device>>;                        \
  EXTERN template class RowParallelLinear<AnyCommunicator<cpu::Device>>;                           \
  EXTERN template class Norm<AnyCommunicator<cpu::Device>>;                                        \
  EXTERN template class Mlp<AnyCommunicator<cpu::Device>>;                                         \
  EXTERN template class detail::AttentionHeads<AnyCommunicator<cpu::Device>>;                      \
  EXTERN template class CrossAttention<AnyCommunicator<cpu::Device>>;                              \
  EXTERN template class Attention<AnyCommunicator<cpu::Device>>;                                   \
  EXTERN template class VocabParallelEmbedding<AnyCommunicator<cpu::Device>>;                      \
  EXTERN template class VocabParallelHead<AnyCommunicator<cpu::Device>>;                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_LAYER_INSTANCES(extern)
