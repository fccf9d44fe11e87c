#include "device.h"

#include <cstdio>

namespace stand_in {
namespace {

constexpr Handle kPerThreadStream = 2;

bool is_sticky(int code) {
  return code == kIllegalAddress || code == kLaunchTimeout ||
         (code >= kAssert && code <= kLaunchFailed);
}

void throw_if_injected(Device& device, std::string_view name) {
  const auto found = device.injections.find(name);
  if (found == device.injections.end() || found->second.calls_before-- > 0) return;
  const int code = found->second.code;
  if (--found->second.times == 0) device.injections.erase(found);
  throw Fault(static_cast<Result>(code), "an injected fault");
}

}  // namespace

thread_local int context_depth = 0;

// Never destroyed, since finalisers call the driver while the process exits.
Device& Device::instance() {
  static Device* device = new Device();
  return *device;
}

std::shared_ptr<Stream> Device::stream(Handle handle) {
  return handle <= kPerThreadStream ? default_stream : streams.get(handle);
}

void Device::enqueue(Handle handle, Work work) {
  const auto target = stream(handle);
  if (target->captured) {
    target->captured->push_back(std::move(work));
  } else {
    target->queued.push_back(std::move(work));
  }
}

void Device::finish(Stream& stream) {
  const std::deque<Work> queued = std::move(stream.queued);
  stream.queued.clear();
  for (const Work& work : queued) {
    work();
  }
}

int64_t& Device::count(std::string_view name) {
  const auto found = counts.find(name);
  return found == counts.end() ? counts[std::string(name)] : found->second;
}

int Device::call(std::string_view name, bool needs_context, const Work& body) {
  const std::lock_guard lock(mutex);
  ++calls;
  ++count(name);
  if (needs_context && sticky_error != kSuccess) return sticky_error;
  try {
    throw_if_injected(*this, name);
    const bool is_early = name == "cuInit" || name == "cuDriverGetVersion";
    require(is_early || (is_initialized && !has_forked), kNotInitialized,
            "cuInit was not called, or was called before a fork");
    require(!needs_context || context_depth > 0, kInvalidContext, "the thread has no context");
    body();
    return kSuccess;
  } catch (const Fault& fault) {
    last_fault = std::string(name) + ": " + fault.what();
    if (is_sticky(fault.code)) sticky_error = fault.code;
    if (fault.code != kOutOfMemory) std::fprintf(stderr, "stand-in: %s\n", last_fault.c_str());
    return fault.code;
  }
}

}  // namespace stand_in

// The controls, which a real driver does not have.

using stand_in::Device;

extern "C" {

void stand_in_inject(const char* entry_point, int code, int calls_before, int times) {
  const std::lock_guard lock(Device::instance().mutex);
  Device::instance().injections[entry_point] = {code, calls_before, times};
}

// Calls of an entry point, or: "calls" of them all, "kernels", "kernels:NAME", "bytes uploaded",
// "bytes downloaded".
int64_t stand_in_count(const char* name) {
  const std::lock_guard lock(Device::instance().mutex);
  Device& device = Device::instance();
  return name == std::string_view("calls") ? device.calls : device.count(name);
}

size_t stand_in_bytes_in_use() {
  const std::lock_guard lock(Device::instance().mutex);
  return Device::instance().memory.bytes_in_use();
}

void stand_in_set_capacity(size_t bytes) {
  Device::instance().capacity = bytes;
}

void stand_in_run_backwards(int backwards) {
  Device::instance().runs_backwards = backwards;
}

// A kernel that is launched or put in a graph from now on has its geometry checked, and no more.
void stand_in_skip_kernels(int skips) {
  Device::instance().skips_kernels = skips;
}

const char* stand_in_last_fault() {
  return Device::instance().last_fault.c_str();
}

// Forgets faults and the settings above. Memory and modules stay.
void stand_in_reset() {
  Device& device = Device::instance();
  const std::lock_guard lock(device.mutex);
  device.sticky_error = stand_in::kSuccess;
  device.capacity = Device().capacity;
  device.runs_backwards = false;
  device.skips_kernels = false;
  device.injections.clear();
  device.last_fault.clear();
}

}  // extern "C"
