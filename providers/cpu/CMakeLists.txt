cmake_minimum_required(VERSION 3.20)
project(epkit_cpu LANGUAGES CXX)

option(EPKIT_EMULATE_AVX512 "For tests: build the AVX-512 and AVX-VNNI loops to run on AVX2" OFF)
set(EPKIT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH
  ${PROJECT_SOURCE_DIR}/native/platform ${PROJECT_SOURCE_DIR}/../../native/platform)
include(platform)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(native)
# Integer tensors wrap around, as in numpy; and nothing reads errno after a maths function.
add_compile_options(-fwrapv -fno-math-errno -fno-strict-aliasing)
if(EPKIT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${EPKIT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${EPKIT_SANITIZE})
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # At -O2, GCC otherwise vectorises only loops whose length it knows.
  add_compile_options(-ftree-vectorize -fvect-cost-model=cheap)
endif()
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # Hints about loops are only hints, and `a & b ? c : d` is how we avoid a branch.
  add_compile_options(-Wno-unknown-pragmas -Wno-pass-failed -Wno-bitwise-conditional-parentheses)
elseif(WIN32)
  # GCC does not align the stack there for the AVX registers that it spills.
  message(FATAL_ERROR "On Windows the CPU provider needs Clang. docs/windows.md says how to build.")
endif()
add_platform_library()

file(GLOB binding_sources CONFIGURE_DEPENDS native/python/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${binding_sources} native/simd/dispatch.cpp)
# The toolkit's header. An isolated build cannot import the toolkit, so it is found by its folder.
# A source distribution has a copy in native/.
target_include_directories(_native PRIVATE ../../libraries/toolkit/src/epkit_toolkit/include)
# Saved programs are tied to the build that packed their weights.
target_link_options(_native PRIVATE LINKER:--build-id=sha1)

# Kernels register themselves, so they are linked as objects: an archive would drop them.
file(GLOB_RECURSE executor_sources CONFIGURE_DEPENDS native/runtime/*.cpp native/kernels/*.cpp)
add_library(executor OBJECT ${executor_sources})
# No result changes, but GCC may then vectorise loops that choose between floats.
target_compile_options(executor PRIVATE -fno-trapping-math)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # For most kernels, reading libc++'s headers takes ten times as long as the rest.
  target_precompile_headers(executor PRIVATE native/runtime/kernel.h <bit> <cmath> <cstring> <numeric>)
endif()
if(EPKIT_SANITIZE STREQUAL "thread")
  target_compile_options(executor PRIVATE -O0)  # Few tests run under it, so compiling takes longest.
endif()
target_link_libraries(executor PUBLIC platform)
target_link_libraries(_native PRIVATE executor)

# The hot loops are built once per instruction set, and chosen at run time.
function(add_loops name sources)
  add_library(simd_${name} OBJECT ${sources})
  target_compile_definitions(simd_${name} PRIVATE EPKIT_ISA=${name})
  target_compile_options(simd_${name} PRIVATE -ffp-contract=fast ${ARGN})
  if(on_arm AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Scheduling before register allocation hoists a tile's loads until its sums are spilled.
    target_compile_options(simd_${name} PRIVATE -fno-schedule-insns)
  endif()
  target_link_libraries(_native PRIVATE simd_${name})
endfunction()

function(add_instruction_set name)
  add_loops(${name} "native/simd/table.cpp;native/simd/quantized_table.cpp" ${ARGN})
endfunction()

add_instruction_set(baseline)
if(on_x86)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi2)
  add_instruction_set(avx2 ${avx2_flags})
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  set(bfloat16_flags ${avx512_flags} -mavx512bf16)
  set(avxvnni_flags -mavxvnni)
  if(EPKIT_EMULATE_AVX512)
    set(avxvnni_flags -include ${PROJECT_SOURCE_DIR}/tests/emulated/avxvnni.h)
    set(avx512_flags -Wno-psabi -include ${PROJECT_SOURCE_DIR}/tests/emulated/avx512.h)
    set(bfloat16_flags ${avx512_flags})
    set_source_files_properties(native/simd/dispatch.cpp
      PROPERTIES COMPILE_DEFINITIONS EPKIT_EMULATE_AVX512)
  endif()
  add_loops(avxvnni native/simd/quantized_table.cpp ${avx2_flags} ${avxvnni_flags})
  add_instruction_set(avx512 ${avx2_flags} ${avx512_flags})
  add_loops(avx512_bf16 native/simd/bfloat16_table.cpp ${avx2_flags} ${bfloat16_flags})
elseif(on_arm)
  add_instruction_set(neon -march=armv8.2-a+dotprod)
  add_loops(neon_bf16 native/simd/bfloat16_table.cpp -march=armv8.2-a+dotprod+bf16)
  # Every Arm has fused multiply-add, with which GCC would make kernels round unlike on x86-64.
  target_compile_options(executor PRIVATE -ffp-contract=off)
endif()

install(TARGETS _native DESTINATION epkit_cpu)
