#include "backend.h"

#include "log.h"
#include "platform/libraries.h"

namespace epkit_qnn {
namespace {

namespace platform = epkit::platform;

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

}  // namespace

HtpSettings::HtpSettings(std::vector<abi::HtpRecord> records) : records_(std::move(records)) {
  for (const abi::HtpRecord& record : records_) {
    settings_.push_back({0, &record});
  }
  for (const abi::Setting& setting : settings_) {
    list_.push_back(&setting);
  }
  list_.push_back(nullptr);
}

Backend::Backend(const std::string& path, uint32_t backend_id, uint32_t soc, uint32_t log_level)
    : provider_(load_provider(path)) {
  if (provider_->backend_id != backend_id) {
    throw Failure(std::string("it is the backend ") + provider_->name + ", despite its name");
  }
  try {
    call(abi::kLogCreate, receive_message, log_level, &log_);
    call(abi::kBackendCreate, log_, nullptr, &backend_);
    open_device(soc);
  } catch (...) {
    release();
    throw;
  }
}

void Backend::open_device(uint32_t soc) {
  std::vector<abi::HtpRecord> records;
  if (soc != 0) {
    records.push_back({.option = abi::HtpRecord::kDeviceSoc, .early_value = soc, .value = soc});
  }
  HtpSettings settings(std::move(records));
  abi::Status status = attempt(abi::kDeviceCreate, log_, settings.list(), &device_);
  if (status == 0) return;
  device_ = nullptr;
  // The CPU backend has no notion of a device.
  if (status != abi::kNotSupported) throw Failure(abi::kDeviceCreate.name, status);
}

void Backend::release() {
  if (device_) attempt(abi::kDeviceFree, device_);
  if (backend_) attempt(abi::kBackendFree, backend_);
  if (log_) attempt(abi::kLogFree, log_);
}

std::string Backend::build_id() const {
  const char* id = nullptr;
  call(abi::kBackendGetBuildId, &id);
  return id ? id : "";
}

PowerVote::PowerVote(const Backend& backend, uint32_t voltage_corner, uint32_t sleep_latency_us,
                     bool scaling) {
  backend.call(abi::kDeviceGetInfrastructure, &functions_);
  if (functions_ == nullptr) throw Failure("the backend has no power management");
  if (abi::Status status = functions_->create_client(0, 0, &client_)) {
    throw Failure("createPowerConfigId", status);
  }
  const abi::VoltageRange range = {1, voltage_corner, voltage_corner, voltage_corner};
  const abi::PowerRecord record = {
      .client = client_,
      .scaling = scaling,
      .mode = scaling ? abi::PowerRecord::kAdjustUpAndDown : abi::PowerRecord::kPerformance,
      .sleep_latency_us = sleep_latency_us,
      .bus = range,
      .core = range,
  };
  const abi::PowerRecord* records[] = {&record, nullptr};
  if (abi::Status status = functions_->vote(client_, records)) {
    functions_->destroy_client(client_);
    throw Failure("setPowerConfig", status);
  }
}

}  // namespace epkit_qnn
