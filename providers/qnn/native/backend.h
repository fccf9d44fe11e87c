// One of Qualcomm's backend libraries, opened.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "abi.h"

namespace epkit_qnn {

class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Failure(const std::string& call, abi::Status status)
      : std::runtime_error(call + " returned " + std::to_string(status)), status_(status) {}

  // 0 if the complaint is our own.
  abi::Status status() const { return status_; }

 private:
  abi::Status status_ = 0;
};

// The null-terminated list that QNN takes.
class SettingList {
 public:
  SettingList() = default;
  SettingList(const SettingList&) = delete;

  void add(abi::Setting setting);
  // Gives the list's own copy, into which QNN writes when it is asked for a property.
  const abi::HtpRecord& add_htp(const abi::HtpRecord& record);
  abi::Settings get() { return settings_.empty() ? nullptr : pointers_.data(); }

 private:
  std::list<abi::HtpRecord> records_;
  std::list<abi::Setting> settings_;
  std::vector<const abi::Setting*> pointers_ = {nullptr};
};

class Backend {
 public:
  // `backend_id` is the backend that the library must be.
  Backend(const std::string& path, uint32_t backend_id, uint32_t log_level);
  Backend(const Backend&) = delete;

  // Creates the backend and the device, in place of any earlier ones, whose graphs must be gone.
  // A `soc` of 0 chooses none.
  void open(uint32_t soc);
  // Frees the device for good, when the calls under way have ended. Later ones fail.
  void close();
  // The SoC and the architecture of each device, by its id.
  std::map<uint32_t, std::pair<uint32_t, uint32_t>> chips() const;
  std::string build_id() const;
  void set_log_level(uint32_t level) const { call(abi::kLogSetLevel, log_, level); }

  abi::Handle handle() const { return backend_; }
  abi::Handle device() const { return device_; }

  // Hold it to validate, build, save or free a graph, since those share the compiler's state.
  // Running a graph does not need it.
  std::mutex& compiler_mutex() const { return compiler_mutex_; }

  template <typename... Arguments>
  abi::Status attempt(abi::Slot<Arguments...> slot,
                      std::type_identity_t<Arguments>... arguments) const {
    ++calls_under_way_;
    const abi::Status status = is_closed_ ? abi::kNotSupported : invoke(slot, arguments...);
    --calls_under_way_;
    return status;
  }

  template <typename... Arguments>
  void call(abi::Slot<Arguments...> slot, std::type_identity_t<Arguments>... arguments) const {
    if (abi::Status status = attempt(slot, arguments...)) throw Failure(slot.name, status);
  }

 private:
  template <typename... Arguments>
  abi::Status invoke(abi::Slot<Arguments...> slot,
                     std::type_identity_t<Arguments>... arguments) const {
    auto function =
        reinterpret_cast<abi::Status (*)(Arguments...)>(provider_->functions[slot.index]);
    return function ? function(arguments...) : abi::kNotSupported;
  }

  void free_device();

  const abi::Provider* provider_;
  abi::Handle log_ = nullptr;
  abi::Handle backend_ = nullptr;
  abi::Handle device_ = nullptr;
  mutable std::mutex compiler_mutex_;
  mutable std::atomic<int> calls_under_way_ = 0;
  std::atomic<bool> is_closed_ = false;
};

// One voter on the NPU's clocks and latencies. Its votes hold for as long as it lives.
class PowerClient {
 public:
  PowerClient(const Backend& backend, uint32_t device_id);
  PowerClient(const PowerClient&) = delete;
  ~PowerClient();

  void set_clocks(uint32_t voltage_corner, uint32_t sleep_latency_us, bool scaling, uint32_t mode);
  void set_control_latency(uint32_t microseconds);
  void set_polling(uint32_t microseconds);
  // After a restart the client is gone, and its number may be another's.
  void abandon() { functions_ = nullptr; }

 private:
  void vote(const void* record);

  const abi::PowerFunctions* functions_ = nullptr;
  uint32_t client_ = 0;
};

}  // namespace epkit_qnn
