# The library's templates over the CPU's type-erased communicator, compiled once for the command,
# the examples and the tests. A source file that includes one of these headers leaves what the
# header lists to this library. None of it reaches users of tpkit.

add_library(tpkit_instances STATIC kernels.cpp layers.cpp models.cpp training.cpp)
target_include_directories(tpkit_instances PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tpkit_instances PUBLIC tpkit_program)
