cmake_minimum_required(VERSION 3.20)
project(epkit_qnn LANGUAGES CXX)

list(APPEND CMAKE_MODULE_PATH
  ${PROJECT_SOURCE_DIR}/native/platform ${PROJECT_SOURCE_DIR}/../../native/platform)
include(platform)
# Nothing here is hot: the work is done inside Qualcomm's libraries.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_platform_library()
pybind11_add_module(_native NO_EXTRAS
  native/backend.cpp native/graph.cpp native/log.cpp native/module.cpp)
# The toolkit's header. An isolated build cannot import the toolkit, so it is found by its folder.
# A source distribution has a copy in native/.
target_include_directories(_native PRIVATE native ../../libraries/toolkit/src/epkit_toolkit/include)
target_link_libraries(_native PRIVATE platform)

install(TARGETS _native DESTINATION epkit_qnn)
