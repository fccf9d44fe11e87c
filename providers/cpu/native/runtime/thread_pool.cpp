#include "runtime/thread_pool.h"

#include <chrono>
#include <exception>
#include <memory>

#include "platform/platform.h"

namespace epkit {
namespace {

// Long enough to bridge the serial steps within a run, short enough to be asleep between runs.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// ThreadSanitizer can only see a race between helpers if there are several, whatever the machine.
#ifdef __SANITIZE_THREAD__
constexpr int kMinPoolSize = 8;
#else
constexpr int kMinPoolSize = 1;
#endif

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Never destroyed: its threads may outlive static destructors.
std::atomic<ThreadPool*> current_pool = nullptr;

// Python warns about a fork in a process with other threads, so idle helpers end first.
void before_fork() {
  if (ThreadPool* pool = current_pool.load()) {
    pool->retire_idle_helpers();
  }
}

// The pool may have been in the middle of a job, so the child forgets it and builds another.
void after_fork_in_child() {
  current_pool.store(nullptr);
}

[[maybe_unused]] const bool watches_forks =
    (platform::at_fork(before_fork, after_fork_in_child), true);

}  // namespace

void Helper::dismiss() {
  if (!try_move(kInvited, kIdle)) {
    wait_for_change(kWorking);
    state_.store(kIdle, std::memory_order_release);
  }
}

// It looks first, since even an exchange that fails takes the line away from the other cores.
bool Helper::try_move(State from, State to) {
  uint32_t expected = from;
  return state_.load(std::memory_order_acquire) == from &&
         state_.compare_exchange_strong(expected, to);
}

void Helper::announce(State state) {
  state_.store(state);
  if (sleepers_.load() > 0) {
    platform::wake_all(state_);
  }
}

// Spins for a while, then sleeps.
void Helper::wait_for_change(uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; state_.load(std::memory_order_acquire) == old; ++spins) {
    relax();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
      ++sleepers_;
      platform::sleep_until_change(state_, old);
      --sleepers_;
    }
  }
}

void Helper::serve(int number) {
  platform::become_worker("epkit-cpu", number + 1);
  for (uint32_t state; (state = state_.load()) != kRetired;) {
    if (state != kInvited) {
      wait_for_change(state);
    } else if (try_move(kInvited, kWorking)) {
      errand_->take_seat(seat_);
      announce(kDone);
    }
  }
}

Helper* ThreadPool::invite(Errand& errand, int seat, int& favourite) {
  const int spare_cores = size() - runs();
  for (int step = 0; step < spare_cores; ++step) {
    const int number = (favourite + step) % spare_cores;
    Helper& helper = helpers_[number];
    if (helper.try_move(Helper::kAbsent, Helper::kReserved)) {
      if (!start(number)) {
        return nullptr;
      }
    } else if (!helper.try_move(Helper::kIdle, Helper::kReserved)) {
      continue;
    }
    helper.errand_ = &errand;
    helper.seat_ = seat;
    helper.announce(Helper::kInvited);
    favourite = number;
    return &helper;
  }
  return nullptr;
}

// False if the system refuses another thread.
bool ThreadPool::start(int number) {
  Helper& helper = helpers_[number];
  try {
    helper.thread_ = std::thread(&Helper::serve, &helper, number);
    return true;
  } catch (const std::exception&) {
    helper.state_.store(Helper::kAbsent);
    return false;
  }
}

void ThreadPool::retire_idle_helpers() {
  for (Helper& helper : helpers_) {
    if (helper.try_move(Helper::kIdle, Helper::kReserved)) {
      helper.announce(Helper::kRetired);
      helper.thread_.join();
      helper.state_.store(Helper::kAbsent);
    }
  }
}

ThreadPool& process_pool() {
  ThreadPool* existing = current_pool.load(std::memory_order_acquire);
  if (existing) {
    return *existing;
  }
  auto fresh = std::make_unique<ThreadPool>(std::max(platform::usable_cores(), kMinPoolSize));
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace epkit
