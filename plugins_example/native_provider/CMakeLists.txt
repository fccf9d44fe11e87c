cmake_minimum_required(VERSION 3.20)
project(epkit_toychip LANGUAGES CXX)

set(EPKIT_INCLUDE ../../libraries/toolkit/src/epkit_toolkit/include
  CACHE STRING "The folder that epkit_toolkit.get_include() gives")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_driver NO_EXTRAS native/driver.cpp)
target_include_directories(_driver PRIVATE ${EPKIT_INCLUDE})
target_compile_features(_driver PRIVATE cxx_std_20)
target_compile_options(_driver PRIVATE -Wall -Wextra)
install(TARGETS _driver DESTINATION epkit_toychip)
