# How test programs are built and run.

set(tpkit_tests_dir ${CMAKE_CURRENT_SOURCE_DIR})

add_library(tpkit_doctest STATIC support/doctest.cpp)
target_link_libraries(tpkit_doctest PUBLIC doctest::doctest Threads::Threads)
target_include_directories(tpkit_doctest INTERFACE .)
target_compile_definitions(tpkit_doctest INTERFACE
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS TPKIT_FIXTURES="${tpkit_tests_dir}/fixtures")
target_compile_options(tpkit_doctest PRIVATE -O0)

# `main`, and the headers that nearly every test reads, precompiled.
add_library(tpkit_test_main OBJECT support/main.cpp)
target_link_libraries(tpkit_test_main PUBLIC
  tpkit::compiled tpkit_program tpkit::eigen $<TARGET_NAME_IF_EXISTS:tpkit::dlpack> tpkit_doctest)
target_compile_options(tpkit_test_main PUBLIC -Og)
target_precompile_headers(tpkit_test_main PRIVATE
  <doctest/doctest.h> <nlohmann/json.hpp> <tpkit/compiled/layers.hpp>)

add_custom_target(tpkit_tests)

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

# Builds tpkit_test_FOLDER from FOLDER/*_test.cpp, or else from SOURCES. With MPI, its suites `ranks`
# and `mpi` also run under mpirun. With REFERENCE, so do its cases that need TPKIT_REFERENCE_DIR.
function(tpkit_test_folder folder)
  cmake_parse_arguments(with "MPI;REFERENCE" "" SOURCES ${ARGN})
  if(NOT with_SOURCES)
    file(GLOB with_SOURCES CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  endif()
  set(target tpkit_test_${folder})
  add_executable(${target} ${with_SOURCES})
  target_link_libraries(${target} PRIVATE tpkit_test_main)
  target_precompile_headers(${target} REUSE_FROM tpkit_test_main)
  add_dependencies(tpkit_tests ${target})

  set(program $<TARGET_FILE:${target}>)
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

# The examples are too small to gain from optimisation.
function(tpkit_example name)
  add_executable(${name} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
  target_link_libraries(${name} PRIVATE tpkit::compiled tpkit_program)
  target_compile_options(${name} PRIVATE -O0 -includetpkit/compiled/layers.hpp)
endfunction()
