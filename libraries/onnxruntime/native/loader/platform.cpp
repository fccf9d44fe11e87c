#include "loader/platform.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

namespace epkit::platform {
namespace {

std::filesystem::path find_own_folder() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&find_own_folder), &library);
  std::error_code ignored;
  return std::filesystem::weakly_canonical(library.dli_fname, ignored).parent_path();
}

// Found when the library is loaded, since its path may be relative to the working directory.
// Never freed, so that it outlasts every thread.
const auto& kOwnFolder = *new std::filesystem::path(find_own_folder());

}  // namespace

std::filesystem::path own_folder() {
  return kOwnFolder;
}

std::filesystem::path find_on_path(const std::string& program) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const auto file = std::filesystem::path(folder) / program;
    if (file.is_absolute() && access(file.c_str(), X_OK) == 0) {
      return file;
    }
  }
  return {};
}

void* open_library(const std::filesystem::path& file, Symbols symbols, std::string& problem) {
  const int scope = symbols == Symbols::kShared ? RTLD_GLOBAL : RTLD_LOCAL;
  void* library = dlopen(file.c_str(), RTLD_NOW | scope);
  if (!library) {
    problem = dlerror();
  }
  return library;
}

void* find_symbol(void* library, const char* name) {
  return dlsym(library ? library : RTLD_DEFAULT, name);
}

void keeping_interrupt_handler(const std::function<void()>& body) {
  struct Restorer {
    Restorer() { sigaction(SIGINT, nullptr, &before); }
    ~Restorer() { sigaction(SIGINT, &before, nullptr); }
    struct sigaction before;
  } restorer;
  body();
}

void at_thread_end(void (*function)(void*), void* argument) {
  static const pthread_key_t key = [function] {
    pthread_key_t created;
    pthread_key_create(&created, function);
    return created;
  }();
  pthread_setspecific(key, argument);
}

void in_forked_child(void (*function)()) {
  pthread_atfork(nullptr, nullptr, function);
}

}  // namespace epkit::platform
