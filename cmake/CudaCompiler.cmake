# How this project's own CUDA programs are built. None of it reaches users of the library.

set(TPKIT_CUDA_ARCHITECTURES 80 90a-real 100a-real 120a-real CACHE STRING
    "The GPUs for which the tests read the kernels' machine code")
# The default is this machine's GPUs. PTX that the driver translates keeps to the instructions of
# its own generation, so a machine without one compiles for Hopper too, whose FP8 Ampere lacks.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "(8|9|[1-9][0-9])[.][0-9]" found "${listed}")
  string(REPLACE "." "" found "${found}")
  list(REMOVE_DUPLICATES found)
  if(NOT found)
    set(found 80-real 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${found} CACHE STRING "The GPUs that the command is compiled for")
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
string(REPLACE "-O3" "-O2" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
