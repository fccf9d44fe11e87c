#include "plugin/python/host.h"

namespace epkit::plugin {
namespace {

struct Interruption {
  PyObject *type, *value, *traceback;
  unsigned long thread;
};

// Python calls this on its main thread, between two instructions.
int raise_again(void* argument) {
  const std::unique_ptr<Interruption> raised(static_cast<Interruption*>(argument));
  PyErr_Restore(raised->type, raised->value, raised->traceback);
  if (raised->thread == PyThread_get_thread_ident()) {
    return -1;
  }
  PyErr_Clear();  // It came from another thread, and so not from a signal.
  return 0;
}

}  // namespace

void check(const OrtApi& api, OrtStatus* status) {
  if (status) {
    const Failure failure(api.GetErrorCode(status), api.GetErrorMessage(status));
    api.ReleaseStatus(status);
    throw failure;
  }
}

void repeat_interruption() {
  const bool caller_is_python = PyEval_GetFrame() != nullptr;
  if (!caller_is_python || PyErr_ExceptionMatches(PyExc_Exception)) {
    return;
  }
  auto* raised = new Interruption{nullptr, nullptr, nullptr, PyThread_get_thread_ident()};
  PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
  Py_AddPendingCall(raise_again, raised);
  throw Failure(ORT_FAIL, "the program was interrupted");
}

}  // namespace epkit::plugin
