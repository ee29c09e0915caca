# tpkit::compiled: the kernels, and the layers, models and trainer for the CPU, compiled once. It is
# built from source in the project that links it, so it has that project's compiler and settings, and
# costs nothing where nobody links it. The caller sets tpkit_source_dir.

if(TARGET tpkit_compiled)
  return()
endif()

set(tpkit_sources models.cpp on_threads.cpp layers.cpp kernels.cpp training.cpp)
list(TRANSFORM tpkit_sources PREPEND ${tpkit_source_dir}/)
add_library(tpkit_compiled STATIC EXCLUDE_FROM_ALL ${tpkit_sources})
add_library(tpkit::compiled ALIAS tpkit_compiled)
target_link_libraries(tpkit_compiled PUBLIC tpkit::tpkit)
target_compile_definitions(tpkit_compiled INTERFACE TPKIT_COMPILED)
set(tpkit_targets tpkit_compiled)

# Only the object joins the archive, so a program without MPI does not have to link it.
if(TARGET tpkit::mpi)
  add_library(tpkit_compiled_mpi OBJECT EXCLUDE_FROM_ALL ${tpkit_source_dir}/on_mpi.cpp)
  target_link_libraries(tpkit_compiled_mpi PRIVATE tpkit::mpi)
  target_sources(tpkit_compiled PRIVATE $<TARGET_OBJECTS:tpkit_compiled_mpi>)
  list(APPEND tpkit_targets tpkit_compiled_mpi)
endif()

# They are no part of the user's own sources.
set_target_properties(${tpkit_targets} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
