# The GPU path without a GPU: compiled by nvcc for each architecture, and executed in a simulator.

if(NOT TARGET tpkit::nccl)
  tpkit_skipped_test(cuda "CUDA is turned off, or its toolkit or NCCL was not found")
  return()
endif()

# Compiled only.

set(CMAKE_CUDA_FLAGS_RELEASE -O0)  # It applies to the host code alone.

add_executable(tpkit_gpu_checks checks/all.cu checks/main.cpp)
target_include_directories(tpkit_gpu_checks PRIVATE .)
target_link_libraries(tpkit_gpu_checks PRIVATE
  tpkit::nccl tpkit_attention_kernels $<TARGET_NAME_IF_EXISTS:tpkit_command_cudnn>)
target_compile_options(tpkit_gpu_checks PRIVATE
  $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TPKIT_WERROR}>>:--Werror=all-warnings>)
set_target_properties(tpkit_gpu_checks PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

foreach(kernels attention streaming)
  set(gate tpkit_${kernels}_kernels)
  add_library(${gate} OBJECT ${kernels}_kernels.cu)
  target_link_libraries(${gate} PRIVATE tpkit::cuda)
  target_compile_options(${gate} PRIVATE
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
    $<$<BOOL:${TPKIT_WERROR}>:-Xptxas=--warning-as-error>)
endforeach()
# The checks keep to the command's architectures.
set_target_properties(tpkit_attention_kernels tpkit_streaming_kernels PROPERTIES
  CUDA_ARCHITECTURES "${TPKIT_CUDA_ARCHITECTURES}")

find_program(TPKIT_CUOBJDUMP cuobjdump
  HINTS ${CUDAToolkit_BIN_DIR} ${PROJECT_BINARY_DIR}/cuda-tools/nvidia/cu13/bin)
# Each object is disassembled once, for all the tests that read it.
if(TPKIT_CUOBJDUMP)
  foreach(kernels attention streaming)
    tpkit_test(cuda.disassemble.${kernels} ${CMAKE_CURRENT_SOURCE_DIR}/disassemble.sh
      ${TPKIT_CUOBJDUMP} $<TARGET_OBJECTS:tpkit_${kernels}_kernels> ${kernels}.sass)
    set_tests_properties(cuda.disassemble.${kernels} PROPERTIES FIXTURES_SETUP ${kernels}.sass)
  endforeach()
endif()

function(tpkit_machine_code_test name kernels)
  list(LENGTH TPKIT_CUDA_ARCHITECTURES architectures)
  if(TPKIT_CUOBJDUMP)
    tpkit_test(cuda.machine_code.${name} ${CMAKE_CURRENT_SOURCE_DIR}/check_machine_code.sh
      ${kernels}.sass ${architectures} ${ARGN})
    set_tests_properties(cuda.machine_code.${name} PROPERTIES FIXTURES_REQUIRED ${kernels}.sass)
  else()
    tpkit_skipped_test(cuda.machine_code.${name} "cuobjdump was not found")
  endif()
endfunction()

# The forward and the two of the backward, for two types and three head sizes.
tpkit_machine_code_test(attention attention TensorCoreAttention 18 HMMA LDSM LDGSTS)
set(wide "[.A-Z0-9]*[.](128|256)")
tpkit_machine_code_test(step attention StepAttention 2 HMMA LDG${wide})
tpkit_machine_code_test(rows streaming "NormalizeI|Rotate|Activate|AddResidual|Affine|Backward" 9
  LDG${wide} STG${wide})
# Sixteen elements become 8 bytes of codes. The fused kernel passes its row through shared memory.
set(codes "STG[.A-Z0-9]*[.]64")
tpkit_machine_code_test(nvfp4 streaming QuantizeNvfp4 1 LDG${wide} ${codes})
tpkit_machine_code_test(fused_norm streaming NormalizeAndQuantize 1
  LDG${wide} STS${wide} LDS${wide} ${codes})
tpkit_machine_code_test(product streaming TensorCoreProduct 4 HMMA LDSM LDGSTS)
tpkit_machine_code_test(scales streaming "LargestMagnitude|Rescale" 2 LDG${wide})
tpkit_machine_code_test(few_rows streaming FewRows 18 LDG${wide})

if(TARGET tpkit::cudnn)
  # One translation unit with the command's, so that cudnn-frontend is compiled once.
  target_sources(tpkit_command_cudnn PRIVATE cudnn_validation.cpp)
  set_target_properties(tpkit_command_cudnn PROPERTIES UNITY_BUILD ON)
  add_executable(tpkit_cudnn_graphs cudnn_graphs.cpp)
  target_link_libraries(tpkit_cudnn_graphs PRIVATE
    tpkit_command_cudnn tpkit::cuda tpkit_doctest tpkit_warnings)
  target_compile_options(tpkit_cudnn_graphs PRIVATE -O0)
  tpkit_test(cuda.cudnn_graphs tpkit_cudnn_graphs)
else()
  tpkit_skipped_test(cuda.cudnn_graphs "cuDNN or cudnn-frontend was not found")
endif()

# Each kernel header must be usable alone.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE toolkit)
foreach(header attention/forward attention/gradient matmul/grouped matmul/normed_input matmul/packed
               matmul/tiled_product rows/for_rows rows/pointwise rows/transfer)
  list(APPEND kernel_headers ${PROJECT_SOURCE_DIR}/include/tpkit/cuda/${header}.cuh)
endforeach()
tpkit_test(cuda.headers_alone ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -w ${toolkit}
  -I${CMAKE_CURRENT_SOURCE_DIR}/simulator/shadow -I${CMAKE_CURRENT_SOURCE_DIR}
  -I${PROJECT_SOURCE_DIR}/include -xc++ ${kernel_headers})

# The simulator. Whatever links it compiles tpkit's kernels as host code.

add_library(tpkit_simt OBJECT simulator/simt.cpp)
target_link_libraries(tpkit_simt PRIVATE tpkit_headers CUDA::toolkit tpkit_warnings)
target_compile_options(tpkit_simt PRIVATE -O2 -fno-sanitize=all)

function(tpkit_add_simulator name)
  add_library(${name} STATIC $<TARGET_OBJECTS:tpkit_simt>
    simulator/cublaslt.cpp simulator/graphs.cpp simulator/machine.cpp simulator/nccl.cpp
    simulator/runtime.cpp)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  # g++ takes the sources of a unity build for headers.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_include_directories(${name} PUBLIC simulator/shadow .)
  target_include_directories(${name} SYSTEM PUBLIC ${TPKIT_NCCL_INCLUDE_DIR})
  target_link_libraries(${name} PUBLIC tpkit_headers CUDA::cublasLt tpkit_warnings)
  target_compile_options(${name} PUBLIC -Wno-unknown-pragmas -fno-strict-aliasing)
endfunction()

# The checks under a sanitizer.
foreach(sanitizer asan tsan)
  tpkit_add_simulator(tpkit_simulator_${sanitizer})
  tpkit_sanitize(tpkit_simulator_${sanitizer} ${sanitizer})
  target_sources(tpkit_sanitized_${sanitizer} PRIVATE simulated_checks.cpp)
  # The simulator's headers come first, since they stand in for some of tpkit's.
  target_include_directories(tpkit_sanitized_${sanitizer} BEFORE PRIVATE simulator/shadow)
  target_link_libraries(tpkit_sanitized_${sanitizer} PUBLIC tpkit_simulator_${sanitizer})
  add_executable(tpkit_simulated_checks_${sanitizer} checks/main.cpp)
  target_link_libraries(tpkit_simulated_checks_${sanitizer} PRIVATE tpkit_sanitized_${sanitizer})
  tpkit_sanitize(tpkit_simulated_checks_${sanitizer} ${sanitizer})
endforeach()
set_target_properties(tpkit_simulator_tsan tpkit_simulated_checks_tsan PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF)

foreach(group attention device exact gradient instructions matmul nccl pointwise simulator staged
              transfer)
  tpkit_test(cuda.asan.${group} tpkit_simulated_checks_asan ${group}/)
endforeach()
tpkit_test(cuda.asan.library tpkit_simulated_checks_asan library/)
tpkit_test(cuda.asan.blackwell env TPKIT_SIMULATED_SM=100
  $<TARGET_FILE:tpkit_simulated_checks_asan> matmul/)
tpkit_test(cuda.asan.timings tpkit_simulated_checks_asan --time)
tpkit_test(cuda.tsan.kernels tpkit_simulated_checks_tsan attention/ pointwise/
  exact/products_are_right matmul/dequantize transfer/cut transfer/sums)
tpkit_test(cuda.tsan.gradient tpkit_simulated_checks_tsan gradient/)
tpkit_test(cuda.tsan.ranks tpkit_simulated_checks_tsan nccl/ staged/)

function(tpkit_sanitizer_must_see fault sanitizer report)
  tpkit_test(cuda.${sanitizer}.sees_${fault} tpkit_simulated_checks_${sanitizer} --fault ${fault})
  set_tests_properties(cuda.${sanitizer}.sees_${fault} PROPERTIES PASS_REGULAR_EXPRESSION ${report})
endfunction()

tpkit_sanitizer_must_see(race tsan "data race.*SanitizerBait")
tpkit_sanitizer_must_see(overrun asan "heap-buffer-overflow.*SanitizerBait")
tpkit_sanitizer_must_see(overflow asan "sanitizer_bait.*signed integer overflow")

# The command, on simulated GPUs.

tpkit_add_simulator(tpkit_simulator)
target_compile_options(tpkit_simulator PUBLIC -O1)
# The kernels' fmaf is otherwise a call into the C library, which gives the same bits slowly.
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"fma\"); }" TPKIT_HOST_HAS_FMA)
if(TPKIT_HOST_HAS_FMA)
  target_compile_options(tpkit_simulator PUBLIC -mfma -ffp-contract=off)
endif()
set_target_properties(tpkit_simulator PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_library(tpkit_simulated_cuda OBJECT simulated_command.cpp)
target_include_directories(tpkit_simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(tpkit_simulated_cuda PRIVATE tpkit_simulator tpkit_command)
foreach(program tpkit_simulated tpkit_simulated_decoding)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE tpkit_simulated_cuda tpkit_simulator tpkit_command)
endforeach()
target_link_options(tpkit_simulated_decoding PRIVATE LINKER:--wrap=main)
tpkit_test(cuda.decoding tpkit_simulated_decoding)

add_executable(tpkit_compare_outputs compare_outputs.cpp)
target_link_libraries(tpkit_compare_outputs PRIVATE tpkit_headers tpkit_warnings)
target_compile_options(tpkit_compare_outputs PRIVATE -O0)

set(run_models ${CMAKE_CURRENT_SOURCE_DIR}/run_models.sh $<TARGET_FILE_DIR:tpkit_simulated>)
tpkit_test(cuda.models.fixtures ${run_models} fixtures)
tpkit_test(cuda.models.families ${run_models} families)
tpkit_test(cuda.models.exact ${run_models} exact)
tpkit_test(cuda.models.waits ${run_models} waits)
tpkit_test(cuda.models.experts ${run_models} experts)
tpkit_test(cuda.models.hybrids ${run_models} hybrids)
tpkit_test(cuda.models.packed ${run_models} packed)
tpkit_test(cuda.models.wide_heads ${run_models} wide_heads)
tpkit_test(cuda.models.training ${run_models} training)
tpkit_test(cuda.models.clips ${run_models} clips)
tpkit_test(cuda.models.reference_clips ${run_models} reference_clips)
tpkit_test(cuda.models.reference ${run_models} reference)
if(TARGET tpkit::mpi)
  tpkit_test(cuda.models.mpi ${run_models} mpi ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3)
else()
  tpkit_skipped_test(cuda.models.mpi "MPI was not found")
endif()

find_path(TPKIT_CUTLASS_DIR cute/tensor.hpp)
if(TPKIT_CUTLASS_DIR)
  add_executable(tpkit_cute_layouts cute_layouts.cpp)
  target_include_directories(tpkit_cute_layouts SYSTEM PRIVATE
    ${TPKIT_CUTLASS_DIR} ${CUDAToolkit_TARGET_DIR}/include/cccl)
  target_link_libraries(tpkit_cute_layouts PRIVATE
    tpkit_headers CUDA::toolkit tpkit_doctest tpkit_warnings)
  target_compile_options(tpkit_cute_layouts PRIVATE -O0)
  tpkit_test(cuda.cute_layouts tpkit_cute_layouts)
else()
  tpkit_skipped_test(cuda.cute_layouts "CUTLASS was not found")
endif()
