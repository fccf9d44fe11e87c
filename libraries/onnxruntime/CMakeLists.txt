cmake_minimum_required(VERSION 3.20)
project(epkit_onnxruntime LANGUAGES CXX)

set(EPKIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH
  ${PROJECT_SOURCE_DIR}/native/platform ${PROJECT_SOURCE_DIR}/../../native/platform)
include(platform)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")  # The work is done elsewhere.
set(CMAKE_INSTALL_RPATH $ORIGIN)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

include_directories(native)
if(EPKIT_SANITIZE)
  add_compile_options(-g1 -fsanitize=${EPKIT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${EPKIT_SANITIZE})
endif()
add_platform_library()

if(WIN32)  # MinGW would add one.
  set(CMAKE_SHARED_LIBRARY_PREFIX "")
  set(CMAKE_SHARED_MODULE_PREFIX "")
endif()

set(library_folder epkit_onnxruntime/lib)

function(install_libraries folder)
  install(TARGETS ${ARGN} RUNTIME DESTINATION ${folder} LIBRARY DESTINATION ${folder})
endfunction()

if(Python_SOABI MATCHES "[0-9]t-")
  set(free_threaded t)  # It has no limited API.
endif()

add_library(loader STATIC native/loader/loader.cpp)
target_compile_definitions(loader PRIVATE
  EPKIT_PYTHON_MAJOR="${Python_VERSION_MAJOR}"
  EPKIT_PYTHON_MINOR="${Python_VERSION_MINOR}${free_threaded}")
target_link_libraries(loader PUBLIC platform)

# One for the process, so that both bridges share a start, thread states and the gate at exit.
file(GLOB interpreter_sources CONFIGURE_DEPENDS native/interpreter/*.cpp)
add_library(epkit_interpreter SHARED ${interpreter_sources})
if(NOT free_threaded)
  target_compile_definitions(epkit_interpreter PUBLIC Py_LIMITED_API=0x030B0000)
endif()
target_link_libraries(epkit_interpreter PUBLIC Python::Module platform PRIVATE Python::NumPy)
install_libraries(${library_folder} epkit_interpreter)

# A bridge is two libraries: `host_library`, which a program loads, from native/FOLDER/*.cpp; and
# epkit_FOLDER_python, which `loader::load` opens, from native/FOLDER/python/*.cpp.
function(add_bridge host_library folder)
  file(GLOB host_sources CONFIGURE_DEPENDS native/${folder}/*.cpp)
  add_library(${host_library} SHARED ${host_sources})
  target_link_libraries(${host_library} PRIVATE loader)
  if(NOT WIN32)  # Where both are the rule.
    target_link_options(${host_library} PRIVATE
      LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/native/exports.map)
  endif()

  file(GLOB python_sources CONFIGURE_DEPENDS native/${folder}/python/*.cpp)
  add_library(epkit_${folder}_python MODULE ${python_sources})
  target_link_libraries(epkit_${folder}_python PRIVATE epkit_interpreter)

  install_libraries(${library_folder} ${host_library} epkit_${folder}_python)
endfunction()

add_bridge(epkit_plugin plugin)
include(native/c_api/c_api.cmake)
