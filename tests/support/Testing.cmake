# How test programs are built and run.

set(tpkit_tests_dir ${CMAKE_CURRENT_SOURCE_DIR})

add_library(tpkit_doctest STATIC support/doctest.cpp)
target_link_libraries(tpkit_doctest PUBLIC doctest::doctest Threads::Threads)
target_include_directories(tpkit_doctest INTERFACE .)
target_compile_definitions(tpkit_doctest INTERFACE
  DOCTEST_CONFIG_SUPER_FAST_ASSERTS TPKIT_FIXTURES="${tpkit_tests_dir}/fixtures")
target_compile_options(tpkit_doctest PRIVATE -O0)

add_library(tpkit_test_settings INTERFACE)
target_link_libraries(tpkit_test_settings INTERFACE
  tpkit::compiled tpkit_program tpkit::eigen $<TARGET_NAME_IF_EXISTS:tpkit::dlpack>)
target_compile_options(tpkit_test_settings INTERFACE -Og)
# The linker keeps its first copy of an inline function, and the library's is the optimised one.
target_link_options(tpkit_test_settings INTERFACE $<TARGET_OBJECTS:tpkit_compiled>)

# A program of doctest cases, with the options of add_executable. It is one translation unit, since
# most of a test's compile time goes on library code that other tests instantiate too.
function(tpkit_test_program target)
  add_executable(${target} ${ARGN} ${tpkit_tests_dir}/support/main.cpp)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${target} PRIVATE tpkit_test_settings tpkit_doctest)
endfunction()

# clang builds the sanitized programs if it can, since g++ takes more than twice as long over them.
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND clang++-19 -fsanitize=address -shared -shared-libsan -xc++ /dev/null
                          -o /dev/null RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(NOT failed)
    set(TPKIT_SANITIZING_COMPILER clang++-19 CACHE STRING "OFF for the compiler of the rest")
  endif()
endif()

# Builds `target` under the sanitizers `name`, which is asan or tsan.
function(tpkit_sanitize target name)
  target_link_libraries(${target} PRIVATE tpkit_${name})
  if(TPKIT_SANITIZING_COMPILER)
    set(replace ${tpkit_tests_dir}/support/replace_compiler.sh)
    set_property(TARGET ${target} PROPERTY CXX_COMPILER_LAUNCHER
                 ${replace} ${CMAKE_CXX_COMPILER_LAUNCHER} ${TPKIT_SANITIZING_COMPILER} --)
    set_property(TARGET ${target} PROPERTY CXX_LINKER_LAUNCHER
                 ${replace} ${TPKIT_SANITIZING_COMPILER} --)
    target_compile_options(${target} PRIVATE -Wno-unknown-warning-option)
  endif()
endfunction()

# tpkit_sanitized_NAME is all that runs under some sanitizers: the fault matrix and the GPU's checks.
# It is one translation unit too, and optimising it would take longer than it saves. It has no OpenMP,
# whose threads ThreadSanitizer cannot follow.
function(tpkit_add_sanitized name sanitizers)
  add_library(tpkit_${name} INTERFACE)
  target_compile_options(tpkit_${name} INTERFACE -O0 -g1)
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
    target_compile_options(tpkit_${name} INTERFACE -fsanitize=${sanitizers} -fno-sanitize-recover=all)
    target_link_options(tpkit_${name} INTERFACE -fsanitize=${sanitizers})
  endif()
  add_library(tpkit_sanitized_${name} OBJECT EXCLUDE_FROM_ALL)
  set_target_properties(tpkit_sanitized_${name} PROPERTIES UNITY_BUILD ON)
  target_link_libraries(tpkit_sanitized_${name} PUBLIC tpkit_headers tpkit_warnings)
  tpkit_sanitize(tpkit_sanitized_${name} ${name})
endfunction()

tpkit_add_sanitized(asan address,undefined)
if(TARGET tpkit::nccl OR NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_add_sanitized(tsan thread)
  # clang-tidy reads the sources once.
  set_target_properties(tpkit_sanitized_tsan PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()

# Lets MPI run as root and with more ranks than cores, on this machine only.
set(TPKIT_TEST_ENVIRONMENT TPKIT_TIMEOUT=120
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_hwloc_base_binding_policy=none
  OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader
  OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_odls_base_sigkill_timeout=0)
# OpenMP's idle threads would otherwise spin on cores that other tests need.
list(APPEND TPKIT_TEST_ENVIRONMENT OMP_WAIT_POLICY=passive)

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

# Loading cuBLASLt takes longer than most runs of the command do. A test that starts many programs,
# and multiplies nothing on a GPU, loads a stand-in whose functions all abort.
if(TARGET tpkit::nccl)
  set(soname libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
  file(CONFIGURE OUTPUT no_cublaslt.map CONTENT "${soname} { global: cublasLt*; };\n")
  add_library(tpkit_no_cublaslt SHARED support/no_cublaslt.cpp)
  target_link_options(tpkit_no_cublaslt PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/no_cublaslt.map)
  set_target_properties(tpkit_no_cublaslt PROPERTIES
    OUTPUT_NAME cublasLt SOVERSION ${CUDAToolkit_VERSION_MAJOR} EXPORT_COMPILE_COMMANDS OFF
    LIBRARY_OUTPUT_DIRECTORY no_cublaslt)
endif()

function(tpkit_without_cublaslt name)
  if(TARGET tpkit_no_cublaslt)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT_MODIFICATION
      LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:tpkit_no_cublaslt>)
  endif()
endfunction()

function(tpkit_mpi_test name processes)
  if(TARGET tpkit::mpi)
    tpkit_test(${name} ${gate} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${processes} ${ARGN})
    # A rank that waits yields its core, and beside another test would be slow to get it back.
    set_tests_properties(${name} PROPERTIES PROCESSORS ${processes})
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
  tpkit_test_program(tpkit_test_${folder} EXCLUDE_FROM_ALL)
  target_sources(tpkit_test_${folder} PRIVATE ${sources})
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
  if(NOT name MATCHES "^(doctor|package)$")
    tpkit_without_cublaslt(${name})
  endif()
endfunction()
