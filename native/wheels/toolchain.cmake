# Compiles for one of the targets in targets.py, which gives the variables that start with EPKIT_.

set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES EPKIT_SYSTEM EPKIT_PROCESSOR EPKIT_TOOLS)
list(PREPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})

set(CMAKE_SYSTEM_NAME ${EPKIT_SYSTEM})
set(CMAKE_SYSTEM_PROCESSOR ${EPKIT_PROCESSOR})
set(CMAKE_C_COMPILER ${EPKIT_TOOLS}cc)
set(CMAKE_CXX_COMPILER ${EPKIT_TOOLS}c++)
set(CMAKE_AR ${EPKIT_TOOLS}ar)
set(CMAKE_RANLIB ${EPKIT_TOOLS}ranlib)

if(EPKIT_SYSTEM STREQUAL "Linux")
  # Old systems have an older C++ library than C++20 needs. Our copy must stay out of others' sight.
  foreach(kind EXE MODULE SHARED)
    set(CMAKE_${kind}_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL")
  endforeach()
else()
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)  # Zig's linker does not list its inputs.
  set(CMAKE_STRIP "" CACHE FILEPATH "Symbols go into a file of their own, which is left out")
endif()
