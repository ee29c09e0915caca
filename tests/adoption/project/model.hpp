#pragma once

#include <tpkit/cpu/run.hpp>

#ifdef TPKIT_HAS_MPI
#include <tpkit/mpi/communicator.hpp>
using Comm = tpkit::mpi::Communicator;
#else
using Comm = tpkit::cpu::Communicator;
#endif

/// A seeded MLP of seeded tokens, split over `world`.
tpkit::Tensor run_model(const Comm& world);
