# How test programs are built and run.

set(tpkit_tests_dir ${CMAKE_CURRENT_SOURCE_DIR})

add_library(tpkit_doctest STATIC support/doctest.cpp)
target_link_libraries(tpkit_doctest PUBLIC doctest::doctest Threads::Threads)
target_include_directories(tpkit_doctest INTERFACE .)
target_compile_definitions(tpkit_doctest INTERFACE
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS TPKIT_FIXTURES="${tpkit_tests_dir}/fixtures")
target_compile_options(tpkit_doctest PRIVATE -O0)

# The tests and the examples are compiled alike, so that they can share one precompiled header.
add_library(tpkit_test_settings INTERFACE)
target_link_libraries(tpkit_test_settings INTERFACE
  tpkit::compiled tpkit_program tpkit::eigen $<TARGET_NAME_IF_EXISTS:tpkit::dlpack> tpkit_doctest)
target_compile_options(tpkit_test_settings INTERFACE -Og)

add_library(tpkit_test_main OBJECT support/main.cpp)
target_link_libraries(tpkit_test_main PRIVATE tpkit_test_settings)
target_precompile_headers(tpkit_test_main PRIVATE <doctest/doctest.h> <tpkit/all.hpp>)

function(tpkit_use_test_settings target)
  target_link_libraries(${target} PRIVATE tpkit_test_settings)
  target_precompile_headers(${target} REUSE_FROM tpkit_test_main)
endfunction()

# A program of doctest cases, with the arguments of add_executable. It is one translation unit, since
# most of a test's compile time goes on library code that other tests instantiate too.
function(tpkit_test_program target)
  add_executable(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${target} PRIVATE tpkit_test_main)
  tpkit_use_test_settings(${target})
endfunction()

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

function(tpkit_mpi_test name processes)
  if(TARGET tpkit::mpi)
    tpkit_test(${name} ${gate} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${processes} ${ARGN})
  else()
    tpkit_skipped_test(${name} "MPI was not found")
  endif()
endfunction()

# Adds FOLDER/*_test.cpp to tpkit_tests, and runs their cases as the test FOLDER. With MPI, the suites
# `ranks` and `mpi` also run under mpirun. With REFERENCE, so do the cases that need
# TPKIT_REFERENCE_DIR. The target tpkit_test_FOLDER builds these sources alone, which is quicker
# while you edit them.
function(tpkit_test_folder folder)
  cmake_parse_arguments(with "MPI;REFERENCE" "" "" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  target_sources(tpkit_tests PRIVATE ${sources})
  tpkit_test_program(tpkit_test_${folder} EXCLUDE_FROM_ALL ${sources})
  set_target_properties(tpkit_test_${folder} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

  set(program $<TARGET_FILE:tpkit_tests> --source-file=*/tests/${folder}/*)
  set(cases "--test-case-exclude=the reference*")
  tpkit_test(${folder} ${program} --test-suite-exclude=large,mpi ${cases})
  if(with_MPI)
    tpkit_mpi_test(${folder}.mpi 9 ${program} --test-suite=ranks,mpi ${cases})
  endif()
  if(with_REFERENCE)
    set(gate sh -c [[test -n "$TPKIT_REFERENCE_DIR" && exec "$@" || exit 77]] sh)
    set(cases "--test-case=the reference*")
    tpkit_test(${folder}.reference ${gate} ${program} ${cases})
    tpkit_mpi_test(${folder}.reference.mpi 9 ${program} --test-suite=ranks ${cases})
  endif()
endfunction()

# Runs NAME_test.py, which drives the programs as a user does, as the test NAME.
function(tpkit_script_test script)
  cmake_path(ABSOLUTE_PATH script)
  cmake_path(GET script STEM name)
  string(REGEX REPLACE "_test$" "" name ${name})
  tpkit_test(${name} ${CMAKE_COMMAND} -E env PYTHONPATH=${tpkit_tests_dir}/support
             TPKIT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} TPKIT_BUILD=${PROJECT_BINARY_DIR}
             TPKIT_MPIRUN=$<$<TARGET_EXISTS:tpkit::mpi>:${MPIEXEC_EXECUTABLE}>
             ${Python3_EXECUTABLE} -B ${script})
endfunction()

function(tpkit_example name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
  tpkit_use_test_settings(${name})
endfunction()
