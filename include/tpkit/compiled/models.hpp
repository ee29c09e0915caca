#pragma once

#include "tpkit/compiled/layers.hpp"
#include "tpkit/models/families.hpp"

#ifdef TPKIT_HAS_MPI
#include "tpkit/mpi/communicator.hpp"
#endif

// tpkit::compiled holds every family over `AnyCommunicator`, and the decoder also over the
// communicators of threads and of MPI.

// NOLINTBEGIN(bugprone-macro-parentheses): EXTERN is a keyword, or nothing, and Comm is a type.
#define TPKIT_DECODER_INSTANCES(EXTERN, Comm)                                 \
  EXTERN template class Decoder<Comm>;                                        \
  EXTERN template Tensor generate(const Decoder<Comm>&, const DecoderInputs&, \
                                  const GenerateOptions&);

#define TPKIT_MODEL_INSTANCES(EXTERN)                                           \
  namespace tpkit {                                                             \
  EXTERN template void Checkpoint::open<>(const Path&);                         \
  EXTERN template std::vector<DecoderFamily> decoder_families<>();              \
  EXTERN template class Stages<AnyCommunicator<cpu::Device>>;                   \
  EXTERN template class detail::ExpertShare<AnyCommunicator<cpu::Device>>;      \
  EXTERN template class Experts<AnyCommunicator<cpu::Device>>;                  \
  TPKIT_DECODER_INSTANCES(EXTERN, AnyCommunicator<cpu::Device>)                 \
  EXTERN template class H3<AnyCommunicator<cpu::Device>>;                       \
  EXTERN template class Wan<AnyCommunicator<cpu::Device>>;                      \
  EXTERN template std::vector<Family<AnyCommunicator<cpu::Device>>> families(); \
  }

#define TPKIT_THREAD_INSTANCES(EXTERN)                                                   \
  namespace tpkit {                                                                      \
  EXTERN template int run(const std::vector<cpu::Device>&,                               \
                          const std::function<void(const cpu::Communicator&)>&,          \
                          const CommOptions&);                                           \
  EXTERN template void run_threads(const std::vector<cpu::Device>&,                      \
                                   const std::function<void(const cpu::Communicator&)>&, \
                                   const CommOptions&);                                  \
  EXTERN template class Mesh<cpu::Communicator>;                                         \
  TPKIT_DECODER_INSTANCES(EXTERN, cpu::Communicator)                                     \
  }

#define TPKIT_MPI_INSTANCES(EXTERN)                  \
  namespace tpkit {                                  \
  EXTERN template class Mesh<mpi::Communicator>;     \
  TPKIT_DECODER_INSTANCES(EXTERN, mpi::Communicator) \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_MODEL_INSTANCES(extern)
TPKIT_THREAD_INSTANCES(extern)
#ifdef TPKIT_HAS_MPI
TPKIT_MPI_INSTANCES(extern)
#endif
