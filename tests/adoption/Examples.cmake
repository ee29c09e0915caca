# The examples, as one program that runs the example whose name it is called by. Nearly all of an
# example's compile time goes on library code that the others need too. The target example_NAME
# builds one alone, which is quicker while you edit it.

set(folder ${PROJECT_SOURCE_DIR}/examples)
set(examples ulysses nvfp4_mlp own_communicator own_device generation_loop engine gpt2
             starcoder2 policy_gradient sample_clip text_adapter video_adapter)
if(TARGET tpkit::mpi)
  list(APPEND examples parity pipeline_1f1b)
endif()

add_executable(tpkit_examples examples_main.cpp)
target_include_directories(tpkit_examples PRIVATE ${folder} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tpkit_examples PRIVATE tpkit_test_settings)
set_target_properties(tpkit_examples PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

set(sources "")
set(table "")
foreach(name ${examples})
  set(source ${folder}/${name}.cpp)
  add_executable(example_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(example_${name} PRIVATE tpkit_test_settings)

  # Each goes in a namespace, after its includes. There `main` no longer returns 0 by itself.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REGEX MATCHALL "#include [^\n]*\n" includes "${text}")
  string(REPLACE "\n} catch" "\nreturn 0; } catch" text "${text}")
  string(APPEND sources ${includes} "namespace example_${name} {\n#line 1 \"${source}\"\n${text}}\n")
  string(APPEND table "{\"${name}\", with_arguments(example_${name}::main)},\n")
  add_custom_command(TARGET tpkit_examples POST_BUILD VERBATIM COMMAND
    ${CMAKE_COMMAND} -E create_symlink tpkit_examples $<TARGET_FILE_DIR:tpkit_examples>/${name})
endforeach()

foreach(part sources table)
  file(CONFIGURE OUTPUT example_${part}.inl CONTENT "@${part}@" @ONLY)
endforeach()
