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

find_program(TPKIT_CCACHE ccache DOC "Caches the objects; set it to OFF to go without")
if(TPKIT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # These settings spare a run of the preprocessor, and allow precompiled headers.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros ${TPKIT_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${TPKIT_CCACHE})
endif()

add_library(tpkit_warnings INTERFACE)
target_compile_options(tpkit_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wconversion;$<$<BOOL:${TPKIT_WERROR}>:-Werror>>")

# The library, with MPI if there is one.
add_library(tpkit_program INTERFACE)
target_link_libraries(tpkit_program INTERFACE
  tpkit::tpkit $<TARGET_NAME_IF_EXISTS:tpkit::mpi> tpkit_warnings)

# Here the sources of tpkit::compiled are our own, so they are linted like the rest.
target_link_libraries(tpkit_compiled PRIVATE tpkit_warnings)
set_target_properties(tpkit_compiled PROPERTIES EXPORT_COMPILE_COMMANDS ON CXX_EXTENSIONS OFF
                      CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
