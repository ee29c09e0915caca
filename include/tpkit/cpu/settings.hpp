#pragma once

// The CPU's code differs with OpenMP and with OpenBLAS, so `tpkit::cpu` lies in an inline namespace
// that is named after those settings. Source files that are built differently then share none of
// it, and passing a device or a communicator from one to the other is a link error that shows the
// setting. Every header of this folder reaches this one before it opens the namespace.

#if defined(_OPENMP) && defined(TPKIT_HAS_OPENBLAS)
#define TPKIT_CPU_SETTINGS with_openmp_and_openblas
#elif defined(_OPENMP)
#define TPKIT_CPU_SETTINGS with_openmp_only
#elif defined(TPKIT_HAS_OPENBLAS)
#define TPKIT_CPU_SETTINGS with_openblas_only
#else
#define TPKIT_CPU_SETTINGS without_openmp_or_openblas
#endif

namespace tpkit {
// The tag also renames a function that only returns something of the CPU's.
inline namespace TPKIT_CPU_SETTINGS __attribute__((abi_tag)) {
  namespace cpu {}
}  // namespace TPKIT_CPU_SETTINGS
}  // namespace tpkit

#undef TPKIT_CPU_SETTINGS
