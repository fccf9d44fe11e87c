// The resources of one run: memory, threads, and the signal to stop.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/function_ref.h"
#include "runtime/recording.h"
#include "runtime/thread_pool.h"
#include "runtime/value.h"

namespace epkit {

// Uninitialised working memory that returns to the arena at the end of its scope.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(Arena& arena, int64_t count) : buffer_(&arena, checked_mul(count, sizeof(T))) {}

  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  Buffer buffer_;
};

// Scratch for each thread of a parallel job.
template <class T>
class PerThread {
 public:
  PerThread(Arena& arena, int threads, int64_t count) {
    check_allocation(checked_mul(count, threads * sizeof(T)));
    for (int thread = 0; thread < threads && count > 0; ++thread) {
      blocks_.emplace_back(arena.of_thread(thread), count);
    }
  }

  T* operator[](int thread) const { return blocks_.empty() ? nullptr : blocks_[thread].data(); }

 private:
  std::vector<Scratch<T>> blocks_;
};

// Only the run's own thread may use it: allocate before going parallel, never inside a task.
class Run {
 public:
  struct Options {
    int threads = 0;  // At most; 0 is the whole pool.
    const char* cancel_flag = nullptr;
    const FunctionRef<bool()>* interrupted = nullptr;  // Asked a few times a second.
    Recording* recording = nullptr;
  };

  Run(Arena& arena, SpareBlocks& spares, const Options& options);

  Arena& arena() const { return arena_; }
  StringPool& strings() { return strings_; }
  Tensor temporary(DType dtype, const Shape& shape) const { return {&arena_, dtype, shape}; }
  Tensor result(DType dtype, const Shape& shape) const { return {spares_, dtype, shape}; }
  template <class T>
  Scratch<T> scratch(int64_t count) const {
    return {arena_, count};
  }
  template <class T>
  PerThread<T> per_thread(int threads, int64_t count) const {
    return {arena_, threads, count};
  }

  int threads() const { return threads_; }

  // How many threads `work` is worth, counted in simple operations on one element.
  int threads_for(double work) const;

  // Runs task(index, thread) for each index below `count`, on at most `threads` threads.
  void parallel(int64_t count, int threads, Task task);

  // Covers [0, count) with calls of body(begin, end), in parallel if that is worth it.
  void parallel_ranges(int64_t count, double work_per_item,
                       FunctionRef<void(int64_t, int64_t)> body);

  // Throws if the run should stop. Called between steps and tasks; call it in other long loops.
  void poll();

  // Null unless kernels are being profiled.
  Recording* recording() const { return options_.recording; }
  Recording* exchange_recording(Recording* other) {
    return std::exchange(options_.recording, other);
  }

 private:
  Arena& arena_;
  SpareBlocks& spares_;
  Options options_;
  const int threads_;
  int64_t next_interrupt_check_ns_;
  StringPool strings_;
};

}  // namespace epkit
