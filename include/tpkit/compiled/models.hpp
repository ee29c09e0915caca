#pragma once

#include "tpkit/compiled/layers.hpp"
#include "tpkit/decoder/engine.hpp"
#include "tpkit/models/families.hpp"

// tpkit::compiled holds every family.

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a keyword, or nothing.
#define TPKIT_MODEL_INSTANCES(EXTERN)                                            \
  namespace tpkit {                                                              \
  EXTERN template class Stages<AnyCommunicator<cpu::Device>>;                    \
  EXTERN template class detail::ExpertShare<AnyCommunicator<cpu::Device>>;       \
  EXTERN template class Experts<AnyCommunicator<cpu::Device>>;                   \
  EXTERN template class DeltaNet<AnyCommunicator<cpu::Device>>;                  \
  EXTERN template class LatentAttention<AnyCommunicator<cpu::Device>>;           \
  EXTERN template class detail::Trunk<AnyCommunicator<cpu::Device>>;             \
  EXTERN template class DecoderBlock<AnyCommunicator<cpu::Device>>;              \
  EXTERN template class Decoder<AnyCommunicator<cpu::Device>>;                   \
  EXTERN template Tensor generate(const Decoder<AnyCommunicator<cpu::Device>>&,  \
                                  const DecoderInputs&, const GenerateOptions&); \
  EXTERN template class Engine<AnyCommunicator<cpu::Device>>;                    \
  EXTERN template class H3<AnyCommunicator<cpu::Device>>;                        \
  EXTERN template class Wan<AnyCommunicator<cpu::Device>>;                       \
  EXTERN template std::vector<Family<AnyCommunicator<cpu::Device>>> families();  \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_MODEL_INSTANCES(extern)
