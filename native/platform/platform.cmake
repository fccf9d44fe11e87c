# What our CMake projects share: their settings, and the static library `platform`.
# They find this file by its folder. A source distribution has a copy in its own native/.

option(EPKIT_WERROR "Treat warnings as errors" OFF)

if(MSVC)
  message(FATAL_ERROR "epkit's native code needs GCC or Clang. docs/windows.md says how to build.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra)
if(EPKIT_WERROR)
  add_compile_options(-Werror)
endif()

if(WIN32)
  # Python's headers see a 64-bit system only in Microsoft's compiler.
  add_compile_definitions(MS_WIN64=)
endif()
if(CMAKE_HOST_WIN32)
  add_link_options(-static)  # Windows lacks the compiler's libraries. Zig links them so unasked.
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(on_x86 ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  set(on_arm ON)
endif()

# A function, so that the library gets the options which a project adds after including this file.
function(add_platform_library)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
  if(NOT EXISTS ${here}/${system}.cpp)
    message(FATAL_ERROR "epkit's native code has not been ported to ${CMAKE_SYSTEM_NAME}.")
  endif()
  add_library(platform STATIC ${here}/${system}.cpp ${here}/cgroups.cpp)
  if(on_x86)
    target_sources(platform PRIVATE ${here}/x86.cpp)
  endif()
  cmake_path(GET here PARENT_PATH above)
  target_include_directories(platform PUBLIC ${above})
  if(WIN32)
    target_compile_definitions(platform PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN)
    target_link_libraries(platform PUBLIC bcrypt api-ms-win-core-synch-l1-2-0)
  else()
    find_package(Threads REQUIRED)
    target_link_libraries(platform PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
  endif()
endfunction()
