// A libQnnHtp.so that behaves as on a Snapdragon, where Qualcomm's simulator does not.
//
// It passes all the work on to the simulator, at SIMULATOR. It shares no declaration with the
// provider, so that a wrong offset there shows here.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

extern "C" {
uint32_t stand_in_soc, stand_in_architecture;
uint32_t stand_in_room;     // For so many contexts.
uint32_t stand_in_life;     // Raising it restarts the NPU.
uint32_t stand_in_is_down;  // It has not come back from a restart.
uint32_t stand_in_refuses_votes;
void (*stand_in_before_execute)();
}

namespace {

using Status = uint64_t;
using Handle = void*;
using Settings = const void* const*;

constexpr Status kNoMemory = 1002, kRestarted = 1007, kCannotLoad = 1009, kStillDown = 1011;
constexpr Status kInUse = 14003, kBadConfig = 5010;
constexpr size_t kTable = 40, kSlots = 64;

struct Context {
  uint32_t life;
  uint64_t spill_fill = 0;  // Made up: the size of its binary.
  uint64_t shared = 0;      // The size of the buffer that it has made or joined.
};

void* simulator[kSlots];
std::recursive_mutex mutex;
std::map<Handle, uint32_t> devices;  // The life in which each was made. Likewise the next two.
std::map<Handle, uint32_t> graphs;
std::map<uint32_t, uint32_t> clients;
std::map<Handle, Context> contexts;
std::string journal;

template <typename... Words>
void note(Words... words) {
  std::lock_guard lock(mutex);
  std::ostringstream line;
  ((line << words << ' '), ...);
  journal += line.str() + '\n';
}

template <typename T>
T at(const void* record, size_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(record) + offset, sizeof value);
  return value;
}

template <typename... Arguments>
Status forward(size_t slot, Arguments... arguments) {
  return reinterpret_cast<Status (*)(Arguments...)>(simulator[slot])(arguments...);
}

bool finds_skel() {
  const char* variable = std::getenv("ADSP_LIBRARY_PATH");
  std::istringstream folders(variable ? variable : "");
  const std::string name = "libQnnHtpV" + std::to_string(stand_in_architecture) + "Skel.so";
  for (std::string folder; std::getline(folders, folder, ';');) {
    if (std::filesystem::exists(std::filesystem::path(folder) / name)) return true;
  }
  return false;
}

Status create_device(Handle log, Settings, Handle* device) {
  std::lock_guard lock(mutex);
  if (stand_in_is_down) return kStillDown;
  if (!finds_skel()) return kCannotLoad;
  // The simulator has one SoC for the process, and the other tests use this one.
  const uint32_t record[32] = {0, 57, 57};
  const void* setting[] = {nullptr, record};
  const void* settings[] = {setting, nullptr};
  const Status status = forward(40, log, settings, device);
  devices[*device] = stand_in_life;
  return status;
}

Status free_device(Handle device) {
  std::lock_guard lock(mutex);
  if (!contexts.empty()) {
    note("misuse: a device is freed before its contexts");
    return kInUse;
  }
  devices.erase(device);
  return forward(43, device);
}

Status get_platform(Handle, const void** platform) {
  static uint32_t chip[8];
  static const void* hardware[] = {reinterpret_cast<void*>(1), nullptr, nullptr, nullptr, chip};
  static const void* info[] = {reinterpret_cast<void*>(1), reinterpret_cast<void*>(1), hardware};
  chip[4] = stand_in_soc;
  chip[6] = stand_in_architecture;
  *platform = info;
  return 0;
}

Status free_platform(Handle, const void*) {
  return 0;
}

// Takes out the settings that only a device knows, and has `make` create the context.
template <typename Make>
Status add_context(Handle device, Settings given, uint64_t size, Handle* handle, Make make) {
  std::lock_guard lock(mutex);
  if (devices.at(device) != stand_in_life) return kRestarted;
  if (contexts.size() >= stand_in_room) return kNoMemory;
  Context context{stand_in_life, size};
  std::vector<const void*> settings;
  for (; given && *given; ++given) {
    const void* record = at<const void*>(*given, 8);
    if (at<uint32_t>(*given, 0) == 1) {
      note("priority", at<uint32_t>(*given, 8));
    } else if (at<uint32_t>(record, 0) == 2) {
      const Handle leader = at<Handle>(record, 8);
      if (leader && !contexts.contains(leader)) return kBadConfig;
      context.shared = leader ? contexts[leader].shared : at<uint64_t>(record, 16);
      if (context.shared < size) return kBadConfig;
      note(leader ? "joins" : "leads", context.shared);
      continue;
    }
    settings.push_back(*given);
  }
  settings.push_back(nullptr);
  if (const Status status = make(settings.data())) return status;
  contexts[*handle] = context;
  note("contexts", contexts.size());
  return 0;
}

Status create_context(Handle backend, Handle device, Settings given, Handle* handle) {
  return add_context(device, given, 0, handle, [&](Settings settings) {
    note("compile");
    return forward(9, backend, device, settings, handle);
  });
}

Status restore_context(Handle backend, Handle device, Settings given, const void* binary,
                       uint64_t size, Handle* handle, Handle profile) {
  return add_context(device, given, size, handle, [&](Settings settings) {
    note("restore");
    return forward(13, backend, device, settings, binary, size, handle, profile);
  });
}

Status free_context(Handle context, Handle profile) {
  std::lock_guard lock(mutex);
  if (contexts.erase(context) == 0) note("misuse: a context is freed twice");
  return forward(14, context, profile);
}

Status get_context_property(Handle context, Settings properties) {
  std::lock_guard lock(mutex);
  auto* record = at<uint64_t*>(properties[0], 8);
  if (at<uint32_t>(record, 0) != 2) return kBadConfig;
  record[1] = contexts.at(context).spill_fill;
  return record[1] ? 0 : forward(11, context, &record[1]);
}

Status create_graph(Handle context, const char* name, Settings settings, Handle* graph) {
  std::lock_guard lock(mutex);
  const Status status = forward(15, context, name, settings, graph);
  graphs[*graph] = contexts.at(context).life;
  return status;
}

Status retrieve_graph(Handle context, const char* name, Handle* graph) {
  std::lock_guard lock(mutex);
  const Status status = forward(20, context, name, graph);
  graphs[*graph] = contexts.at(context).life;
  return status;
}

Status execute(Handle graph, const void* inputs, uint32_t input_count, void* outputs,
               uint32_t output_count, Handle profile, Handle signal) {
  if (stand_in_before_execute) stand_in_before_execute();
  if (std::lock_guard lock(mutex); graphs.at(graph) != stand_in_life) {
    note("dead");
    return kRestarted;
  }
  note("execute", profile ? "profiled" : "plain");
  return forward(21, graph, inputs, input_count, outputs, output_count, profile, signal);
}

Status set_log_level(Handle log, uint32_t level) {
  note("log", level);
  return forward(26, log, level);
}

Status create_client(uint32_t, uint32_t, uint32_t* client) {
  static uint32_t count = 0;
  std::lock_guard lock(mutex);
  clients[*client = ++count] = stand_in_life;
  return 0;
}

Status destroy_client(uint32_t client) {
  std::lock_guard lock(mutex);
  note(clients.at(client) == stand_in_life ? "withdrawn" : "misuse: a dead client is destroyed");
  return 0;
}

Status vote(uint32_t client, const uint32_t* const* records) {
  std::lock_guard lock(mutex);
  if (clients.at(client) != stand_in_life) return kRestarted;
  if (stand_in_refuses_votes) return kBadConfig;
  for (; *records; ++records) {
    const uint32_t* word = *records;
    if (word[0] == 2) note("latency", word[1]);
    if (word[0] == 3) note(stand_in_architecture > 68 ? "polling" : "misuse: v68 polls", word[1]);
    if (word[0] != 1) continue;
    for (int corner : {10, 12, 14, 15, 16}) {
      if (word[corner] != word[11]) note("misuse: the corners differ");
    }
    if (word[1] != client || !word[2] || !word[5] || !word[9] || !word[13]) note("misuse: unset");
    note("clocks", word[11], "scaling", word[3], "mode", word[4], "sleep", word[6]);
  }
  return 0;
}

Status get_infrastructure(const void** infrastructure) {
  static const void* table[] = {nullptr, reinterpret_cast<void*>(create_client),
                                reinterpret_cast<void*>(destroy_client),
                                reinterpret_cast<void*>(vote)};
  *infrastructure = table;
  return 0;
}

}  // namespace

extern "C" Status QnnInterface_getProviders(const void*** providers, uint32_t* count) {
  static void* provider[kTable / 8 + kSlots];
  static const void* list[] = {provider};
  void* library = dlopen(SIMULATOR, RTLD_NOW | RTLD_LOCAL);
  reinterpret_cast<decltype(&QnnInterface_getProviders)>(
      dlsym(library, "QnnInterface_getProviders"))(providers, count);
  std::memcpy(provider, (*providers)[0], sizeof provider);
  std::memcpy(simulator, provider + kTable / 8, sizeof simulator);
  const auto replace = [](size_t slot, auto function) {
    provider[kTable / 8 + slot] = reinterpret_cast<void*>(function);
  };
  replace(9, create_context);
  replace(13, restore_context);
  replace(14, free_context);
  replace(15, create_graph);
  replace(20, retrieve_graph);
  replace(21, execute);
  replace(26, set_log_level);
  replace(37, get_platform);
  replace(38, free_platform);
  replace(39, get_infrastructure);
  replace(40, create_device);
  replace(43, free_device);
  replace(63, get_context_property);
  *providers = list;
  *count = 1;
  return 0;
}

// What has happened since the last call, a line for each event.
extern "C" const char* stand_in_take_journal() {
  static std::string taken;
  std::lock_guard lock(mutex);
  taken = std::exchange(journal, "");
  return taken.c_str();
}
