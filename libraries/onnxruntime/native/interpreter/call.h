// Entering Python from any thread, at any time in the life of the process.
#pragma once

#include <Python.h>

#include "platform/libraries.h"

namespace epkit::python {

// Holds the GIL for its lifetime. Calls may nest, and the thread may hold the GIL already.
//
// A thread that Python has not met gets a thread state, which it keeps until it ends. The process
// does not exit while a call is under way, and turns away those that come later.
class EPKIT_EXPORT Call {
 public:
  // Throws a `Failure` if the process is exiting.
  Call();
  Call(const Call&) = delete;
  ~Call();

 private:
  PyGILState_STATE before_;
};

// Releases the GIL for its lifetime. Use it around the host's code, which may take locks.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// Drops a reference, from any thread. Once the process is exiting, the object is left as it is.
EPKIT_EXPORT void release(PyObject* object) noexcept;

// Notes that we have started the interpreter, so that nobody will finalize it. Needs the GIL.
void adopt_interpreter();

}  // namespace epkit::python
