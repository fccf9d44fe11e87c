// Shared libraries, and what a library needs to know of the program that has loaded it.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#ifdef _WIN32
#define EPKIT_EXPORT __declspec(dllexport)
#else
#define EPKIT_EXPORT __attribute__((visibility("default")))
#endif

namespace epkit::platform {

// Our text is UTF-8. A path's own conversions would use the user's code page on Windows.
inline std::filesystem::path to_path(std::string_view text) {
  return std::u8string(text.begin(), text.end());
}

inline std::string to_text(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

// The path in an environment variable. Empty if it is not set.
std::filesystem::path path_in_environment(const char* variable);

// The file in which a program of this file name is found on PATH, or an empty path.
std::filesystem::path find_on_path(const std::string& program);

// Whether other libraries may use its symbols without naming it. On Windows they never can.
enum class Symbols { kPrivate, kShared };

// Loads a library for good. Gives null, and sets `problem`, if it cannot.
// On Windows, the libraries that it needs are also looked for beside it.
void* open_library(const std::filesystem::path& file, Symbols symbols, std::string& problem);

// A null `library` stands for all whose symbols can be seen. Gives null if there is no such symbol.
void* find_symbol(void* library, const char* name);

// Keeps the library that holds this code loaded until the process ends.
void pin_own_library();

// The file of that library, with links resolved.
std::filesystem::path own_file();

// The bytes of the linker's digest of that library. Empty if it was linked without --build-id.
std::string own_build_id();

// Calls `function` when the program exits, while its other threads and libraries are still there.
// A library may pass only one function: again after loading others, to precede their destructors.
// On Windows this takes a program which uses the system's C runtime, and not a copy of its own.
void at_exit(void (*function)());

// Whether an exit kills a library's threads before it destroys that library's static objects.
#ifdef _WIN32
constexpr bool kExitKillsThreadsFirst = true;
#else
constexpr bool kExitKillsThreadsFirst = false;
#endif

// Runs `body`, and then gives the interrupt signal the handler that it had before.
void keeping_interrupt_handler(const std::function<void()>& body);

}  // namespace epkit::platform
