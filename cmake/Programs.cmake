# How this project's own programs are built. None of it reaches users of the library.

option(TPKIT_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# The kernels ask for what they need, so -O3 would only double the time to build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_library(tpkit_warnings INTERFACE)
target_compile_options(tpkit_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wconversion;$<$<BOOL:${TPKIT_WERROR}>:-Werror>>")

# The library, with MPI if there is one.
add_library(tpkit_program INTERFACE)
target_link_libraries(tpkit_program INTERFACE
  tpkit::tpkit $<TARGET_NAME_IF_EXISTS:tpkit::mpi> tpkit_warnings)

# Here the sources of tpkit::compiled are our own, so they are linted like the rest.
foreach(target ${tpkit_targets})
  target_link_libraries(${target} PRIVATE tpkit_warnings)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS ON CXX_EXTENSIONS OFF)
endforeach()
