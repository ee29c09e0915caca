// The command's own GPU source, for a C++ compiler.
#include "cli/cuda.cu"
