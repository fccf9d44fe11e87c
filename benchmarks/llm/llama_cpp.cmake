# Read while llama-cpp-python builds llama.cpp. It forces this option on in CMake's cache, although
# its bindings never load that library, which is slow to compile.
set(LLAMA_BUILD_COMMON OFF)
