#include "runtime/stop_signal.h"

#include <time.h>

#include "runtime/fault.h"

namespace epkit {
namespace {

constexpr int64_t kLookIntervalNs = 100'000'000;

int64_t coarse_now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

StopSignal::StopSignal(const char* cancel_flag, const FunctionRef<bool()>* interrupted)
    : cancel_flag_(cancel_flag),
      interrupted_(interrupted),
      next_look_ns_(coarse_now_ns() + kLookIntervalNs) {}

void StopSignal::look_for_interrupt() {
  if (interrupted_ && coarse_now_ns() >= next_look_ns_) {
    if ((*interrupted_)()) {
      was_interrupted_.store(true, std::memory_order_relaxed);
    }
    next_look_ns_ = coarse_now_ns() + kLookIntervalNs;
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
