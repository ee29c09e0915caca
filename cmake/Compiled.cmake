# tpkit::compiled: the kernels, and the layers, models and trainer for the CPU, compiled once. It is
# built from source in the project that links it, so it has that project's compiler and settings, and
# costs nothing where nobody links it. The caller sets tpkit_source_dir.

if(TARGET tpkit_compiled)
  return()
endif()

set(tpkit_sources models.cpp kernels.cpp)
list(TRANSFORM tpkit_sources PREPEND ${tpkit_source_dir}/)
add_library(tpkit_compiled STATIC EXCLUDE_FROM_ALL ${tpkit_sources})
add_library(tpkit::compiled ALIAS tpkit_compiled)
target_link_libraries(tpkit_compiled PUBLIC tpkit::tpkit)
target_compile_definitions(tpkit_compiled PUBLIC TPKIT_COMPILED)
set_source_files_properties(${tpkit_source_dir}/models.cpp PROPERTIES
                            COMPILE_DEFINITIONS TPKIT_COMPILING_DEFINITIONS)

# They are no part of the user's own sources.
set_target_properties(tpkit_compiled PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
