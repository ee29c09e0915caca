#pragma once

// What g++ and clang spell differently.

#ifdef __NVCC__
#error "nvcc cannot compile tpkit's CPU device: use it, and mpi::Communicator, from a .cpp file"
#endif

#define TPKIT_PRAGMA(text) _Pragma(#text)

// Functions between BEGIN and END are compiled for `features`, whatever the command line says.
#ifdef __clang__
#define TPKIT_BEGIN_TARGET(features) \
  TPKIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TPKIT_END_TARGET TPKIT_PRAGMA(clang attribute pop)
#else
#define TPKIT_BEGIN_TARGET(features) \
  TPKIT_PRAGMA(GCC push_options) TPKIT_PRAGMA(GCC target(features))
#define TPKIT_END_TARGET TPKIT_PRAGMA(GCC pop_options)
#endif

// For a function that only prefetches. Unless it is inlined, g++ sees no effect and drops its
// calls.
#define TPKIT_PREFETCHES [[gnu::always_inline]] inline

// For a function whose plain loops must become vector code, which g++ does only at -O3.
#if defined(__clang__) || !defined(__OPTIMIZE__) || defined(__SANITIZE_ADDRESS__)
#define TPKIT_VECTORIZED [[gnu::flatten]]
#define TPKIT_INDEPENDENT_ITERATIONS
#else
#define TPKIT_VECTORIZED [[gnu::flatten, gnu::optimize("O3")]]
#define TPKIT_INDEPENDENT_ITERATIONS TPKIT_PRAGMA(GCC ivdep)
#endif
