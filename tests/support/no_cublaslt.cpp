// Stands in for cuBLASLt in tests that never call it. Testing.cmake says why.

#include <cstdio>
#include <cstdlib>

#define ABSENT(name)                                                                 \
  extern "C" void name() {                                                           \
    std::fputs("this test was to need no cuBLASLt, but called " #name "\n", stderr); \
    std::abort();                                                                    \
  }

ABSENT(cublasLtCreate)
ABSENT(cublasLtDestroy)
ABSENT(cublasLtGetStatusString)
ABSENT(cublasLtGetVersion)
ABSENT(cublasLtMatmul)
ABSENT(cublasLtMatmulAlgoGetHeuristic)
ABSENT(cublasLtMatmulDescGetAttribute)
ABSENT(cublasLtMatmulDescInit_internal)
ABSENT(cublasLtMatmulDescSetAttribute)
ABSENT(cublasLtMatmulPreferenceGetAttribute)
ABSENT(cublasLtMatmulPreferenceInit_internal)
ABSENT(cublasLtMatmulPreferenceSetAttribute)
ABSENT(cublasLtMatrixLayoutGetAttribute)
ABSENT(cublasLtMatrixLayoutInit_internal)
