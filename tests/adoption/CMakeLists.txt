# tpkit as a new user meets it: the package, the examples and other libraries' tensors.

if(TPKIT_INSTALL AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_script_test(package_test.py)
  # It compiles the library, which makes it the longest test, so it starts first.
  set_tests_properties(package PROPERTIES TIMEOUT 1200 COST 1000)
else()
  tpkit_skipped_test(package "this build makes no package")
endif()

include(Examples.cmake)
tpkit_script_test(examples_test.py)

if(NOT TARGET tpkit::dlpack)
  tpkit_skipped_test(dlpack "DLPack was not found")
endif()
