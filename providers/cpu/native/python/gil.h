// Leaving and re-entering the interpreter.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

namespace epkit {

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
// would run our destructors without the GIL. Such a thread waits for the process to end instead.
template <class Acquire>
auto acquire_or_park(Acquire acquire) {
  try {
    return acquire();
  } catch (abi::__forced_unwind&) {
    while (true) {
      pause();
    }
  }
}

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    acquire_or_park([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_;
};

class WithGil {
 public:
  WithGil() : state_(acquire_or_park(PyGILState_Ensure)) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace epkit
