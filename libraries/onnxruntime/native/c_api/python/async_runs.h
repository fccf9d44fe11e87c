// A session's queued runs. It has threads only while there are any.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace epkit::c_api {

class AsyncRuns : public std::enable_shared_from_this<AsyncRuns> {
 public:
  // It calls `finished` once it needs the session no more, and may then go on to release it.
  using Job = std::function<void(const std::function<void()>& finished)>;

  void add(Job job);
  // Until every job has finished with the session.
  void wait();

 private:
  void work();
  void finish_one();

  std::mutex mutex_;
  std::condition_variable all_finished_;
  std::deque<Job> queue_;
  size_t unfinished_ = 0;
  size_t workers_ = 0;
};

}  // namespace epkit::c_api
