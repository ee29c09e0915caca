# tpkit as a new user meets it: the package, the examples and other libraries' tensors.

if(TPKIT_INSTALL AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_script_test(package_test.py)
  set_tests_properties(package PROPERTIES TIMEOUT 1200)  # It compiles the library several times.
else()
  tpkit_skipped_test(package "this build makes no package")
endif()

tpkit_example(nvfp4_mlp)
tpkit_example(own_communicator)
tpkit_example(gpt2)
tpkit_example(video_adapter)
target_compile_options(video_adapter PRIVATE
  -includetpkit/compiled/models.hpp -includetpkit/compiled/training.hpp)
tpkit_script_test(examples_test.py)

if(NOT TARGET tpkit::dlpack)
  tpkit_skipped_test(dlpack "DLPack was not found")
endif()
