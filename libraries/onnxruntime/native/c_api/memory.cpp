// Allocators and descriptions of memory. Any can be described, but only the host's used.
#include "c_api/table.h"
#include "platform/platform.h"

// Providers have their own arenas, and share weights without being asked.
struct OrtArenaCfg {};
struct OrtPrepackedWeightsContainer {};

namespace epkit::c_api {
namespace {

constexpr char kHost[] = "Cpu";
constexpr size_t kAlignment = 64;

void* allocate_aligned(OrtAllocator*, size_t size) {
  return size ? platform::allocate_aligned(size, kAlignment) : nullptr;
}

bool is_on_host(std::string_view name) {
  return name == kHost || name.ends_with("Pinned");
}

void serve_descriptions(OrtApi& api) {
  SERVE(CreateCpuMemoryInfo) = [](OrtAllocatorType allocator, OrtMemType type,
                                  OrtMemoryInfo*& out) {
    out = new OrtMemoryInfo{kHost, allocator, type};
  };
  SERVE(CreateMemoryInfo) = [](std::string_view name, OrtAllocatorType allocator, int id,
                               OrtMemType type, OrtMemoryInfo*& out) {
    const auto device =
        is_on_host(name) ? OrtMemoryInfoDeviceType_CPU : OrtMemoryInfoDeviceType_GPU;
    out = new OrtMemoryInfo{std::string(name), allocator, type, device, id};
  };
  SERVE(CreateMemoryInfo_V2) = [](std::string_view name, OrtMemoryInfoDeviceType device,
                                  uint32_t vendor, int32_t id, OrtDeviceMemoryType access, size_t,
                                  OrtAllocatorType allocator, OrtMemoryInfo*& out) {
    out = new OrtMemoryInfo{std::string(name), allocator, {}, device, id, vendor, access};
  };
  api.ReleaseMemoryInfo = destroy;

  SERVE(CompareMemoryInfo) = [](const OrtMemoryInfo& first, const OrtMemoryInfo& second, int& out) {
    out = first == second ? 0 : -1;
  };
  SERVE(MemoryInfoGetName) = [](const OrtMemoryInfo& info, const char*& out) {
    out = info.name.c_str();
  };
  SERVE(MemoryInfoGetId) = [](const OrtMemoryInfo& info, int& out) { out = info.id; };
  SERVE(MemoryInfoGetMemType) = [](const OrtMemoryInfo& info, OrtMemType& out) {
    out = info.memory_type;
  };
  SERVE(MemoryInfoGetType) = [](const OrtMemoryInfo& info, OrtAllocatorType& out) {
    out = info.allocator_type;
  };
  SERVE(MemoryInfoGetDeviceType) = [](const OrtMemoryInfo& info, OrtMemoryInfoDeviceType& out) {
    out = info.device;
  };
  SERVE(MemoryInfoGetDeviceMemType) = [](const OrtMemoryInfo& info) { return info.access; };
  SERVE(MemoryInfoGetVendorId) = [](const OrtMemoryInfo& info) { return info.vendor; };
}

void serve_allocators(OrtApi& api) {
  SERVE(GetAllocatorWithDefaultOptions) = [](OrtAllocator*& out) { out = &default_allocator(); };
  SERVE(CreateAllocator) = [](const OrtSession*, const OrtMemoryInfo& info, OrtAllocator*& out) {
    require_host(&info);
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
  static const auto& info = *new OrtMemoryInfo{kHost};  // It must outlast every thread.
  return info;
}

OrtAllocator& default_allocator() {
  static OrtAllocator allocator{
      .version = 18,  // The last that has no members after `Reserve`.
      .Alloc = allocate_aligned,
      .Free = [](OrtAllocator*, void* memory) { platform::free_aligned(memory); },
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
