// Instantiates the tensor-core kernels alone, so that the assembler can be told to refuse spills.
#include "tpkit/cuda/attention_tensor_core.cuh"
