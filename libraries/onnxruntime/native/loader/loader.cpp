#include "loader/loader.h"

#include <cstdlib>
#include <fstream>

#include "loader/failure.h"
#include "platform/libraries.h"

namespace epkit::loader {
namespace {

namespace fs = std::filesystem;
using platform::Symbols;

// The build defines this name, such as "python3.11": providers are built for one version.
constexpr char kPython[] = EPKIT_PYTHON_NAME;
constexpr char kLibpython[] = "lib" EPKIT_PYTHON_NAME ".so.1.0";

// The installed package. A copy of libonnxruntime lies deeper in it than the other libraries do.
fs::path package_folder() {
  auto folder = platform::own_folder();
  while (folder.has_relative_path() && folder.filename() != "epkit_onnxruntime") {
    folder = folder.parent_path();
  }
  if (!folder.has_relative_path()) {
    throw Failure(ORT_FAIL, "this library of epkit's has been copied to " +
                                platform::own_folder().string() +
                                ", away from the others. Remedy: make a link to it instead.");
  }
  return folder;
}

// The executable whose environment has epkit's packages.
fs::path find_python() {
  if (const char* chosen = std::getenv("EPKIT_PYTHON"); chosen && *chosen) {
    if (!fs::is_regular_file(chosen)) {
      throw Failure(ORT_FAIL, std::string("EPKIT_PYTHON names no file: ") + chosen);
    }
    return fs::absolute(chosen);
  }
  // The package is in PREFIX/lib/python3.X/site-packages.
  const auto prefix = (package_folder() / "../../../..").lexically_normal();
  if (const auto beside = prefix / "bin" / kPython; fs::exists(beside)) {
    return beside;
  }
  if (auto on_path = platform::find_on_path(kPython); !on_path.empty()) {
    return on_path;  // An installation for one user has no executable of its own.
  }
  throw Failure(ORT_FAIL, std::string("epkit needs ") + kPython +
                              ", which is neither beside its packages nor on PATH. Remedy: set "
                              "EPKIT_PYTHON to the Python in which epkit is installed.");
}

// Where the Python is installed that `python` is, or from which its virtual environment was made.
fs::path base_prefix(const fs::path& python) {
  const auto executable = fs::canonical(python);
  // A virtual environment may hold a copy of the executable, rather than a link to it.
  std::ifstream settings(executable.parent_path().parent_path() / "pyvenv.cfg");
  for (std::string line; std::getline(settings, line);) {
    if (const std::string key = "home = "; line.starts_with(key)) {
      return fs::path(line.substr(key.size())).parent_path();
    }
  }
  return executable.parent_path().parent_path();
}

void open_libpython(const fs::path& python, Symbols symbols) {
  const auto prefix = base_prefix(python);
  fs::path file = prefix / "lib" / kLibpython;
  // Only the system's Python leaves it to the loader. Another would get a stranger's library.
  if (prefix == "/usr" && !fs::exists(file)) {
    file = kLibpython;
  }
  if (std::string problem; !platform::open_library(file, symbols, problem)) {
    throw Failure(ORT_FAIL, "epkit runs Python inside this program, but " + python.string() +
                                " has no usable shared library (" + problem +
                                "). Remedy: install it (`apt install lib" + kPython +
                                "` for Debian's Python), or install epkit in a Python that was "
                                "built with --enable-shared, such as uv's.");
  }
}

void* open_own(const char* name, const char* symbol) {
  const auto file = package_folder() / "lib" / (std::string("lib") + name + ".so");
  std::string problem = file.string() + " lacks " + symbol;
  void* library = platform::open_library(file, Symbols::kPrivate, problem);
  void* address = library ? platform::find_symbol(library, symbol) : nullptr;
  if (!address) {
    throw Failure(ORT_FAIL, "a part of epkit cannot be loaded: " + problem);
  }
  return address;
}

}  // namespace

void* load(const char* name, const char* symbol) {
  // A host may unload a library while threads, exit handlers and Python still point into it.
  platform::pin_own_library();
  const auto is_initialized =
      reinterpret_cast<int (*)()>(platform::find_symbol(nullptr, "Py_IsInitialized"));
  fs::path python;
  if (!is_initialized || !is_initialized()) {
    python = find_python();
  }
  if (!is_initialized) {
    open_libpython(python, Symbols::kShared);  // Extension modules expect its symbols so.
  }
  // This also waits, should the other bridge be starting Python just now.
  const auto start = open_own("epkit_interpreter", "EpkitStartPython");
  reinterpret_cast<void (*)(const char*)>(start)(python.c_str());
  return open_own(name, symbol);
}

void check_libpython(const char* python) {
  open_libpython(python, Symbols::kPrivate);
}

}  // namespace epkit::loader
