// Leaving and re-entering the interpreter.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <utility>

namespace epkit {

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
// would run our destructors without the GIL. Such a thread waits for the process to end instead.
template <class Body>
auto parking_at_exit(Body body) {
  try {
    return body();
  } catch (abi::__forced_unwind&) {
    while (true) {
      pause();
    }
  }
}

// The thread's state while it has let go of the GIL. PyGILState_Ensure would look it up in the
// interpreter, which is gone if a daemon thread's run outlives it.
inline thread_local PyThreadState* released_state = nullptr;

inline void release_gil() {
  released_state = PyEval_SaveThread();
}

inline void retake_gil() {
  parking_at_exit([] { PyEval_RestoreThread(std::exchange(released_state, nullptr)); });
}

class WithoutGil {
 public:
  WithoutGil() { release_gil(); }
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { retake_gil(); }
};

// For a thread that Python has called, whether or not it is within a WithoutGil.
class WithGil {
 public:
  WithGil() : was_released_(released_state != nullptr) {
    if (was_released_) {
      retake_gil();
    }
  }
  WithGil(const WithGil&) = delete;
  ~WithGil() {
    if (was_released_) {
      release_gil();
    }
  }

 private:
  bool was_released_;
};

}  // namespace epkit
