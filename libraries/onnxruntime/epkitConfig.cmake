# find_package(epkit) gives the target epkit::onnxruntime: epkit's libonnxruntime, and epkit.h.
# onnxruntime's own headers are not included.

if(NOT TARGET epkit::onnxruntime)
  get_filename_component(_epkit_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(epkit::onnxruntime SHARED IMPORTED)
  target_include_directories(epkit::onnxruntime INTERFACE "${_epkit_package}/include")
  if(WIN32)
    set_target_properties(epkit::onnxruntime PROPERTIES
      IMPORTED_LOCATION "${_epkit_package}/lib/onnxruntime.dll"
      IMPORTED_IMPLIB "${_epkit_package}/lib/onnxruntime.lib")
  else()
    set_target_properties(epkit::onnxruntime PROPERTIES
      IMPORTED_LOCATION "${_epkit_package}/lib/libonnxruntime.so.1"
      IMPORTED_SONAME libonnxruntime.so.1)
  endif()
  unset(_epkit_package)
endif()
