// The checks' own source, for a C++ compiler.
#include "checks/all.cu"
