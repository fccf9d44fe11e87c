#include "interpreter/call.h"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>

#include "interpreter/object.h"
#include "loader/failure.h"
#include "platform/platform.h"

namespace epkit::python {
namespace {

using namespace std::chrono_literals;

// A hung device must not keep the process from ending.
constexpr auto kPatienceAtExit = 10s;
constexpr auto kQuietAtExit = 100ms;

std::atomic<int> calls_under_way = 0;
std::atomic<int> calls_turned_away = 0;
std::atomic<const char*> why_closed = nullptr;
thread_local int own_calls = 0;
thread_local bool is_finalizing_thread = false;

// Guarded by the GIL.
bool is_embedded = false;
bool exit_is_watched = false;
bool has_met_foreign_threads = false;
Py_ssize_t modules_seen = 0;

// The gate. A call is counted before it looks, so whoever closes the gate and then counts sees it.
bool enter() {
  ++calls_under_way;
  if (why_closed && own_calls == 0 && !(is_finalizing_thread && Py_IsInitialized())) {
    ++calls_turned_away;
    --calls_under_way;
    return false;
  }
  ++own_calls;
  return true;
}

void leave() {
  --own_calls;
  --calls_under_way;
}

void close_gate() {
  why_closed = "the process is exiting";
  const WithoutGil released;
  const auto deadline = std::chrono::steady_clock::now() + kPatienceAtExit;
  while (calls_under_way > own_calls && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

// The runs in onnxruntime's queue now fail one by one, and it reports each to a Python callback.
// That would abort the process if Python were finalizing by then.
void wait_for_queued_calls() {
  const WithoutGil released;
  const auto deadline = std::chrono::steady_clock::now() + kPatienceAtExit;
  for (int seen = -1; seen != calls_turned_away && std::chrono::steady_clock::now() < deadline;) {
    seen = calls_turned_away;
    std::this_thread::sleep_for(kQuietAtExit);
  }
}

// Python's own exit. Its other handlers run on this thread, and may still use a bridge.
PyObject* before_finalizing(PyObject*, PyObject*) {
  is_finalizing_thread = true;
  close_gate();
  if (has_met_foreign_threads) {
    wait_for_queued_calls();
  }
  Py_RETURN_NONE;
}

// The exit of a program in which we started Python. Finalizing would end its threads in the middle
// of native code. Its exit handlers must run all the same: they complete profiles and remove files.
void before_exit() {
  if (why_closed) {
    return;
  }
  const auto before = PyGILState_Ensure();
  close_gate();
  try {
    import("epkit_onnxruntime._native").call_method("run_exit_handlers");
  } catch (const Failure& failure) {
    std::fprintf(stderr, "epkit: %s\n", failure.what());
  }
  PyGILState_Release(before);
}

void after_fork() {
  calls_under_way = own_calls;
  if (is_embedded) {  // Python was not told of the fork, so a thread that is gone may hold the GIL.
    why_closed = "epkit cannot be used after a fork; start it in the child only";
  }
}

void watch_pythons_exit() {
  static PyMethodDef handler{"before_finalizing", before_finalizing, METH_NOARGS, nullptr};
  import("atexit").call_method("register", Object::take(PyCFunction_New(&handler, nullptr)));
  platform::at_fork(nullptr, after_fork);
  exit_is_watched = true;
}

// Exit handlers run last first. Ours must come before the destructors of every extension module.
void stay_first_at_exit() {
  const auto modules = PyDict_Size(PyImport_GetModuleDict());
  if (modules > modules_seen) {
    modules_seen = modules;
    platform::at_exit(before_exit);
  }
}

// On a thread of its own, since whoever waits for the one that ends may hold the GIL.
// It deletes `state` last, because from Python 3.12 that makes a thread forget its own.
void discard_thread_state(void* state) {
  const auto discard = [state = static_cast<PyThreadState*>(state)] {
    if (enter()) {
      const auto before = PyGILState_Ensure();
      PyThreadState_Clear(state);
      PyGILState_Release(before);
      PyThreadState_Delete(state);
      leave();
    }
  };
  try {
    std::thread(discard).detach();
  } catch (const std::exception&) {
    // With no thread to be had, the state is leaked.
  }
}

// Making a thread state for each call would cost several times as much as a small run.
PyGILState_STATE take_gil() {
  if (PyGILState_GetThisThreadState()) {
    return PyGILState_Ensure();
  }
  PyGILState_Ensure();  // Never released, so the state stays.
  has_met_foreign_threads = true;
  platform::at_thread_end(discard_thread_state, PyEval_SaveThread());
  return PyGILState_Ensure();
}

}  // namespace

Call::Call() {
  if (!enter()) {
    throw Failure(ORT_FAIL, why_closed.load());
  }
  before_ = take_gil();
  if (!exit_is_watched) {
    try {
      watch_pythons_exit();
    } catch (const std::exception&) {
      // Python is out of memory, as the caller is about to find. The next call tries again.
    }
  }
}

Call::~Call() {
  if (is_embedded) {
    stay_first_at_exit();
  }
  PyGILState_Release(before_);
  leave();
}

void release(PyObject* object) noexcept {
  if (object && enter()) {
    const auto before = take_gil();
    Py_DECREF(object);
    PyGILState_Release(before);
    leave();
  }
}

void adopt_interpreter() {
  is_embedded = exit_is_watched = true;
  platform::at_fork(nullptr, after_fork);
  stay_first_at_exit();
}

}  // namespace epkit::python
