#include "runtime/stop_signal.h"

#include "platform/platform.h"
#include "runtime/fault.h"

namespace epkit {
namespace {

constexpr int64_t kLookIntervalNs = 100'000'000;

}  // namespace

StopSignal::StopSignal(const char* cancel_flag, const FunctionRef<bool()>* interrupted)
    : cancel_flag_(cancel_flag),
      interrupted_(interrupted),
      next_look_ns_(platform::coarse_now_ns() + kLookIntervalNs) {}

void StopSignal::look_for_interrupt() {
  if (interrupted_ && platform::coarse_now_ns() >= next_look_ns_) {
    if ((*interrupted_)()) {
      was_interrupted_.store(true, std::memory_order_relaxed);
    }
    next_look_ns_ = platform::coarse_now_ns() + kLookIntervalNs;
  }
}

void StopSignal::throw_if_raised() const {
  if (was_interrupted_.load(std::memory_order_relaxed)) {
    throw_fault(Fault::Kind::kCancelled, "the run was interrupted");
  }
  if (cancel_flag_ && __atomic_load_n(cancel_flag_, __ATOMIC_RELAXED)) {
    throw_fault(Fault::Kind::kCancelled, "the run was terminated");
  }
}

}  // namespace epkit
