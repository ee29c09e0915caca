find_package(CLI11 2 REQUIRED)

# All but the GPU's part, which the tests replace with a simulated one.
set(preparation cli/convert.cpp cli/job.cpp cli/options.cpp cli/outputs.cpp cli/plan.cpp)
list(APPEND preparation cli/train_data.cpp cli/train_job.cpp cli/train_options.cpp
                        cli/train_report.cpp cli/train_signals.cpp)
add_library(tpkit_command OBJECT cli/run_on_cpu.cpp cli/doctor.cpp ${preparation} cli/main.cpp)
# Together these take no longer than the models, which are compiled beside them.
set_target_properties(tpkit_command PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${preparation} PROPERTIES UNITY_GROUP preparation)
set_source_files_properties(cli/run_on_cpu.cpp cli/doctor.cpp PROPERTIES UNITY_GROUP on_cpu)
target_link_libraries(tpkit_command PUBLIC tpkit::compiled tpkit_program PRIVATE CLI11::CLI11)

add_executable(tpkit)
target_link_libraries(tpkit PRIVATE tpkit_command)

if(TARGET tpkit::nccl)
  add_library(tpkit_command_cuda OBJECT cli/cuda.cu)
  target_link_libraries(tpkit_command_cuda PUBLIC tpkit::nccl)
  set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_DEFINITIONS TPKIT_HAS_CUDA)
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
