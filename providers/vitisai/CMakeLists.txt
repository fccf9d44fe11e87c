cmake_minimum_required(VERSION 3.20)
project(epkit_vitisai LANGUAGES CXX)

option(EPKIT_WERROR "Treat warnings as errors" OFF)

# Without AMD's libraries only the Python part is installed, which then says what is missing.
foreach(library glog protobuf target-factory unilog vart-dpu-controller vart-mem-manager vart-runner xir)
  find_library(${library}_LIBRARY ${library})
  if(NOT ${library}_LIBRARY)
    message(WARNING "lib${library} was not found, so the Vitis AI provider will be unavailable")
    return()
  endif()
endforeach()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(native)
add_compile_options(-Wall -Wextra)
if(EPKIT_WERROR)
  add_compile_options(-Werror)
endif()
link_libraries(${vart-runner_LIBRARY} ${xir_LIBRARY} ${unilog_LIBRARY} ${glog_LIBRARY})

pybind11_add_module(_native NO_EXTRAS native/module.cpp)
# The toolkit's header. An isolated build cannot import the toolkit, so it is found by its folder.
# A source distribution has a copy in native/.
target_include_directories(_native PRIVATE ../../libraries/toolkit/src/epkit_toolkit/include)
target_link_libraries(_native PRIVATE
  ${vart-dpu-controller_LIBRARY} ${target-factory_LIBRARY} ${protobuf_LIBRARY})

add_library(epkit-dpu-emulator MODULE
  native/emulator/kernels.cpp native/emulator/program.cpp native/emulator/runner.cpp)
set_source_files_properties(native/emulator/kernels.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(epkit-dpu-emulator PRIVATE ${vart-mem-manager_LIBRARY})

install(TARGETS _native epkit-dpu-emulator DESTINATION epkit_vitisai)
