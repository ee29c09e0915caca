# The header-only targets that users link: tpkit::tpkit, and others where their library is found.
# The installed package reads this file and Cuda.cmake too, so it holds no path of the machine that
# made it. The caller sets tpkit_include_dir, and tpkit_imported to IMPORTED or to nothing.

option(TPKIT_WITH_MPI "Provide tpkit::mpi if MPI is found" ON)
option(TPKIT_WITH_OPENBLAS "Use OpenBLAS if it is found" ON)
option(TPKIT_WITH_OPENMP "Use threads within a rank if OpenMP is found" ON)

add_library(tpkit_headers INTERFACE ${tpkit_imported})
target_include_directories(tpkit_headers INTERFACE ${tpkit_include_dir})
target_compile_features(tpkit_headers INTERFACE cxx_std_20)
target_link_libraries(tpkit_headers INTERFACE Threads::Threads nlohmann_json::nlohmann_json)

add_library(tpkit_cpu INTERFACE ${tpkit_imported})
add_library(tpkit::tpkit ALIAS tpkit_cpu)
target_link_libraries(tpkit_cpu INTERFACE tpkit_headers Eigen3::Eigen)
# Ranks and their threads already fill the cores.
target_compile_definitions(tpkit_cpu INTERFACE EIGEN_DONT_PARALLELIZE)

if(TPKIT_WITH_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(tpkit_cpu INTERFACE OpenMP::OpenMP_CXX)
  endif()
endif()

if(TPKIT_WITH_OPENBLAS)
  find_library(TPKIT_OPENBLAS_LIBRARY openblas)
  find_path(TPKIT_OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas)
  if(TPKIT_OPENBLAS_LIBRARY AND TPKIT_OPENBLAS_INCLUDE_DIR)
    message(STATUS "Found OpenBLAS: ${TPKIT_OPENBLAS_LIBRARY}")
    target_include_directories(tpkit_cpu SYSTEM INTERFACE ${TPKIT_OPENBLAS_INCLUDE_DIR})
    target_link_libraries(tpkit_cpu INTERFACE ${TPKIT_OPENBLAS_LIBRARY})
    target_compile_definitions(tpkit_cpu INTERFACE TPKIT_HAS_OPENBLAS)
  endif()
endif()

if(TPKIT_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    add_library(tpkit_mpi INTERFACE ${tpkit_imported})
    add_library(tpkit::mpi ALIAS tpkit_mpi)
    target_link_libraries(tpkit_mpi INTERFACE tpkit::tpkit MPI::MPI_CXX)
    target_compile_definitions(tpkit_mpi INTERFACE TPKIT_HAS_MPI)
  endif()
endif()

find_package(dlpack QUIET NO_MODULE)
if(TARGET dlpack::dlpack)
  add_library(tpkit_dlpack INTERFACE ${tpkit_imported})
  add_library(tpkit::dlpack ALIAS tpkit_dlpack)
  target_link_libraries(tpkit_dlpack INTERFACE tpkit_headers dlpack::dlpack)
  target_compile_definitions(tpkit_dlpack INTERFACE TPKIT_HAS_DLPACK)
endif()
