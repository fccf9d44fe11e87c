#include "backend.h"

#include <chrono>
#include <span>
#include <thread>
#include <utility>

#include "log.h"
#include "platform/libraries.h"

namespace epkit_qnn {
namespace {

namespace platform = epkit::platform;

// A hung device, or a long compile, must not keep the process from ending.
constexpr std::chrono::seconds kLongestWaitAtExit{5};

// The library is never closed: it starts threads, and registers work to be done at exit.
const abi::Provider* load_provider(const std::string& path) {
  std::string problem;
  // Its C++ runtime is not ours, and crashes other extension modules if it is shared.
  void* library =
      platform::open_library(platform::to_path(path), platform::Symbols::kPrivate, problem);
  if (library == nullptr) throw Failure(problem);
  auto get = reinterpret_cast<abi::GetProviders>(
      platform::find_symbol(library, "QnnInterface_getProviders"));
  const abi::Provider** providers = nullptr;
  uint32_t count = 0;
  if (get == nullptr || get(&providers, &count) != 0 || providers == nullptr || count == 0) {
    throw Failure("it is not a QNN backend");
  }
  for (uint32_t index = 0; index < count; ++index) {
    const abi::Version& version = providers[index]->core_version;
    if (version.major == abi::kMajorVersion && version.minor >= abi::kOldestMinorVersion) {
      return providers[index];
    }
  }
  const abi::Version& version = providers[0]->core_version;
  throw Failure("it has QNN API " + std::to_string(version.major) + "." +
                std::to_string(version.minor) + ", and we need " +
                std::to_string(abi::kMajorVersion) + "." +
                std::to_string(abi::kOldestMinorVersion) + " or a later minor version");
}

// QNN's destructors abort the process if they find its threads killed. Freeing a device ends them.
void close_at_exit(Backend* backend) {
  static std::mutex mutex;
  static std::vector<Backend*> backends;
  std::lock_guard lock(mutex);
  backends.push_back(backend);
  platform::at_exit([] {
    std::lock_guard lock(mutex);
    for (Backend* each : backends) {
      each->close();
    }
  });
}

}  // namespace

void SettingList::add(abi::Setting setting) {
  pointers_.insert(pointers_.end() - 1, &settings_.emplace_back(setting));
}

const abi::HtpRecord& SettingList::add_htp(const abi::HtpRecord& record) {
  abi::HtpRecord& own = records_.emplace_back(record);
  add({0, reinterpret_cast<uintptr_t>(&own)});
  return own;
}

Backend::Backend(const std::string& path, uint32_t backend_id, uint32_t log_level)
    : provider_(load_provider(path)) {
  if (provider_->backend_id != backend_id) {
    throw Failure(std::string("it is the backend ") + provider_->name + ", despite its name");
  }
  call(abi::kLogCreate, receive_message, log_level, &log_);
  if (platform::kExitKillsThreadsFirst) close_at_exit(this);
}

void Backend::open(uint32_t soc) {
  std::lock_guard lock(compiler_mutex_);
  free_device();

  abi::Handle backend = nullptr, device = nullptr;
  call(abi::kBackendCreate, log_, nullptr, &backend);
  backend_ = backend;
  SettingList settings;
  if (soc != 0) {
    settings.add_htp({.option = abi::HtpRecord::kDeviceSoc, .early_value = soc, .value = soc});
  }
  abi::Status status = attempt(abi::kDeviceCreate, log_, settings.get(), &device);
  if (status == 0) {
    device_ = device;
  } else if (status != abi::kNotSupported) {  // The CPU backend has no notion of a device.
    throw Failure(abi::kDeviceCreate.name, status);
  }
}

void Backend::close() {
  is_closed_ = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitAtExit;
  while (calls_under_way_ > 0) {
    if (std::chrono::steady_clock::now() > deadline) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  free_device();
}

void Backend::free_device() {
  if (device_) invoke(abi::kDeviceFree, std::exchange(device_, nullptr));
  if (backend_) invoke(abi::kBackendFree, std::exchange(backend_, nullptr));
}

std::map<uint32_t, std::pair<uint32_t, uint32_t>> Backend::chips() const {
  const abi::Platform* platform = nullptr;
  call(abi::kDeviceGetPlatform, log_, &platform);
  std::map<uint32_t, std::pair<uint32_t, uint32_t>> found;
  if (platform == nullptr) return found;
  for (const abi::Hardware& device : std::span(platform->devices, platform->count)) {
    if (device.chip) found[device.id] = {device.chip->soc, device.chip->architecture};
  }
  attempt(abi::kDeviceFreePlatform, log_, platform);
  return found;
}

std::string Backend::build_id() const {
  const char* id = nullptr;
  call(abi::kBackendGetBuildId, &id);
  return id ? id : "";
}

PowerClient::PowerClient(const Backend& backend, uint32_t device_id) {
  backend.call(abi::kDeviceGetInfrastructure, &functions_);
  if (functions_ == nullptr) throw Failure("the backend has no power management");
  if (abi::Status status = functions_->create_client(device_id, 0, &client_)) {
    throw Failure("createPowerConfigId", status);
  }
}

PowerClient::~PowerClient() {
  if (functions_) functions_->destroy_client(client_);
}

void PowerClient::set_clocks(uint32_t voltage_corner, uint32_t sleep_latency_us, bool scaling,
                             uint32_t mode) {
  const abi::VoltageRange range = {1, voltage_corner, voltage_corner, voltage_corner};
  const abi::ClockRecord record = {.client = client_,
                                   .scaling = scaling,
                                   .mode = mode,
                                   .sleep_latency_us = sleep_latency_us,
                                   .bus = range,
                                   .core = range};
  vote(&record);
}

void PowerClient::set_control_latency(uint32_t microseconds) {
  const abi::TimeRecord record = {abi::TimeRecord::kControlLatency, microseconds};
  vote(&record);
}

void PowerClient::set_polling(uint32_t microseconds) {
  const abi::TimeRecord record = {abi::TimeRecord::kPolling, microseconds};
  vote(&record);
}

void PowerClient::vote(const void* record) {
  if (functions_ == nullptr) throw Failure("the power client is gone");
  const void* records[] = {record, nullptr};
  if (abi::Status status = functions_->vote(client_, records)) {
    throw Failure("setPowerConfig", status);
  }
}

}  // namespace epkit_qnn
