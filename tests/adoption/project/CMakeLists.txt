# A user's project. It takes tpkit from the git URL, from the folder, or else from the package.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
enable_testing()

if(URL)
  include(FetchContent)
  FetchContent_Declare(tpkit GIT_REPOSITORY ${URL} GIT_TAG main)
  FetchContent_MakeAvailable(tpkit)
elseif(FOLDER)
  add_subdirectory(${FOLDER} tpkit)
else()
  find_package(tpkit ${WANTED} REQUIRED ${PARTS})
  find_package(tpkit REQUIRED)  # As a second library of the project would.
endif()

foreach(part mpi cuda nccl)
  if(TARGET tpkit::${part})
    message(STATUS "the user has tpkit::${part}")
  endif()
endforeach()

add_executable(user main.cpp)
target_link_libraries(user PRIVATE tpkit::tpkit)
if(mpi IN_LIST PARTS)
  target_link_libraries(user PRIVATE tpkit::mpi)
endif()

add_executable(quick_user EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(quick_user PRIVATE tpkit::compiled)
