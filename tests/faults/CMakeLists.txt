# The fault matrix. It is also the share of the tests that always runs under the sanitizers.

# Without OpenMP, whose threads ThreadSanitizer cannot follow.
function(tpkit_add_faults program sanitizers)
  add_executable(${program} main.cpp)
  target_link_libraries(${program} PRIVATE ${ARGN} tpkit_headers tpkit_warnings)
  target_compile_options(${program} PRIVATE -O0 -g1)
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
    target_compile_options(${program} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all)
    target_link_options(${program} PRIVATE -fsanitize=${sanitizers})
  endif()
endfunction()

set(matrix ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/matrix.py)

# The simulator comes first, since its headers stand in for some of tpkit's.
tpkit_add_faults(tpkit_faults address,undefined $<TARGET_NAME_IF_EXISTS:tpkit_simulator_asan>)
tpkit_test(faults.threads ${matrix} $<TARGET_FILE:tpkit_faults> threads)

if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_add_faults(tpkit_faults_tsan thread)
  # clang-tidy reads the source once, in its lighter form.
  set_target_properties(tpkit_faults PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  tpkit_test(faults.threads.tsan ${matrix} $<TARGET_FILE:tpkit_faults_tsan> threads)
endif()

if(TARGET tpkit::mpi)
  target_link_libraries(tpkit_faults PRIVATE MPI::MPI_CXX)
  target_compile_definitions(tpkit_faults PRIVATE TPKIT_HAS_MPI)
  tpkit_test(faults.mpi ${matrix} $<TARGET_FILE:tpkit_faults> mpi
             ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3)
else()
  tpkit_skipped_test(faults.mpi "MPI was not found")
endif()

if(TARGET tpkit_simulator_asan)
  target_compile_definitions(tpkit_faults PRIVATE TPKIT_HAS_SIMULATOR)
  tpkit_test(faults.simulated_nccl ${matrix} $<TARGET_FILE:tpkit_faults> nccl)
else()
  tpkit_skipped_test(faults.simulated_nccl "CUDA is turned off, or its toolkit or NCCL was not found")
endif()
