find_package(doctest REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)

add_library(tpkit_doctest STATIC doctest.cpp)
target_link_libraries(tpkit_doctest PUBLIC doctest::doctest Threads::Threads)
target_compile_definitions(tpkit_doctest INTERFACE
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS TPKIT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

# Most of a test file's compile time is the library's, so the files are compiled in two groups.
set(lower main.cpp core_test.cpp partition_test.cpp collectives_test.cpp transports_test.cpp
          product_test.cpp ops_test.cpp gradients_test.cpp sequence_parallel_test.cpp
          schedule_test.cpp io_test.cpp quant_test.cpp views_test.cpp
          released/api_0_1_plug_ins.cpp)
set(upper layers_test.cpp models_test.cpp dialects_test.cpp training_test.cpp fp8_training_test.cpp
          snapshot_test.cpp pipeline_test.cpp manual.cpp released/api_0_1.cpp cost_model_test.cpp)
add_executable(tpkit_tests ${upper} ${lower})
target_link_libraries(tpkit_tests PRIVATE tpkit_program tpkit::eigen tpkit_doctest)
target_compile_options(tpkit_tests PRIVATE -O1)
set_target_properties(tpkit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${lower} PROPERTIES UNITY_GROUP lower)
set_source_files_properties(${upper} PROPERTIES UNITY_GROUP upper)

# As a user without OpenBLAS or OpenMP builds it.
add_executable(tpkit_plain_tests product_test.cpp product_main.cpp)
target_link_libraries(tpkit_plain_tests PRIVATE tpkit::eigen tpkit_warnings tpkit_doctest)
target_compile_options(tpkit_plain_tests PRIVATE -O1)

# Lets MPI run as root and with more ranks than cores, on this machine only.
set(TPKIT_TEST_ENVIRONMENT TPKIT_TIMEOUT=120
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_hwloc_base_binding_policy=none
  OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_odls_base_sigkill_timeout=0)

set(TPKIT_TEST_SECONDS 600)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  set(TPKIT_TEST_SECONDS 3600)
  list(APPEND TPKIT_TEST_ENVIRONMENT TPKIT_SANITIZED=1)
endif()

function(tpkit_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${TPKIT_TEST_SECONDS} SKIP_RETURN_CODE 77
                       ENVIRONMENT "${TPKIT_TEST_ENVIRONMENT}")
endfunction()

function(tpkit_skipped_test name reason)
  tpkit_test(${name} sh -c "echo 'skipped: ${reason}' && exit 77")
endfunction()

set(with_reference "the reference*")
foreach(suite core partition threads product ops io quant dialects models ranks large released)
  tpkit_test(${suite} tpkit_tests --test-suite=${suite} --test-case-exclude=${with_reference})
endforeach()
tpkit_test(product.plain tpkit_plain_tests)

set(if_reference sh -c [[test -n "$TPKIT_REFERENCE_DIR" && exec "$@" || exit 77]] sh)
tpkit_test(reference ${if_reference} $<TARGET_FILE:tpkit_tests> --test-case=${with_reference})

# The examples are too small to gain from optimisation.
function(tpkit_example name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
  target_link_libraries(${name} PRIVATE tpkit_program)
  target_compile_options(${name} PRIVATE -O0)
endfunction()
tpkit_example(ulysses)

set(launcher "")
if(TARGET tpkit::mpi)
  tpkit_example(parity)
  tpkit_example(pipeline_1f1b)
  set(launcher ${MPIEXEC_EXECUTABLE})
  set(processes ${launcher} ${MPIEXEC_NUMPROC_FLAG} 9 $<TARGET_FILE:tpkit_tests>)
  tpkit_test(ranks.mpi ${processes} --test-suite=ranks,mpi --test-case-exclude=${with_reference})
  tpkit_test(large.mpi ${launcher} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:tpkit_tests> --test-suite=large)
  tpkit_test(reference.mpi ${if_reference} ${processes} --test-suite=ranks --test-case=${with_reference})
else()
  tpkit_skipped_test(ranks.mpi "MPI was not found")
endif()

foreach(script command train_command)
  tpkit_test(${script} ${CMAKE_COMMAND} -E env TPKIT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
             TPKIT_MPIRUN=${launcher} ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script}_test.py)
endforeach()

add_subdirectory(adoption)
add_subdirectory(cuda)
add_subdirectory(faults)
if(CMAKE_CXX_FLAGS MATCHES fuzzer)
  add_subdirectory(fuzz)
endif()
