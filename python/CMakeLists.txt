# The Python package's extension modules. pip builds them; see ../pyproject.toml.
cmake_minimum_required(VERSION 3.22)
project(tpkit_python LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: the copies and sums of the exchanges need the compiler to vectorise.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS native/module.cpp)
target_include_directories(_native PRIVATE ../include)

# The decoder and its engine. The kernels are a source of their own, so that two cores share the work.
find_path(json_include_dir nlohmann/json.hpp REQUIRED
          PATHS ${CMAKE_PREFIX_PATH} ${Python_SITELIB} PATH_SUFFIXES nlohmann_json/include)
nanobind_add_module(_engine NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tpkit_engine
                    native/engine.cpp ../cmake/compiled/kernels.cpp)
target_include_directories(_engine PRIVATE ../include ${json_include_dir})
# The kernels ask for what they need, so -O3 would only add minutes to the installation.
target_compile_options(_engine PRIVATE $<$<CONFIG:Release>:-O2>)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(_engine PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

install(TARGETS _native _engine LIBRARY DESTINATION tpkit)
