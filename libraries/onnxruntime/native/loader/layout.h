// Where a Python keeps its files. Paths start at the prefix of an installation or an environment.
#pragma once

namespace epkit::loader {

// The build defines the version's two numbers, since providers are built for one version.
#ifdef _WIN32

constexpr char kPython[] = "python.exe";
constexpr const char* kProgramFolders[] = {"Scripts", ""};
constexpr char kPrefixFromProgramFolder[] = ".";  // In an installation.
constexpr char kPackages[] = "Lib/site-packages";
constexpr char kLibpython[] = "python" EPKIT_PYTHON_MAJOR EPKIT_PYTHON_MINOR ".dll";
constexpr char kLibpythonRemedy[] = "set EPKIT_PYTHON to the Python " EPKIT_PYTHON_MAJOR
                                    "." EPKIT_PYTHON_MINOR " in which epkit is installed";
constexpr char kLibraryPrefix[] = "";
constexpr char kLibrarySuffix[] = ".dll";

#else

#define EPKIT_PYTHON_NAME "python" EPKIT_PYTHON_MAJOR "." EPKIT_PYTHON_MINOR
constexpr char kPython[] = EPKIT_PYTHON_NAME;
constexpr const char* kProgramFolders[] = {"bin"};
constexpr char kPrefixFromProgramFolder[] = "..";
constexpr char kPackages[] = "lib/" EPKIT_PYTHON_NAME "/site-packages";
constexpr char kLibpython[] = "lib/lib" EPKIT_PYTHON_NAME ".so.1.0";
constexpr char kLibpythonRemedy[] =
    "install it (`apt install lib" EPKIT_PYTHON_NAME
    "` for Debian's Python), or install epkit in a Python that was built with --enable-shared, "
    "such as uv's";
constexpr char kLibraryPrefix[] = "lib";
constexpr char kLibrarySuffix[] = ".so";

#endif

}  // namespace epkit::loader
