cmake_minimum_required(VERSION 3.20)
project(service LANGUAGES C)

find_package(epkit CONFIG REQUIRED)
find_path(ONNXRUNTIME_HEADERS onnxruntime_c_api.h REQUIRED
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)

add_executable(service service.c)
target_include_directories(service SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
target_link_libraries(service PRIVATE epkit::onnxruntime)

if(WIN32)  # Windows looks beside a program first, and otherwise may find a library of its own.
  add_custom_command(TARGET service POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy
    $<TARGET_FILE:epkit::onnxruntime> $<TARGET_FILE_DIR:service>)
endif()
