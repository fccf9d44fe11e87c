#include "runtime/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "platform/platform.h"
#include "runtime/subnormals.h"

namespace epkit {
namespace {

// Long enough to bridge the serial steps within a run, short enough to be asleep between runs.
constexpr auto kSpinTime = std::chrono::microseconds(500);

// ThreadSanitizer can only see a race between workers if there are several, whatever the machine.
#ifdef __SANITIZE_THREAD__
constexpr int kMinPoolSize = 4;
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

// Spins for a while, then sleeps, until `word` differs from `old`.
void wait_for_change(const std::atomic<uint32_t>& word, uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; word.load(std::memory_order_acquire) == old; ++spins) {
    relax();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
      platform::sleep_until_change(word, old);
    }
  }
}

class Pool {
 public:
  explicit Pool(int size) : seats_(size) {}

  int size() const { return static_cast<int>(seats_.size()); }

  bool try_run(int64_t count, int threads, const PoolTask& task) {
    if (busy_.test_and_set(std::memory_order_acquire)) {
      return false;
    }
    task_ = &task;
    subnormals_ = SubnormalScope::current();
    threads_ = start_workers(threads);
    failed_.store(false, std::memory_order_relaxed);
    for (int thread = 0; thread < threads_; ++thread) {
      seats_[thread].next.store(count * thread / threads_, std::memory_order_relaxed);
      seats_[thread].end = count * (thread + 1) / threads_;
    }
    for (int thread = 1; thread < threads_; ++thread) {
      seats_[thread].state.store(kInvited);
      platform::wake_all(seats_[thread].state);
    }
    work(0);
    for (int thread = 1; thread < threads_; ++thread) {
      // A worker that has not woken up yet is not waited for.
      uint32_t state = kInvited;
      if (!seats_[thread].state.compare_exchange_strong(state, kIdle)) {
        wait_for_change(seats_[thread].state, kWorking);
      }
    }
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_.clear(std::memory_order_release);
    if (error) {
      std::rethrow_exception(error);
    }
    return true;
  }

  // Ends the workers, unless they are in use. The next job starts them again.
  void retire_workers() {
    if (busy_.test_and_set(std::memory_order_acquire)) {
      return;
    }
    for (; !workers_.empty(); workers_.pop_back()) {
      std::atomic<uint32_t>& state = seats_[workers_.size()].state;
      state.store(kRetired);
      platform::wake_all(state);
      workers_.back().join();
      state.store(kIdle);
    }
    busy_.clear(std::memory_order_release);
  }

 private:
  enum : uint32_t { kIdle, kInvited, kWorking, kRetired };

  struct alignas(128) Seat {
    std::atomic<uint32_t> state = kIdle;
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  // Returns how many threads there are, which is fewer if the system refuses more.
  int start_workers(int threads) {
    threads = std::min(threads, size());
    try {
      for (int thread = std::ssize(workers_) + 1; thread < threads; ++thread) {
        workers_.emplace_back(&Pool::serve, this, thread);
      }
    } catch (const std::exception&) {
      return std::ssize(workers_) + 1;
    }
    return threads;
  }

  void serve(int thread) {
    platform::become_worker("epkit-cpu", thread);
    std::atomic<uint32_t>& state = seats_[thread].state;
    while (true) {
      wait_for_change(state, kIdle);
      uint32_t expected = kInvited;
      if (state.compare_exchange_strong(expected, kWorking)) {
        // A result must not depend on which thread computed it.
        const SubnormalScope as_the_caller(subnormals_);
        work(thread);
        state.store(kIdle);
        platform::wake_all(state);
      } else if (expected == kRetired) {
        return;
      }
    }
  }

  void work(int thread) {
    try {
      for (int offset = 0; offset < threads_; ++offset) {
        Seat& seat = seats_[(thread + offset) % threads_];
        while (!failed_.load(std::memory_order_relaxed)) {
          const int64_t index = seat.next.fetch_add(1, std::memory_order_relaxed);
          if (index >= seat.end) {
            break;
          }
          (*task_)(index, thread);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) {
        error_ = std::current_exception();
      }
    }
  }

  std::vector<Seat> seats_;
  std::atomic_flag busy_;
  std::vector<std::thread> workers_;
  int threads_ = 0;
  const PoolTask* task_ = nullptr;
  SubnormalScope::Mode subnormals_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

// Never destroyed: its threads may outlive static destructors.
std::atomic<Pool*> current_pool = nullptr;

// Python warns about a fork in a process with other threads, so idle workers end first.
void before_fork() {
  if (Pool* pool = current_pool.load()) {
    pool->retire_workers();
  }
}

// The pool may have been in the middle of a job, so the child forgets it and builds another.
void after_fork_in_child() {
  current_pool.store(nullptr);
}

[[maybe_unused]] const bool watches_forks =
    (platform::at_fork(before_fork, after_fork_in_child), true);

Pool& pool() {
  Pool* existing = current_pool.load(std::memory_order_acquire);
  if (existing) {
    return *existing;
  }
  auto fresh = std::make_unique<Pool>(std::max(platform::usable_cores(), kMinPoolSize));
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

int pool_size() {
  return pool().size();
}

void run_in_parallel(int64_t count, int threads, PoolTask task) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads > 1 && pool().try_run(count, threads, task)) {
    return;
  }
  for (int64_t index = 0; index < count; ++index) {
    task(index, 0);
  }
}

}  // namespace epkit
