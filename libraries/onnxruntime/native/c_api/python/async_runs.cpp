#include "c_api/python/async_runs.h"

#include <thread>

namespace epkit::c_api {

void AsyncRuns::add(Job job) {
  const std::lock_guard lock(mutex_);
  // At least two, so that one callback may wait for another run.
  if (workers_ < std::max(2u, std::thread::hardware_concurrency())) {
    std::thread(&AsyncRuns::work, shared_from_this()).detach();
    ++workers_;
  }
  queue_.push_back(std::move(job));
  ++unfinished_;
}

void AsyncRuns::wait() {
  std::unique_lock lock(mutex_);
  all_finished_.wait(lock, [this] { return unfinished_ == 0; });
}

void AsyncRuns::work() {
  while (true) {
    Job job;  // Destroyed without the lock, since it may need the GIL.
    {
      const std::lock_guard lock(mutex_);
      if (queue_.empty()) {
        --workers_;
        return;
      }
      job = std::move(queue_.front());
      queue_.pop_front();
    }
    bool has_finished = false;
    try {
      job([&] {
        has_finished = true;
        finish_one();
      });
    } catch (const std::exception&) {
      if (!has_finished) {
        finish_one();
      }
    }
  }
}

void AsyncRuns::finish_one() {
  const std::lock_guard lock(mutex_);
  if (--unfinished_ == 0) {
    all_finished_.notify_all();
  }
}

}  // namespace epkit::c_api
