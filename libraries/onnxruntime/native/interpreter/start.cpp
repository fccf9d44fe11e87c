// Starting Python in a program that has none. Only this file goes beyond the limited API, which has
// no way to leave the locale alone. It runs only on the version that it was built for.
#undef Py_LIMITED_API

#include <mutex>

#include "interpreter/call.h"
#include "loader/failure.h"

namespace epkit::python {
namespace {

void require(PyStatus status, const char* python) {
  if (PyStatus_Exception(status)) {
    throw Failure(ORT_FAIL, std::string("epkit cannot start ") + python + ": " +
                                (status.err_msg ? status.err_msg : "it exited") +
                                ". Remedy: see that it runs, with this program's PYTHONHOME.");
  }
}

void initialize(const char* python) {
  if (const std::string found = Py_GetVersion();
      !found.starts_with(Py_STRINGIFY(PY_MAJOR_VERSION) "." Py_STRINGIFY(PY_MINOR_VERSION) ".")) {
    throw Failure(ORT_FAIL, "this program is linked with Python " + found +
                                ". Remedy: install epkit for that version, not for " PY_VERSION);
  }
  PyPreConfig early;
  PyPreConfig_InitPythonConfig(&early);
  early.configure_locale = 0;
  early.utf8_mode = 1;  // A program that sets no locale would get ASCII for its paths.
  require(Py_PreInitialize(&early), python);

  struct Config : PyConfig {
    Config() { PyConfig_InitPythonConfig(this); }
    ~Config() { PyConfig_Clear(this); }
  } config;
  config.install_signal_handlers = 0;
  config.configure_c_stdio = 0;
  config.buffered_stdio = 0;  // Nobody would flush them.
  // From its executable, Python finds the virtual environment.
  require(PyConfig_SetBytesString(&config, &config.program_name, python), python);
  require(PyConfig_SetBytesString(&config, &config.executable, python), python);
  require(Py_InitializeFromConfig(&config), python);
  // The first import of this module takes over the interrupt signal, whatever the settings say.
  platform::keeping_interrupt_handler([] { Py_XDECREF(PyImport_ImportModule("signal")); });
  PyErr_Clear();
  PySys_SetObject("started_by_epkit", Py_True);
  adopt_interpreter();
  PyEval_SaveThread();
}

}  // namespace

// Does nothing if Python is running. Throws a `Failure`, then and ever after, if it cannot start.
extern "C" EPKIT_EXPORT void EpkitStartPython(const char* python) {
  static std::mutex starting;
  static auto& failure = *new std::exception_ptr;  // A second start would meet half an interpreter.
  const std::lock_guard lock(starting);
  if (!failure && !Py_IsInitialized()) {
    try {
      initialize(python);
    } catch (const Failure&) {
      failure = std::current_exception();
    }
  }
  if (failure) {
    std::rethrow_exception(failure);
  }
}

}  // namespace epkit::python
