# tpkit as another project meets it. A sanitizer would add nothing to that.
if(TPKIT_INSTALL AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  tpkit_test(package ${CMAKE_COMMAND} -E env TPKIT_BUILD=${PROJECT_BINARY_DIR} TPKIT_MPIRUN=${launcher}
             ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/package_test.py)
else()
  tpkit_skipped_test(package "this build makes no package")
endif()
