#pragma once

#include "tpkit/mpi/handles.hpp"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

// What a job on GPUs asks of MPI. None of it needs CUDA.

namespace tpkit::mpi {

/// Whether MPI says that it can read and write a GPU's memory.
inline bool is_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) || defined(MPIX_GPU_SUPPORT_CUDA)  // Open MPI; MPICH 4.
  return MPIX_Query_cuda_support() != 0;
#else
  return false;
#endif
}

/// This rank's number among the ranks of `comm` on its host, which is usually the GPU to take. All
/// ranks of `comm` must call it.
inline int local_rank(MPI_Comm comm, Seconds timeout = detail::default_timeout()) {
  return detail::Handle(detail::Handle::on_host(comm, timeout)).rank();
}

}  // namespace tpkit::mpi
