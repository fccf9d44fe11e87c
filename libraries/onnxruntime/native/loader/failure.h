// The exception that both bridges turn into a status before they return to their caller.
#pragma once

#include <stdexcept>
#include <string>

#include "abi/ort_api.h"

namespace epkit {

struct Failure : std::runtime_error {
  Failure(OrtErrorCode code, const std::string& message) : runtime_error(message), code(code) {}

  OrtErrorCode code;
};

// Runs `body`. Gives null, or what `make_status(code, message)` makes of its exception.
template <class MakeStatus, class Body>
OrtStatus* as_status(MakeStatus make_status, Body body) {
  try {
    body();
    return nullptr;
  } catch (const Failure& failure) {
    return make_status(failure.code, failure.what());
  } catch (const std::bad_alloc&) {
    return make_status(ORT_FAIL, "out of memory");
  } catch (const std::exception& error) {
    return make_status(ORT_RUNTIME_EXCEPTION, error.what());
  }
}

}  // namespace epkit
