# How this project's own CUDA programs are built. None of it reaches users of the library.

set(TPKIT_CUDA_ARCHITECTURES 80 90a-real 100a-real 120a-real)
# Ampere's code comes with PTX, which the driver translates for every later GPU.
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "The GPUs that the command is compiled for")
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
string(REPLACE "-O3" "-O2" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
