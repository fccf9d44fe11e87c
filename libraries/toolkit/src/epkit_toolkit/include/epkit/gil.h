// Releasing the GIL in a way that is safe while Python exits. Part of epkit-toolkit; needs C++17.
//
// During its shutdown, Python ends a daemon thread that asks for the GIL by unwinding the thread's
// stack. If that starts in a destructor, as in pybind11's gil_scoped_release, the process aborts.
// If it starts elsewhere, destructors of Python objects run without the GIL. With the guards here,
// such a thread sleeps until the process ends.
#pragma once

#include <Python.h>

#include <chrono>
#include <exception>
#include <thread>
#include <utility>

namespace epkit {

// Returns `body()`. If Python ends the thread inside it, the thread sleeps for good instead.
// Use it around a call of Python code or of numpy, which may release the GIL and ask for it again.
template <class Body>
auto parking_at_exit(Body body) {
  try {
    return body();
  } catch (...) {
    // The unwinding of a thread that is being ended is not a C++ exception.
    if (std::current_exception()) {
      throw;
    }
    while (true) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
}

namespace detail {

// The thread's state while it has released the GIL. PyGILState_Ensure would look it up in the
// interpreter, which no longer exists if a daemon thread's work outlasts it.
inline thread_local PyThreadState* released_state = nullptr;

inline void retake_gil(PyThreadState* state) {
  parking_at_exit([state] { PyEval_RestoreThread(state); });
}

}  // namespace detail

// Releases the GIL for its lifetime. Use it in place of pybind11's gil_scoped_release.
class WithoutGil {
 public:
  WithoutGil()
      : state_(PyEval_SaveThread()), outer_(std::exchange(detail::released_state, state_)) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    detail::released_state = outer_;
    detail::retake_gil(state_);
  }

 private:
  PyThreadState* state_;
  PyThreadState* outer_;
};

// Holds the GIL for its lifetime, whether or not it is inside a WithoutGil. It is only for a thread
// that Python has called: on a thread that native code has started, it does nothing.
class WithGil {
 public:
  WithGil() : state_(std::exchange(detail::released_state, nullptr)) {
    if (state_) {
      detail::retake_gil(state_);
    }
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() {
    if (state_) {
      detail::released_state = PyEval_SaveThread();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace epkit
