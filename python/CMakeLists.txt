# The Python package's extension module. pip builds it; see ../pyproject.toml.
cmake_minimum_required(VERSION 3.22)
project(tpkit_python LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: the copies and sums of the exchanges need the compiler to vectorise.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS native/module.cpp)
target_include_directories(_native PRIVATE ../include)
install(TARGETS _native LIBRARY DESTINATION tpkit)
