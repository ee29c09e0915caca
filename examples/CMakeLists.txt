find_package(CLI11 2 REQUIRED)

add_executable(tpkit cli/run_on_cpu.cpp cli/convert.cpp cli/job.cpp cli/main.cpp cli/options.cpp)
target_link_libraries(tpkit PRIVATE tpkit_program CLI11::CLI11)
