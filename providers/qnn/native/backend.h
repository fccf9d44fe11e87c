// One of Qualcomm's backend libraries, opened.
#pragma once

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
      : std::runtime_error(call + " returned " + std::to_string(status)) {}
};

// HTP's records as the null-terminated list that QNN takes.
class HtpSettings {
 public:
  explicit HtpSettings(std::vector<abi::HtpRecord> records);
  HtpSettings(const HtpSettings&) = delete;

  abi::Settings list() { return records_.empty() ? nullptr : list_.data(); }

 private:
  std::vector<abi::HtpRecord> records_;
  std::vector<abi::Setting> settings_;
  std::vector<const abi::Setting*> list_;
};

class Backend {
 public:
  // `backend_id` is the backend that the library must be. A `soc` of 0 chooses none.
  Backend(const std::string& path, uint32_t backend_id, uint32_t soc, uint32_t log_level);
  Backend(const Backend&) = delete;
  ~Backend() { release(); }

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
    auto function =
        reinterpret_cast<abi::Status (*)(Arguments...)>(provider_->functions[slot.index]);
    return function ? function(arguments...) : abi::kNotSupported;
  }

  template <typename... Arguments>
  void call(abi::Slot<Arguments...> slot, std::type_identity_t<Arguments>... arguments) const {
    if (abi::Status status = attempt(slot, arguments...)) throw Failure(slot.name, status);
  }

 private:
  void open_device(uint32_t soc);
  void release();

  const abi::Provider* provider_;
  abi::Handle log_ = nullptr;
  abi::Handle backend_ = nullptr;
  abi::Handle device_ = nullptr;
  mutable std::mutex compiler_mutex_;
};

// A request for the NPU's clocks, which holds for as long as this object lives.
class PowerVote {
 public:
  PowerVote(const Backend& backend, uint32_t voltage_corner, uint32_t sleep_latency_us,
            bool scaling);
  PowerVote(const PowerVote&) = delete;
  ~PowerVote() { functions_->destroy_client(client_); }

 private:
  const abi::PowerFunctions* functions_ = nullptr;
  uint32_t client_ = 0;
};

}  // namespace epkit_qnn
