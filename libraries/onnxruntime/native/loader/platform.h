// All that the bridges ask of the operating system.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#define EPKIT_EXPORT __attribute__((visibility("default")))

namespace epkit::platform {

// The folder of the library that holds this code, with links resolved.
std::filesystem::path own_folder();

// The file in which a program of this name is found on PATH, or an empty path.
std::filesystem::path find_on_path(const std::string& program);

enum class Symbols { kPrivate, kShared };

// Loads a library for good. Gives null, and sets `problem`, if it cannot.
void* open_library(const std::filesystem::path& file, Symbols symbols, std::string& problem);

// A null `library` stands for all whose symbols are shared. Gives null if there is no such symbol.
void* find_symbol(void* library, const char* name);

// Runs `body`, and then gives the interrupt signal the handler that it had before.
void keeping_interrupt_handler(const std::function<void()>& body);

// Calls `function(argument)` when this thread ends, but not when the process does.
// A library may pass only one function, and a thread only one argument.
void at_thread_end(void (*function)(void*), void* argument);

void in_forked_child(void (*function)());

}  // namespace epkit::platform
