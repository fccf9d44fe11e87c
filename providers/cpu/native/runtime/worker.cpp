#include "runtime/worker.h"

#include <algorithm>

#include "runtime/shape.h"
#include "runtime/team.h"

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
constexpr double kMaxWorkPerTask = 16 << 20;
constexpr int kTasksPerThread = 4;

}  // namespace

Worker::Worker(const Worker& parent, int thread, int team_size)
    : arena_(parent.arena_.of_thread(thread)),
      stop_(parent.stop_),
      team_(parent.team_),
      threads_(1),
      team_size_(team_size),
      in_task_(true),
      on_callers_thread_(thread == 0) {}

int Worker::threads_for(double work) const {
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads_));
}

void Worker::parallel(int64_t count, int threads, Task task) {
  if (in_task_) {
    for (int64_t index = 0; index < count; ++index) {
      poll();
      task(index, *this);
    }
    return;
  }
  const int team_size =
      static_cast<int>(std::clamp<int64_t>(count, 1, std::min(threads, threads_)));
  arena_.prepare_threads(team_size);
  team_.run(count, team_size, [&](int64_t index, int thread) {
    Worker worker(*this, thread, team_size);
    worker.poll();
    task(index, worker);
  });
}

void Worker::parallel_ranges(int64_t count, double work_per_item,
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
  parallel(ceil_div(count, size), threads, [&](int64_t index, Worker&) {
    body(index * size, std::min(count, (index + 1) * size));
  });
}

void Worker::poll() {
  if (on_callers_thread_) {
    stop_.look_for_interrupt();
  }
  stop_.throw_if_raised();
}

}  // namespace epkit
