// The entry points of libcuda.so.1 that the provider uses, each as strict as the real one may be.

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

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

int in_context(const char* name, const auto& body) {
  return device.call(name, true, std::cref(body));
}

int anywhere(const char* name, const Work& body) {
  return device.call(name, false, body);
}

void require_device(int ordinal) {
  require(ordinal == 0, kInvalidDevice, "there is one device");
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

// CUDA_KERNEL_NODE_PARAMS, as far as its first version goes.
struct KernelCall {
  Handle function;
  unsigned grid_x, grid_y, grid_z, x, y, z, shared_bytes;
  void** arguments;
};

// The arguments are copied now.
Work prepare(const KernelCall& call) {
  auto function = device.functions.get(call.function);
  Launch launch{
      {call.grid_x, call.grid_y, call.grid_z}, {call.x, call.y, call.z}, call.shared_bytes, {}};
  check_launch(*function, launch);
  if (device.skips_kernels) return [] {};
  launch.parameters.resize(function->kernel.parameter_bytes);
  void** argument = call.arguments;
  for (const auto [offset, size] : function->kernel.parameters) {
    std::memcpy(launch.parameters.data() + offset, *argument++, size);
  }
  return [function = std::move(function), launch = std::move(launch)] {
    ++device.count("kernels");
    ++device.count("kernels:" + function->kernel.name);
    run(function->kernel, launch, device.memory, device.runs_backwards);
  };
}

// The latest node that may run does, so that a missing dependency shows.
void run_graph(const std::vector<Node>& nodes) {
  std::vector<bool> is_done(nodes.size());
  std::vector<size_t> wanted(nodes.size());
  std::iota(wanted.begin(), wanted.end(), 0);
  while (!wanted.empty()) {
    const size_t position = wanted.back();
    const Node& node = nodes[position];
    const auto missing =
        std::ranges::find_if(node.earlier, [&](size_t at) { return !is_done[at]; });
    if (missing != node.earlier.end()) {
      wanted.push_back(*missing);
      continue;
    }
    if (!is_done[position]) node.work();
    is_done[position] = true;
    wanted.pop_back();
  }
}

void add_node(Handle handle, std::vector<size_t> earlier, Work work) {
  auto& nodes = device.graphs.get(handle)->nodes;
  nodes.push_back({device.nodes.add({handle, nodes.size()}), std::move(earlier), std::move(work)});
}

size_t position_in(Handle graph, Handle node) {
  const auto place = device.nodes.get(node);
  require(place->graph == graph, kInvalidValue, "the node is of another graph");
  return place->position;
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
    require(!device.has_forked, kNotInitialized, "initialised before a fork");
    if (!device.is_initialized) pthread_atfork(nullptr, nullptr, [] { device.has_forked = true; });
    device.is_initialized = true;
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
    require(device.memory.bytes_in_use() + size <= device.capacity, kOutOfMemory, "it is full");
    *address = device.memory.allocate(size);
  });
}

// Does not wait for queued work, so work that still needs the memory faults.
int cuMemFree(uint64_t address) {
  return in_context(__func__, [&] { device.memory.free(address); });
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
    device.count("bytes uploaded") += size;
    device.enqueue(stream, [=] { std::memcpy(device.memory.at(target, size), source, size); });
  });
}

int cuMemcpyDtoHAsync(uint8_t* target, uint64_t source, size_t size, Handle stream) {
  return in_context(__func__, [&] {
    copy_range(source, size);
    device.count("bytes downloaded") += size;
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
    const KernelCall call{handle, grid_x, grid_y, grid_z, x, y, z, shared_bytes, arguments};
    device.enqueue(stream, prepare(call));
  });
}

int cuStreamCreate(Handle* handle, unsigned flags) {
  enum { kNonBlocking = 1 };
  return in_context(__func__, [&] {
    *handle = device.streams.add({});
    device.streams.get(*handle)->blocks_legacy_stream = !(flags & kNonBlocking);
  });
}

int cuStreamDestroy(Handle stream) {
  return in_context(__func__, [&] {
    device.finish(*device.streams.get(stream));
    device.streams.remove(stream);
  });
}

// Waits for no other stream, except that the legacy one follows those that block it.
int cuStreamSynchronize(Handle handle) {
  return in_context(__func__, [&] {
    const auto stream = device.stream(handle);
    require(!stream->captured, kCaptureUnsupported, "the stream is being captured");
    if (stream == device.default_stream) {
      device.streams.for_each([](Stream& other) {
        if (other.blocks_legacy_stream) device.finish(other);
      });
    }
    device.finish(*stream);
  });
}

// If any thread is capturing a stream, in whatever mode, both this call and the capture fail.
int cuCtxSynchronize() {
  return in_context(__func__, [&] {
    bool any_is_captured = false;
    device.streams.for_each([&](Stream& stream) {
      if (stream.captured) any_is_captured = stream.is_invalidated = true;
    });
    require(!any_is_captured, kCaptureUnsupported, "a stream is being captured");
    device.finish(*device.default_stream);
    device.streams.for_each([](Stream& stream) { device.finish(stream); });
  });
}

int cuStreamBeginCapture(Handle handle, int) {
  return in_context(__func__, [&] {
    const auto stream = device.stream(handle);
    require(stream != device.default_stream, kCaptureUnsupported, "it is the default stream");
    require(!stream->captured, kIllegalState, "the stream is being captured already");
    stream->captured.emplace();
    stream->is_invalidated = false;
  });
}

int cuStreamEndCapture(Handle handle, Handle* graph) {
  return in_context(__func__, [&] {
    const auto stream = device.stream(handle);
    const auto captured = std::exchange(stream->captured, std::nullopt);
    require(captured.has_value(), kIllegalState, "the stream is not being captured");
    require(!stream->is_invalidated, kCaptureInvalidated, "the capture was invalidated");
    *graph = device.graphs.add({});
    for (size_t at = 0; at < captured->size(); ++at) {
      add_node(*graph, at ? std::vector{at - 1} : std::vector<size_t>(), (*captured)[at]);
    }
  });
}

int cuGraphCreate(Handle* graph, unsigned) {
  return in_context(__func__, [&] { *graph = device.graphs.add({}); });
}

int cuGraphAddKernelNode(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                         const KernelCall* call) {
  return in_context(__func__, [&] {
    std::vector<size_t> earlier;
    for (size_t at = 0; at < count; ++at) {
      earlier.push_back(position_in(graph, dependencies[at]));
    }
    add_node(graph, std::move(earlier), prepare(*call));
    *node = device.graphs.get(graph)->nodes.back().handle;
  });
}

int cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t) {
  return in_context(__func__, [&] {
    const auto nodes = std::make_shared<std::vector<Node>>(device.graphs.get(graph)->nodes);
    *executable = device.executable_graphs.add({graph, nodes});
  });
}

// The node must still be in the graph that was instantiated.
int cuGraphExecKernelNodeSetParams(Handle handle, Handle node, const KernelCall* call) {
  return in_context(__func__, [&] {
    const auto executable = device.executable_graphs.get(handle);
    const size_t position = position_in(executable->source, node);
    auto& nodes = executable->nodes;
    require(position < nodes->size(), kInvalidValue, "the node was added later");
    if (nodes.use_count() > 1) nodes = std::make_shared<std::vector<Node>>(*nodes);
    (*nodes)[position].work = prepare(*call);
  });
}

int cuGraphDestroy(Handle graph) {
  return in_context(__func__, [&] {
    for (const Node& node : device.graphs.get(graph)->nodes) {
      device.nodes.remove(node.handle);
    }
    device.graphs.remove(graph);
  });
}

int cuGraphExecDestroy(Handle executable) {
  return in_context(__func__, [&] { device.executable_graphs.remove(executable); });
}

int cuGraphLaunch(Handle executable, Handle stream) {
  return in_context(__func__, [&] {
    device.enqueue(stream, [nodes = device.executable_graphs.get(executable)->nodes] {
      if (!device.skips_kernels) run_graph(*nodes);
    });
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
