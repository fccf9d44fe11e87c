# libonnxruntime under each name and in each place where programs look for it, and its CMake package.

add_bridge(onnxruntime c_api)
target_include_directories(onnxruntime PRIVATE include)
target_include_directories(epkit_c_api_python PRIVATE include)
target_compile_definitions(onnxruntime PRIVATE EPKIT_VERSION="${SKBUILD_PROJECT_VERSION}")

if(WIN32)
  target_sources(onnxruntime PRIVATE native/c_api/onnxruntime.def)
  # epkit.h is written for programs, so it does not export its functions.
  target_compile_options(onnxruntime PRIVATE -Wno-dll-attribute-on-redeclaration)
  install(FILES $<TARGET_LINKER_FILE:onnxruntime> DESTINATION ${library_folder} RENAME onnxruntime.lib)
  set(as_programs_name_it onnxruntime)
else()
  # A wheel holds no links. Besides, a preloaded library answers only to the name that it has inside.
  add_library(onnxruntime_1 SHARED $<TARGET_OBJECTS:onnxruntime>)
  set_target_properties(onnxruntime_1 PROPERTIES OUTPUT_NAME onnxruntime SUFFIX .so.1)
  target_link_libraries(onnxruntime_1 PRIVATE loader)
  target_link_options(onnxruntime_1 PRIVATE $<TARGET_PROPERTY:onnxruntime,LINK_OPTIONS>)
  install_libraries(${library_folder} onnxruntime_1)
  set(as_programs_name_it onnxruntime_1)
endif()

# onnxruntime-genai looks inside whichever package is named onnxruntime. Nothing may be built into
# the sources, so an editable install gets a copy of the stand-in's few files to go with it.
install_libraries(epkit_onnxruntime/on-path/onnxruntime/capi ${as_programs_name_it})
if(SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY src/epkit_onnxruntime/on-path DESTINATION epkit_onnxruntime
    PATTERN __pycache__ EXCLUDE)
endif()

install(FILES include/epkit.h DESTINATION epkit_onnxruntime/include)
install(FILES epkitConfig.cmake DESTINATION ${library_folder}/cmake/epkit)
