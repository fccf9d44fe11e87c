// Allocators and descriptions of memory. A caller's tensors are always in the host's.
#include <cstdlib>

#include "c_api/table.h"

struct OrtMemoryInfo {
  bool operator==(const OrtMemoryInfo&) const = default;

  OrtAllocatorType allocator_type = OrtDeviceAllocator;
  OrtMemType memory_type = OrtMemTypeDefault;
};

// Providers have their own arenas, and share weights without being asked.
struct OrtArenaCfg {};
struct OrtPrepackedWeightsContainer {};

namespace epkit::c_api {
namespace {

constexpr char kHost[] = "Cpu";
constexpr size_t kAlignment = 64;

void* allocate_aligned(OrtAllocator*, size_t size) {
  const size_t rounded = (size + kAlignment - 1) / kAlignment * kAlignment;
  return rounded ? std::aligned_alloc(kAlignment, rounded) : nullptr;
}

void require_host(bool is_host, std::string_view name) {
  if (!is_host) {
    unsupported("epkit's C API has only the memory \"Cpu\", and not \"" + std::string(name) +
                "\". Pass tensors in the host's memory: epkit copies them to the device.");
  }
}

void serve_descriptions(OrtApi& api) {
  SERVE(CreateCpuMemoryInfo) = [](OrtAllocatorType allocator, OrtMemType type,
                                  OrtMemoryInfo*& out) {
    out = new OrtMemoryInfo{allocator, type};
  };
  SERVE(CreateMemoryInfo) = [](std::string_view name, OrtAllocatorType allocator, int,
                               OrtMemType type, OrtMemoryInfo*& out) {
    require_host(name == kHost, name);
    out = new OrtMemoryInfo{allocator, type};
  };
  SERVE(CreateMemoryInfo_V2) = [](std::string_view name, OrtMemoryInfoDeviceType device, uint32_t,
                                  int32_t, OrtDeviceMemoryType, size_t, OrtAllocatorType allocator,
                                  OrtMemoryInfo*& out) {
    require_host(device == OrtMemoryInfoDeviceType_CPU, name);
    out = new OrtMemoryInfo{allocator};
  };
  api.ReleaseMemoryInfo = destroy;

  SERVE(CompareMemoryInfo) = [](const OrtMemoryInfo& first, const OrtMemoryInfo& second, int& out) {
    out = first == second ? 0 : -1;
  };
  SERVE(MemoryInfoGetName) = [](const OrtMemoryInfo&, const char*& out) { out = kHost; };
  SERVE(MemoryInfoGetId) = [](const OrtMemoryInfo&, int& out) { out = 0; };
  SERVE(MemoryInfoGetMemType) = [](const OrtMemoryInfo& info, OrtMemType& out) {
    out = info.memory_type;
  };
  SERVE(MemoryInfoGetType) = [](const OrtMemoryInfo& info, OrtAllocatorType& out) {
    out = info.allocator_type;
  };
  SERVE(MemoryInfoGetDeviceType) = [](const OrtMemoryInfo*, OrtMemoryInfoDeviceType& out) {
    out = OrtMemoryInfoDeviceType_CPU;
  };
  api.MemoryInfoGetDeviceMemType = [](const OrtMemoryInfo*) { return OrtDeviceMemoryType_DEFAULT; };
  api.MemoryInfoGetVendorId = [](const OrtMemoryInfo*) { return 0u; };
}

void serve_allocators(OrtApi& api) {
  SERVE(GetAllocatorWithDefaultOptions) = [](OrtAllocator*& out) { out = &default_allocator(); };
  SERVE(CreateAllocator) = [](const OrtSession*, const OrtMemoryInfo&, OrtAllocator*& out) {
    out = &default_allocator();
  };
  api.ReleaseAllocator = [](OrtAllocator*) {};
  SERVE(AllocatorAlloc) = [](OrtAllocator& allocator, size_t size, void*& out) {
    out = allocate<char>(allocator, size);
  };
  SERVE(AllocatorFree) = [](OrtAllocator& allocator, void* memory) {
    with_free(allocator).Free(&allocator, memory);
  };
  SERVE(AllocatorGetInfo) = [](const OrtAllocator& allocator, const OrtMemoryInfo*& out) {
    out = allocator.Info ? allocator.Info(&allocator) : &host_memory();
  };

  SERVE(CreateArenaCfg) = [](size_t, int, int, int, OrtArenaCfg*& out) { out = new OrtArenaCfg; };
  SERVE(CreateArenaCfgV2) = [](const char* const*, const size_t*, size_t, OrtArenaCfg*& out) {
    out = new OrtArenaCfg;
  };
  api.ReleaseArenaCfg = destroy;
  api.CreateAndRegisterAllocator = ignore;
  api.CreateAndRegisterAllocatorV2 = ignore;
  SERVE(CreatePrepackedWeightsContainer) = [](OrtPrepackedWeightsContainer*& out) {
    out = new OrtPrepackedWeightsContainer;
  };
  api.ReleasePrepackedWeightsContainer = destroy;
}

}  // namespace

const OrtMemoryInfo& host_memory() {
  static constexpr OrtMemoryInfo info;
  return info;
}

OrtAllocator& default_allocator() {
  static OrtAllocator allocator{
      .version = 18,  // The last that has no members after `Reserve`.
      .Alloc = allocate_aligned,
      .Free = [](OrtAllocator*, void* memory) { std::free(memory); },
      .Info = [](const OrtAllocator*) { return &host_memory(); },
      .Reserve = allocate_aligned,
      .GetStats = nullptr,
      .AllocOnStream = nullptr,
  };
  return allocator;
}

void serve_memory(OrtApi& api) {
  serve_descriptions(api);
  serve_allocators(api);
}

}  // namespace epkit::c_api
