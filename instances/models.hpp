#pragma once

#include "tpkit/models/families.hpp"

#include "instances/layers.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a keyword, or nothing.
#define TPKIT_MODEL_INSTANCES(EXTERN)                                                        \
  namespace tpkit {                                                                          \
  EXTERN template class Stages<instances::CpuWorld>;                                         \
  EXTERN template class detail::ExpertShare<instances::CpuWorld>;                            \
  EXTERN template class Experts<instances::CpuWorld>;                                        \
  EXTERN template class Decoder<instances::CpuWorld>;                                        \
  EXTERN template class H3<instances::CpuWorld>;                                             \
  EXTERN template class Wan<instances::CpuWorld>;                                            \
  EXTERN template Tensor generate(const Decoder<instances::CpuWorld>&, const DecoderInputs&, \
                                  const GenerateOptions&);                                   \
  EXTERN template std::vector<Family<instances::CpuWorld>> families();                       \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_MODEL_INSTANCES(extern)
