find_package(doctest REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)

include(support/Testing.cmake)

tpkit_test_program(tpkit_tests)

# One folder of tests for each folder of the library.
tpkit_test_folder(core)
tpkit_test_folder(partition)
tpkit_test_folder(cpu)
tpkit_test_folder(comm MPI)
tpkit_test_folder(quant MPI)
tpkit_test_folder(ops MPI)
tpkit_test_folder(io MPI REFERENCE)
tpkit_test_folder(layers MPI)
tpkit_test_folder(pipeline MPI)
tpkit_test_folder(train MPI REFERENCE)
tpkit_test_folder(runtime)
tpkit_test_folder(decoder MPI)
tpkit_test_folder(models MPI REFERENCE)
tpkit_test_folder(planning)
# The code that the docs show.
tpkit_test_folder(manual)

set(large $<TARGET_FILE:tpkit_tests> --test-suite=large)
tpkit_test(comm.large ${large} --source-file=*/tests/comm/*)
tpkit_mpi_test(comm.large.mpi 2 ${large} --source-file=*/tests/comm/*)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_skipped_test(train.large "1024 ranks are too many for a sanitizer")
else()
  tpkit_test(train.large ${large} --source-file=*/tests/train/*)
endif()

# As a user without OpenBLAS or OpenMP builds it.
add_executable(tpkit_plain_tests cpu/product_test.cpp cpu/plain_main.cpp)
target_link_libraries(tpkit_plain_tests PRIVATE tpkit::eigen tpkit_warnings tpkit_doctest)
target_compile_options(tpkit_plain_tests PRIVATE -O1)
tpkit_test(cpu.plain tpkit_plain_tests)

file(GLOB scripts CONFIGURE_DEPENDS command/*_test.py)
foreach(script ${scripts})
  tpkit_script_test(${script})
endforeach()

add_subdirectory(cuda)
add_subdirectory(faults)
add_subdirectory(adoption)
if(CMAKE_CXX_FLAGS MATCHES fuzzer)
  add_subdirectory(fuzz)
endif()
