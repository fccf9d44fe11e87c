// The entry points of libcuda.so.1 that the provider uses, each as strict as the real one may be.

#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "device.h"
#include "instructions/decoder.h"

using namespace stand_in;

namespace {

constexpr size_t kDefaultSharedBytes = 48 * 1024;
constexpr size_t kMaxSharedBytes = 99 * 1024;  // The least of any architecture since sm_80.
constexpr size_t kMaxParameterBytes = 4096;
constexpr uint64_t kContext = 0xc0de;

Device& device = Device::instance();

int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : otherwise;
}

int architecture() {
  return setting("STAND_IN_ARCHITECTURE", 80);
}

int in_context(const char* name, const Work& body) {
  return device.call(name, true, body);
}

int anywhere(const char* name, const Work& body) {
  return device.call(name, false, body);
}

void require_device(int ordinal) {
  require(ordinal == 0, kInvalidDevice, "there is one device");
}

void require_no_capture() {
  require(!is_capturing, kCaptureUnsupported, "not allowed while the thread captures a graph");
}

// A copy with a bad range is refused, where a kernel's access would be fatal.
uint8_t* copy_range(uint64_t address, size_t size) {
  try {
    return device.memory.at(address, size);
  } catch (const Fault& fault) {
    throw Fault(kInvalidValue, fault.what());
  }
}

void check_launch(const Function& function, const Launch& launch) {
  const auto [x, y, z] = launch.block;
  require(x * y * z > 0 && x * y * z <= function.kernel.max_threads && z <= 64, kInvalidValue,
          "a bad block size");
  const auto [wide, high, deep] = launch.grid;
  require(wide > 0 && wide < (1u << 31) && high > 0 && high < 65536 && deep > 0 && deep < 65536,
          kInvalidValue, "a bad grid size");
  require(launch.dynamic_shared_bytes <= function.max_dynamic_shared_bytes, kInvalidValue,
          "more shared memory than the function was allowed");
  require(function.kernel.parameter_bytes <= kMaxParameterBytes, kInvalidValue,
          "too many parameters");
}

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (status) *status = *function ? 0 : 1;
  return kSuccess;
}

int cuInit(unsigned) {
  if (const int code = setting("STAND_IN_INIT_ERROR", kSuccess)) return code;
  return anywhere(__func__, [] {
    if (device.initialized_in == 0) device.initialized_in = getpid();
    require(device.initialized_in == getpid(), kNotInitialized, "initialised before a fork");
  });
}

int cuDriverGetVersion(int* version) {
  return anywhere(__func__, [&] { *version = setting("STAND_IN_DRIVER_VERSION", 13000); });
}

int cuDeviceGetCount(int* count) {
  return anywhere(__func__, [&] { *count = 1; });
}

int cuDeviceGet(int* handle, int ordinal) {
  return anywhere(__func__, [&] {
    require_device(ordinal);
    *handle = ordinal;
  });
}

int cuDeviceGetName(char* name, int size, int handle) {
  return anywhere(__func__, [&] {
    require_device(handle);
    std::snprintf(name, size, "Stand-in GPU");
  });
}

int cuDeviceGetAttribute(int* value, int attribute, int handle) {
  enum { kMultiprocessors = 16, kMajor = 75, kMinor = 76 };
  return anywhere(__func__, [&] {
    require_device(handle);
    // With few multiprocessors, small tests reach the kernels that are meant for large problems.
    const std::map<int, int> known = {
        {kMultiprocessors, 4}, {kMajor, architecture() / 10}, {kMinor, architecture() % 10}};
    require(known.contains(attribute), kInvalidValue, "the stand-in lacks this attribute");
    *value = known.at(attribute);
  });
}

int cuDevicePrimaryCtxRetain(uint64_t* context, int handle) {
  return anywhere(__func__, [&] {
    require_device(handle);
    *context = kContext;
  });
}

int cuCtxPushCurrent(uint64_t context) {
  return anywhere(__func__, [&] {
    require(context == kContext, kInvalidContext, "an unknown context");
    ++context_depth;
  });
}

int cuCtxPopCurrent(uint64_t* context) {
  return anywhere(__func__, [&] {
    require(context_depth > 0, kInvalidContext, "the thread has no context");
    --context_depth;
    if (context) *context = kContext;
  });
}

int cuMemAlloc(uint64_t* address, size_t size) {
  return in_context(__func__, [&] {
    require_no_capture();
    require(device.memory.bytes_in_use() + size <= device.capacity, kOutOfMemory, "it is full");
    *address = device.memory.allocate(size);
  });
}

// Does not wait for queued work, so work that still needs the memory faults.
int cuMemFree(uint64_t address) {
  return in_context(__func__, [&] {
    require_no_capture();
    device.memory.free(address);
  });
}

int cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return in_context(__func__, [&] {
    const uint64_t address = device.memory.allocate(size);
    *pointer = device.memory.at(address, size);
    device.mapped[*pointer] = address;
  });
}

int cuMemHostGetDevicePointer(uint64_t* address, void* pointer, unsigned) {
  return in_context(__func__, [&] {
    require(device.mapped.contains(pointer), kInvalidValue, "the memory is not mapped");
    *address = device.mapped[pointer];
  });
}

int cuMemFreeHost(void* pointer) {
  return in_context(__func__, [&] {
    require(device.mapped.contains(pointer), kInvalidValue, "the memory is not mapped");
    device.memory.free(device.mapped.extract(pointer).mapped());
  });
}

int cuMemcpyHtoDAsync(uint64_t target, const uint8_t* source, size_t size, Handle stream) {
  return in_context(__func__, [&] {
    copy_range(target, size);
    device.counts["bytes uploaded"] += size;
    device.enqueue(stream, [=] { std::memcpy(device.memory.at(target, size), source, size); });
  });
}

int cuMemcpyDtoHAsync(uint8_t* target, uint64_t source, size_t size, Handle stream) {
  return in_context(__func__, [&] {
    copy_range(source, size);
    device.counts["bytes downloaded"] += size;
    device.enqueue(stream, [=] { std::memcpy(target, device.memory.at(source, size), size); });
  });
}

int cuMemcpyDtoDAsync(uint64_t target, uint64_t source, size_t size, Handle stream) {
  return in_context(__func__, [&] {
    copy_range(target, size);
    copy_range(source, size);
    device.enqueue(stream, [=] {
      std::memmove(device.memory.at(target, size), device.memory.at(source, size), size);
    });
  });
}

int cuModuleLoadData(Handle* handle, const void* image) {
  return in_context(__func__, [&] {
    require_no_capture();
    const ptx::Module module = ptx::parse(ptx::extract(image));
    const int target = std::stoi(module.target.substr(std::strlen("sm_")));
    require(target / 10 == architecture() / 10 && target <= architecture(), kNoBinaryForGpu,
            "the cubin is for another architecture");
    std::map<std::string, uint64_t> globals;
    for (ptx::Variable variable : module.variables) {
      if (variable.space != "global") continue;
      const uint64_t address = globals[variable.name] = device.memory.allocate(variable.size);
      variable.contents.resize(variable.size);
      std::memcpy(device.memory.at(address, variable.size), variable.contents.data(),
                  variable.size);
    }
    std::map<std::string, Handle> functions;
    for (const ptx::Entry& entry : module.entries) {
      Kernel kernel = decode(module, entry, globals);
      const size_t room = kDefaultSharedBytes - kernel.static_shared_bytes;
      functions[entry.name] = device.functions.add({std::move(kernel), room});
    }
    *handle = device.modules.add(functions);
  });
}

int cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  return in_context(__func__, [&] {
    require(device.modules.get(module)->contains(name), kNotFound, "no such kernel");
    *function = device.modules.get(module)->at(name);
  });
}

int cuFuncSetAttribute(Handle handle, int attribute, int value) {
  enum { kMaxDynamicSharedBytes = 8 };
  return in_context(__func__, [&] {
    const auto function = device.functions.get(handle);
    require(attribute == kMaxDynamicSharedBytes, kInvalidValue,
            "the stand-in lacks this attribute");
    require(function->kernel.static_shared_bytes + value <= kMaxSharedBytes, kInvalidValue,
            "more shared memory than the device has");
    function->max_dynamic_shared_bytes = value;
  });
}

int cuLaunchKernel(Handle handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                   unsigned y, unsigned z, unsigned shared_bytes, Handle stream, void** arguments,
                   void**) {
  return in_context(__func__, [&] {
    const auto function = device.functions.get(handle);
    Launch launch{{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, {}};
    check_launch(*function, launch);
    launch.parameters.resize(function->kernel.parameter_bytes);
    for (const auto [offset, size] : function->kernel.parameters) {
      std::memcpy(launch.parameters.data() + offset, *arguments++, size);
    }
    device.enqueue(stream, [function, launch] {
      ++device.counts["kernels"];
      ++device.counts["kernels:" + function->kernel.name];
      run(function->kernel, launch, device.memory, device.runs_backwards);
    });
  });
}

int cuStreamCreate(Handle* stream, unsigned) {
  return in_context(__func__, [&] { *stream = device.streams.add({}); });
}

int cuStreamDestroy(Handle stream) {
  return in_context(__func__, [&] {
    device.finish(*device.streams.get(stream));
    device.streams.remove(stream);
  });
}

int cuStreamSynchronize(Handle handle) {
  return in_context(__func__, [&] {
    const auto stream = device.stream(handle);
    require(!stream->captured, kCaptureUnsupported, "the stream is being captured");
    device.finish(*stream);
  });
}

int cuStreamBeginCapture(Handle handle, int) {
  return in_context(__func__, [&] {
    const auto stream = device.stream(handle);
    require(stream != device.default_stream, kCaptureUnsupported, "it is the default stream");
    require(!stream->captured, kIllegalState, "the stream is being captured already");
    stream->captured.emplace();
    is_capturing = true;
  });
}

int cuStreamEndCapture(Handle handle, Handle* graph) {
  is_capturing = false;
  return in_context(__func__, [&] {
    auto& captured = device.stream(handle)->captured;
    require(captured.has_value(), kIllegalState, "the stream is not being captured");
    *graph = device.graphs.add(std::move(*captured));
    captured.reset();
  });
}

int cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t) {
  return in_context(__func__,
                    [&] { *executable = device.executable_graphs.add(*device.graphs.get(graph)); });
}

int cuGraphDestroy(Handle graph) {
  return in_context(__func__, [&] { device.graphs.remove(graph); });
}

int cuGraphExecDestroy(Handle executable) {
  return in_context(__func__, [&] { device.executable_graphs.remove(executable); });
}

int cuGraphLaunch(Handle executable, Handle stream) {
  return in_context(__func__, [&] {
    for (const Work& work : *device.executable_graphs.get(executable)) {
      device.enqueue(stream, work);
    }
  });
}

int cuEventCreate(Handle* event, unsigned) {
  return in_context(__func__, [&] { *event = device.events.add({}); });
}

int cuEventDestroy(Handle event) {
  return in_context(__func__, [&] { device.events.remove(event); });
}

int cuEventRecord(Handle handle, Handle stream) {
  return in_context(__func__, [&] {
    const auto event = device.events.get(handle);
    event->milliseconds.reset();
    device.enqueue(stream, [event] {
      const auto now = std::chrono::steady_clock::now().time_since_epoch();
      event->milliseconds = std::chrono::duration<double, std::milli>(now).count();
    });
  });
}

int cuEventElapsedTime(float* milliseconds, Handle first, Handle second) {
  return in_context(__func__, [&] {
    const auto start = device.events.get(first)->milliseconds;
    const auto end = device.events.get(second)->milliseconds;
    require(start && end, kNotReady, "an event has not happened yet");
    *milliseconds = *end - *start;
  });
}

}  // extern "C"
