find_package(CLI11 2 REQUIRED)

# All but the GPU's part, which the tests replace with a simulated one. It is one translation unit,
# so that the library code which these sources share is compiled once.
file(GLOB sources CONFIGURE_DEPENDS cli/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(cuda_cudnn|doctor)[.]cpp$")
# doctor.cpp comes before the using-directives that would make its `Device` ambiguous.
add_library(tpkit_command OBJECT cli/doctor.cpp ${sources})
set_target_properties(tpkit_command PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(tpkit_command PUBLIC tpkit::compiled tpkit_program PRIVATE CLI11::CLI11)

add_executable(tpkit)
target_link_libraries(tpkit PRIVATE tpkit_command)

if(TARGET tpkit::nccl)
  add_library(tpkit_command_cuda OBJECT cli/cuda.cu)
  target_link_libraries(tpkit_command_cuda PUBLIC tpkit::nccl)
  # It takes from tpkit::compiled only what needs no device, so none of the CPU's flags.
  target_compile_definitions(tpkit_command_cuda PRIVATE TPKIT_COMPILED)
  target_compile_definitions(tpkit_command PRIVATE TPKIT_HAS_CUDA)
  target_link_libraries(tpkit PRIVATE tpkit_command_cuda)
endif()

if(TARGET tpkit::cudnn)
  add_library(tpkit_command_cudnn STATIC cli/cuda_cudnn.cpp)
  target_link_libraries(tpkit_command_cudnn PRIVATE tpkit::cudnn tpkit_warnings)
  target_include_directories(tpkit_command_cudnn INTERFACE .)
  target_compile_definitions(tpkit_command_cudnn INTERFACE TPKIT_HAS_CUDNN)
  # It only looks up a graph and launches it, and optimising cudnn-frontend takes minutes.
  target_compile_options(tpkit_command_cudnn PRIVATE -O0)
  # It would also add minutes to clang-tidy.
  set_target_properties(tpkit_command_cudnn PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(tpkit_command_cuda PUBLIC tpkit_command_cudnn)
endif()
