// Stands in for advapi32's provider functions, with their documented signatures and layouts.
// It keeps what is written, and lets a test act as the trace controller.

#include <cstdint>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <thread>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

struct Guid {
  uint32_t data1;
  uint16_t data2, data3;
  uint8_t data4[8];
};

struct EventDescriptor {
  uint16_t id;
  uint8_t version, channel, level, opcode;
  uint16_t task;
  uint64_t keyword;
};

struct EventDataDescriptor {
  uint64_t pointer;
  uint32_t size;
  uint8_t type, reserved1;
  uint16_t reserved2;
};

using EnableCallback = void (*)(const Guid* source, uint32_t control_code, uint8_t level,
                                uint64_t match_any, uint64_t match_all, void* filter,
                                void* context);

namespace {

constexpr uint64_t kHandle = 0x1122334455667788;  // Catches a handle cut to 32 bits.
constexpr uint32_t kInvalidHandle = 6, kNoMemory = 8, kInvalidParameter = 87, kOverflow = 534;
constexpr int kSetTraits = 2;
constexpr uint8_t kTraceLoggingChannel = 11;
constexpr size_t kMaxEventSize = 65000;

struct Written {
  EventDescriptor descriptor;
  std::string metadata, payload;
};

struct State {
  Guid provider{};
  EnableCallback callback = nullptr;
  void* context = nullptr;
  std::string traits;
  std::deque<Written> events;
  Written last_read{};
  uint8_t running_level = 0;
  bool full = false;
} state;
std::mutex mutex;

}  // namespace

extern "C" {

EXPORTED uint32_t EventRegister(const Guid* provider, EnableCallback callback, void* context,
                                uint64_t* handle) {
  state.provider = *provider;
  state.callback = callback;
  state.context = context;
  if (state.running_level) callback(nullptr, 1, state.running_level, 0, 0, nullptr, context);
  *handle = kHandle;
  return 0;
}

EXPORTED uint32_t EventSetInformation(uint64_t handle, int information_class, void* data,
                                      uint32_t size) {
  if (handle != kHandle) return kInvalidHandle;
  uint16_t stated_size;
  std::memcpy(&stated_size, data, sizeof stated_size);
  if (information_class != kSetTraits || stated_size != size) return kInvalidParameter;
  state.traits.assign(static_cast<const char*>(data), size);
  return 0;
}

EXPORTED uint32_t EventWriteTransfer(uint64_t handle, const EventDescriptor* descriptor,
                                     const Guid*, const Guid*, uint32_t count,
                                     EventDataDescriptor* data) {
  const std::lock_guard lock(mutex);
  if (handle != kHandle || !state.callback) return kInvalidHandle;
  if (state.full) return kNoMemory;
  std::string by_type[3];
  for (uint32_t i = 0; i < count; ++i) {
    if (data[i].type > 2) return kInvalidParameter;
    by_type[data[i].type].append(reinterpret_cast<const char*>(data[i].pointer), data[i].size);
  }
  const auto& [payload, metadata, traits] = by_type;
  if (descriptor->channel != kTraceLoggingChannel) return kInvalidParameter;
  if (traits != state.traits) return kInvalidParameter;
  if (payload.size() + metadata.size() > kMaxEventSize) return kOverflow;
  state.events.push_back({*descriptor, metadata, payload});
  return 0;
}

EXPORTED uint32_t EventUnregister(uint64_t handle) {
  if (handle != kHandle) return kInvalidHandle;
  state.callback = nullptr;
  return 0;
}

EXPORTED void StandInReset(uint8_t running_level) {
  state = State{};
  state.running_level = running_level;
}

EXPORTED void StandInSetFull(int full) {
  const std::lock_guard lock(mutex);
  state.full = full;
}

EXPORTED void StandInControl(uint32_t code, uint8_t level, uint64_t match_any, uint64_t match_all) {
  // As in Windows, on a thread that Python has never seen.
  std::thread(state.callback, nullptr, code, level, match_any, match_all, nullptr, state.context)
      .join();
}

EXPORTED const Guid* StandInProvider() {
  return state.callback ? &state.provider : nullptr;
}

// Gives the oldest event as its level, its keyword, and the address and size of its two parts.
EXPORTED int StandInRead(uint64_t* out) {
  const std::lock_guard lock(mutex);
  if (state.events.empty()) return 0;
  const Written& event = state.last_read = state.events.front();
  state.events.pop_front();
  *out++ = event.descriptor.level;
  *out++ = event.descriptor.keyword;
  for (const std::string* part : {&event.metadata, &event.payload}) {
    *out++ = reinterpret_cast<uint64_t>(part->data());
    *out++ = part->size();
  }
  return 1;
}

}  // extern "C"
