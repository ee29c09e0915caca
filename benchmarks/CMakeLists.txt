find_package(benchmark REQUIRED)

add_executable(tpkit_bench main.cpp block.cpp collectives.cpp experts.cpp kernels.cpp limits.cpp
                           mixers.cpp peers.cpp pipeline.cpp ragged.cpp training.cpp)
target_link_libraries(tpkit_bench PRIVATE tpkit::compiled tpkit_program benchmark::benchmark)
# Compiles the library once, not once per file.
set_target_properties(tpkit_bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
