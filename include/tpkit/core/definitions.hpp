#pragma once

// Some non-template functions are slow to compile. Their definitions are marked TPKIT_INLINE and
// lie under `#if TPKIT_DEFINITIONS`. In a header-only build they are inline functions. A program
// that links tpkit::compiled sees only their declarations, and one source of that library defines
// them.

#if defined(TPKIT_COMPILING_DEFINITIONS)
#define TPKIT_DEFINITIONS 1
#define TPKIT_INLINE
#elif defined(TPKIT_COMPILED)
#define TPKIT_DEFINITIONS 0
#else
#define TPKIT_DEFINITIONS 1
#define TPKIT_INLINE inline
#endif
