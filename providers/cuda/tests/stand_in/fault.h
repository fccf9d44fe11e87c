#pragma once

#include <stdexcept>
#include <string>

namespace stand_in {

// The driver's result codes.
enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kLaunchTimeout = 702,
  kAssert = 710,
  kIllegalInstruction = 715,
  kMisalignedAddress = 716,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

// Ends a kernel or a call of the driver.
struct Fault : std::runtime_error {
  Fault(Result code, const std::string& message) : std::runtime_error(message), code(code) {}
  Result code;
};

inline void require(bool condition, Result code, const char* message) {
  if (!condition) throw Fault(code, message);
}

}  // namespace stand_in
