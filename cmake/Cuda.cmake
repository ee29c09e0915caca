# The header-only targets for GPUs, each where its library is found: tpkit::cuda, tpkit::nccl and
# tpkit::cudnn. Kernels are in .cuh headers, which the user's own nvcc compiles.

option(TPKIT_WITH_CUDA "Provide tpkit::cuda and tpkit::nccl if the CUDA toolkit is found" ON)
if(NOT TPKIT_WITH_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(NOT TARGET CUDA::cublasLt)
  message(STATUS "tpkit::cuda is skipped: no CUDA toolkit 12.8 or later was found")
  return()
endif()

add_library(tpkit_cuda INTERFACE ${tpkit_imported})
add_library(tpkit::cuda ALIAS tpkit_cuda)
target_link_libraries(tpkit_cuda INTERFACE tpkit_headers CUDA::cudart_static CUDA::cublasLt)
# CMake before 3.25.2 ignores a request for C++20 in .cu files.
target_compile_options(tpkit_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)

find_path(TPKIT_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(TPKIT_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT TPKIT_NCCL_INCLUDE_DIR OR NOT TPKIT_NCCL_LIBRARY)
  message(STATUS "tpkit::nccl, and CUDA in the command, are skipped: NCCL was not found")
  return()
endif()
add_library(tpkit_nccl INTERFACE ${tpkit_imported})
add_library(tpkit::nccl ALIAS tpkit_nccl)
target_include_directories(tpkit_nccl SYSTEM INTERFACE ${TPKIT_NCCL_INCLUDE_DIR})
target_link_libraries(tpkit_nccl INTERFACE tpkit::cuda ${TPKIT_NCCL_LIBRARY})

find_path(TPKIT_CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(TPKIT_CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(TPKIT_FETCH_CUDNN_FRONTEND AND TPKIT_CUDNN_INCLUDE_DIR AND TPKIT_CUDNN_LIBRARY
   AND NOT TPKIT_CUDNN_FRONTEND_DIR)
  include(${CMAKE_CURRENT_LIST_DIR}/FetchCudnnFrontend.cmake)
endif()
find_path(TPKIT_CUDNN_FRONTEND_DIR cudnn_frontend.h)
if(TPKIT_CUDNN_FRONTEND_DIR AND TPKIT_CUDNN_INCLUDE_DIR AND TPKIT_CUDNN_LIBRARY)
  add_library(tpkit_cudnn INTERFACE ${tpkit_imported})
  add_library(tpkit::cudnn ALIAS tpkit_cudnn)
  target_include_directories(tpkit_cudnn SYSTEM INTERFACE
    ${TPKIT_CUDNN_FRONTEND_DIR} ${TPKIT_CUDNN_INCLUDE_DIR})
  # CUDA::nvrtc would also link the driver, and a program would not start without one.
  target_link_libraries(tpkit_cudnn INTERFACE
    tpkit::cuda ${TPKIT_CUDNN_LIBRARY} ${CUDA_nvrtc_LIBRARY})
  target_compile_definitions(tpkit_cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
else()
  message(STATUS "tpkit::cudnn is skipped: cuDNN or cudnn-frontend was not found")
endif()
