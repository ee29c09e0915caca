# tpkit as a new user meets it: the package, the plan, the examples and other libraries' tensors.

function(tpkit_script_test name)
  tpkit_test(${name} ${CMAKE_COMMAND} -E env PYTHONPATH=${PROJECT_SOURCE_DIR}/tests
             TPKIT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY} TPKIT_BUILD=${PROJECT_BINARY_DIR}
             TPKIT_MPIRUN=${launcher} ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
endfunction()

if(TPKIT_INSTALL AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_script_test(package)
else()
  tpkit_skipped_test(package "this build makes no package")
endif()

tpkit_script_test(plan)

tpkit_example(nvfp4_mlp)
tpkit_example(own_communicator)
tpkit_example(gpt2)
tpkit_script_test(examples)

if(TARGET tpkit::dlpack)
  target_link_libraries(tpkit_tests PRIVATE tpkit::dlpack)
else()
  tpkit_skipped_test(dlpack "DLPack was not found")
endif()
