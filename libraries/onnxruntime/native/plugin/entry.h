// What the plugin's second library gives the first.
#pragma once

#include "abi/ort_ep.h"
#include "platform/libraries.h"

// The factory for the provider that is `registered`, in onnxruntime `release`. Throws a `Failure`.
extern "C" EPKIT_EXPORT OrtEpFactory* EpkitCreateFactory(const OrtApi& api, const char* release,
                                                         const char* registered,
                                                         const OrtLogger* logger);
