# Only the preset `fuzz` builds this. The suite `io` reads the inputs that are kept.

add_executable(tpkit_fuzz main.cpp)
target_link_libraries(tpkit_fuzz PRIVATE tpkit_headers tpkit_warnings)
target_link_options(tpkit_fuzz PRIVATE -fsanitize=fuzzer)
