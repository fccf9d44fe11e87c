// The slots that need no Python, by subject, and the table of those that do.
#pragma once

#include <epkit.h>

#include "c_api/objects.h"

namespace epkit::c_api {

void serve_memory(OrtApi& api);
void serve_metadata(OrtApi& api);
void serve_strings(OrtApi& api);
void serve_types(OrtApi& api);
void serve_values(OrtApi& api);

OrtAllocator& default_allocator();
const OrtMemoryInfo& host_memory();

// Throws unless the value is a tensor.
Tensor& tensor_of(const OrtValue& value);

// What the second library fills. A slot that stays null is one that epkit lacks.
struct PythonApi : OrtApi {
  decltype(&::EpkitGetLastRun) EpkitGetLastRun;
  decltype(&::EpkitGetPlacement) EpkitGetPlacement;
  decltype(&::EpkitSetFallbackCallback) EpkitSetFallbackCallback;
  decltype(&::EpkitSetStrict) EpkitSetStrict;
  decltype(&::EpkitStartProfile) EpkitStartProfile;
  decltype(&::EpkitStopProfile) EpkitStopProfile;
};

}  // namespace epkit::c_api
