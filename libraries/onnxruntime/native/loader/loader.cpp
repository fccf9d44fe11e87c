#include "loader/loader.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "loader/failure.h"
#include "loader/layout.h"
#include "platform/libraries.h"

namespace epkit::loader {
namespace {

namespace fs = std::filesystem;
using platform::Symbols;
using platform::to_text;

constexpr char kPackage[] = "epkit_onnxruntime";

// Empty if the user has chosen none.
fs::path chosen_python() {
  const auto chosen = platform::path_in_environment("EPKIT_PYTHON");
  if (chosen.empty()) {
    return {};
  }
  if (!fs::is_regular_file(chosen)) {
    throw Failure(ORT_FAIL, "EPKIT_PYTHON names no file: " + to_text(chosen));
  }
  return fs::absolute(chosen);
}

bool have_same_bytes(const fs::path& first, const fs::path& second) {
  std::ifstream one(first, std::ios::binary), other(second, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return one && other && std::equal(Bytes(one), Bytes(), Bytes(other), Bytes());
}

// For a library that has been copied beside a program. Only its own build's other parts fit it.
fs::path package_of_copy(const fs::path& copy) {
  const auto programs = chosen_python().parent_path();
  for (const auto& prefix : {programs.parent_path(), programs}) {
    const auto package = prefix / kPackages / kPackage;
    if (!programs.empty() && have_same_bytes(copy, package / "lib" / copy.filename())) {
      return package;
    }
  }
  throw Failure(ORT_FAIL, "this library of epkit's has been copied to " +
                              to_text(copy.parent_path()) +
                              ", away from the others. Remedy: make a link to it instead, or set "
                              "EPKIT_PYTHON to a Python that has the very same file installed.");
}

// The installed package. A copy of libonnxruntime lies deeper in it than the other libraries do.
fs::path package_folder() {
  const auto file = platform::own_file();
  for (auto folder = file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (folder.filename() == kPackage) {
      return folder;
    }
  }
  return package_of_copy(file);
}

// The executable whose environment has epkit's packages.
fs::path find_python() {
  if (auto chosen = chosen_python(); !chosen.empty()) {
    return chosen;
  }
  auto prefix = package_folder().parent_path();
  for ([[maybe_unused]] const auto& part : fs::path(kPackages)) {
    prefix = prefix.parent_path();
  }
  for (const char* folder : kProgramFolders) {
    if (const auto beside = prefix / folder / kPython; fs::exists(beside)) {
      return beside;
    }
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
  auto programs = fs::canonical(python).parent_path();
  // A virtual environment may hold a copy of the executable, rather than a link to it.
  std::ifstream settings(programs.parent_path() / "pyvenv.cfg");
  for (std::string line; std::getline(settings, line);) {
    if (const std::string key = "home = "; line.starts_with(key)) {
      programs = platform::to_path(line.substr(key.size()));
    }
  }
  return (programs / kPrefixFromProgramFolder).lexically_normal();
}

void open_libpython(const fs::path& python, Symbols symbols) {
  const auto prefix = base_prefix(python);
  fs::path file = prefix / kLibpython;
  // Only the system's Python leaves it to the loader. Another would get a stranger's library.
  if (prefix == "/usr/" && !fs::exists(file)) {
    file = file.filename();
  }
  if (std::string problem; !platform::open_library(file, symbols, problem)) {
    throw Failure(ORT_FAIL, "epkit runs Python inside this program, but " + to_text(python) +
                                " has no usable shared library (" + problem +
                                "). Remedy: " + kLibpythonRemedy + ".");
  }
}

void* open_own(const std::string& name, const char* symbol) {
  const auto file = package_folder() / "lib" / (kLibraryPrefix + name + kLibrarySuffix);
  std::string problem = to_text(file) + " lacks " + symbol;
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
    python = find_python().make_preferred();
  }
  if (!is_initialized) {
    open_libpython(python, Symbols::kShared);  // Extension modules expect its symbols so.
  }
  // This also waits, should the other bridge be starting Python just now.
  const auto start = open_own("epkit_interpreter", "EpkitStartPython");
  reinterpret_cast<void (*)(const char*)>(start)(to_text(python).c_str());
  return open_own(name, symbol);
}

void check_libpython(const char* python) {
  open_libpython(platform::to_path(python), Symbols::kPrivate);
}

}  // namespace epkit::loader
