# The fault matrix. It is also the share of the tests that always runs under the sanitizers.

function(tpkit_add_faults program sanitizer)
  target_sources(tpkit_sanitized_${sanitizer} PRIVATE cells.cpp)
  add_executable(${program} main.cpp)
  target_link_libraries(${program} PRIVATE tpkit_sanitized_${sanitizer})
  tpkit_sanitize(${program} ${sanitizer})
  target_link_options(${program} PRIVATE LINKER:--wrap=_ZnwmSt11align_val_t)  # See main.cpp.
endfunction()

function(tpkit_matrix_test name program)
  tpkit_test(${name} ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/matrix.py
             $<TARGET_FILE:${program}> ${ARGN})
  if(NOT nccl IN_LIST ARGN)
    tpkit_without_cublaslt(${name})
  endif()
endfunction()

tpkit_add_faults(tpkit_faults asan)
tpkit_matrix_test(faults.threads tpkit_faults threads)

if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_add_faults(tpkit_faults_tsan tsan)
  set_target_properties(tpkit_faults_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  tpkit_matrix_test(faults.threads.tsan tpkit_faults_tsan threads)
endif()

if(TARGET tpkit::mpi)
  target_link_libraries(tpkit_sanitized_asan PRIVATE MPI::MPI_CXX)
  target_compile_definitions(tpkit_sanitized_asan PRIVATE TPKIT_HAS_MPI)
  tpkit_matrix_test(faults.mpi tpkit_faults mpi ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3)
else()
  tpkit_skipped_test(faults.mpi "MPI was not found")
endif()

if(TARGET tpkit_simulator_asan)
  target_compile_definitions(tpkit_sanitized_asan PRIVATE TPKIT_HAS_SIMULATOR)
  tpkit_matrix_test(faults.simulated_nccl tpkit_faults nccl)
else()
  tpkit_skipped_test(faults.simulated_nccl "CUDA is turned off, or its toolkit or NCCL was not found")
endif()
