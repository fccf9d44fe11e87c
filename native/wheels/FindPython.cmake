# Stands in for CMake's own, which would ask the Python that runs the build about the one it is for.

set(Python_FOUND TRUE)
set(Python_VERSION ${EPKIT_PYTHON_VERSION})
string(REPLACE "." ";" _numbers ${Python_VERSION})
list(GET _numbers 0 Python_VERSION_MAJOR)
list(GET _numbers 1 Python_VERSION_MINOR)
set(Python_INCLUDE_DIRS ${EPKIT_PYTHON_HEADERS})

add_library(Python::NumPy INTERFACE IMPORTED)
target_include_directories(Python::NumPy INTERFACE ${EPKIT_NUMPY_HEADERS})
add_library(Python::Module INTERFACE IMPORTED)
target_include_directories(Python::Module INTERFACE ${Python_INCLUDE_DIRS})

set(_version ${Python_VERSION_MAJOR}${Python_VERSION_MINOR})
if(WIN32)
  target_link_libraries(Python::Module INTERFACE ${EPKIT_PYTHON_LIBRARY})
  # Python's headers see a 64-bit system only in Microsoft's compiler.
  target_compile_definitions(Python::Module INTERFACE MS_WIN64=)
  string(TOLOWER .cp${_version}-win_${CMAKE_SYSTEM_PROCESSOR}.pyd _extension)
else()
  set(_extension .cpython-${_version}-${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.so)
endif()

# What pybind11 would ask the interpreter.
set(PYBIND11_USE_CROSSCOMPILING ON)
set(PYTHON_IS_DEBUG OFF)
set(PYTHON_MODULE_DEBUG_POSTFIX "")
set(PYTHON_MODULE_EXTENSION ${_extension})

function(Python_add_library name kind)
  add_library(${name} ${kind} ${ARGN})
  target_link_libraries(${name} PRIVATE Python::Module)
  set_target_properties(${name} PROPERTIES PREFIX "")
endfunction()
