// The threads that work for one run: its own, and helpers from the pool for each parallel job.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/function_ref.h"
#include "runtime/thread_pool.h"

namespace epkit {

// A job has a seat for each of its threads, and the caller sits in seat 0. Each seat starts on its
// own share of the indices, and then helps the others. A seat keeps its helper from job to job if
// it can, so that consecutive kernels find their rows in the same core's cache.
//
// The seats form a tree, in which each invites a few others and waits for them. So a job on 64
// cores starts and ends in three steps. Runs that overlap share the cores evenly. A seat may stay
// empty, and the others then do its share.
class Team {
 public:
  using Task = FunctionRef<void(int64_t index, int seat)>;

  explicit Team(ThreadPool& pool) : pool_(pool) { pool_.begin_run(); }
  ~Team() { pool_.end_run(); }
  Team(const Team&) = delete;

  // Runs task(i, seat) for every i below `count`, with `seat` below `threads`. Rethrows the first
  // exception. A task must not call it again.
  void run(int64_t count, int threads, Task task);

 private:
  class Job;

  struct alignas(kSharingDistance) Seat {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
    int favourite_helper = 0;
  };

  void make_seats();

  ThreadPool& pool_;
  std::vector<Seat> seats_;
};

}  // namespace epkit
