// What one thread of a run works with: scratch memory, other threads, and the signal to stop.
#pragma once

#include <cstdint>

#include "runtime/function_ref.h"
#include "runtime/scratch.h"
#include "runtime/stop_signal.h"

namespace epkit {

class Team;

// A run is the worker of its own thread, and each parallel task is given another. A task's worker
// has no further threads, so code that takes a Worker serves unchanged inside a task and outside.
class Worker {
 public:
  using Task = FunctionRef<void(int64_t index, Worker& worker)>;

  Worker(const Worker&) = delete;

  template <class T>
  Scratch<T> scratch(int64_t count) const {
    // The other tasks of the job are likely to ask for as much at the same time.
    check_allocation(checked_mul(count, team_size_ * sizeof(T)));
    return {arena_, count};
  }

  int threads() const { return threads_; }

  // How many threads `work` is worth, counted in simple operations on one element.
  int threads_for(double work) const;

  // Runs `task` for each index below `count`, on at most `threads` threads. A task may use only the
  // worker that it is given.
  void parallel(int64_t count, int threads, Task task);

  // Covers [0, count) with calls of body(begin, end), in parallel if that is worth it.
  void parallel_ranges(int64_t count, double work_per_item,
                       FunctionRef<void(int64_t, int64_t)> body);

  // Throws if the run should stop. Called between steps and tasks; call it in other long loops.
  void poll();

  // Polls now and then. Cheap enough for each turn of a tight loop, or each comparison of a sort.
  void tick() {
    if (++ticks_ == 0) [[unlikely]] {
      poll();
    }
  }

 protected:
  Worker(Arena& arena, StopSignal& stop, Team& team, int threads)
      : arena_(arena), stop_(stop), team_(team), threads_(threads) {}

  Arena& arena_;

 private:
  // For a task of `parent`'s job.
  Worker(const Worker& parent, int thread, int team_size);

  StopSignal& stop_;
  Team& team_;
  const int threads_;
  const int team_size_ = 1;
  const bool in_task_ = false;
  const bool on_callers_thread_ = true;
  uint16_t ticks_ = 0;
};

}  // namespace epkit
