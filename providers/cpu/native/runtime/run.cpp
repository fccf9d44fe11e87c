#include "runtime/run.h"

#include <time.h>

#include <algorithm>

namespace epkit {
namespace {

#ifdef __SANITIZE_THREAD__
// So that the small tensors of the kernel tests are shared out too.
constexpr double kWorkPerThread = 1;
#else
// Handing work to a spinning thread costs about as much as this many simple operations.
constexpr double kWorkPerThread = 16 << 10;
#endif
// Tasks stay short enough for a cancellation to be prompt.
constexpr double kMaxWorkPerTask = 64 << 20;
constexpr int kTasksPerThread = 4;
constexpr int64_t kInterruptCheckIntervalNs = 100'000'000;

int64_t coarse_now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

Run::Run(Arena& arena, SpareBlocks& spares, const Options& options)
    : arena_(arena),
      spares_(spares),
      options_(options),
      threads_(options.threads > 0 ? std::min(options.threads, pool_size()) : pool_size()),
      next_interrupt_check_ns_(coarse_now_ns() + kInterruptCheckIntervalNs) {}

int Run::threads_for(double work) const {
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads_));
}

void Run::parallel(int64_t count, int threads, Task task) {
  run_in_parallel(count, std::min(threads, threads_), [&](int64_t index, int thread) {
    if (thread == 0) {
      poll();
    }
    task(index, thread);
  });
}

void Run::parallel_ranges(int64_t count, double work_per_item,
                          FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) {
    return;
  }
  const double work = static_cast<double>(count) * work_per_item;
  const int threads = threads_for(work);
  if (threads == 1 && work <= kMaxWorkPerTask) {
    return body(0, count);
  }
  const double tasks = std::max<double>(threads * kTasksPerThread, work / kMaxWorkPerTask);
  const int64_t size = ceil_div(count, static_cast<int64_t>(std::min<double>(tasks, count)));
  parallel(ceil_div(count, size), threads,
           [&](int64_t index, int) { body(index * size, std::min(count, (index + 1) * size)); });
}

void Run::poll() {
  if (options_.cancel_flag && __atomic_load_n(options_.cancel_flag, __ATOMIC_RELAXED)) {
    throw_fault(Fault::Kind::kCancelled, "the run was terminated");
  }
  if (options_.interrupted && coarse_now_ns() >= next_interrupt_check_ns_) {
    if ((*options_.interrupted)()) {
      throw_fault(Fault::Kind::kCancelled, "the run was interrupted");
    }
    next_interrupt_check_ns_ = coarse_now_ns() + kInterruptCheckIntervalNs;
  }
}

}  // namespace epkit
