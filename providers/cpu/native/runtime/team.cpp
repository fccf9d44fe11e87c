#include "runtime/team.h"

#include <algorithm>
#include <array>
#include <exception>
#include <span>

#include "runtime/subnormals.h"

namespace epkit {
namespace {

constexpr int kChildrenPerSeat = 4;

}  // namespace

// It has lines of its own, since the caller keeps writing to the stack around it.
class alignas(kSharingDistance) Team::Job final : public Errand {
 public:
  Job(ThreadPool& pool, std::span<Seat> seats, int64_t count, Task task)
      : pool_(pool), seats_(seats), task_(task) {
    for (int seat = 0; seat < size(); ++seat) {
      seats_[seat].next.store(count * seat / size(), std::memory_order_relaxed);
      seats_[seat].end = count * (seat + 1) / size();
    }
  }

  void take_seat(int seat) noexcept override {
    // A result must not depend on which thread computed it.
    const SubnormalScope as_the_caller(subnormals_);
    Children children{};
    try {
      work(seat, children);
    } catch (...) {
      if (!has_failed_.exchange(true)) {
        error_ = std::current_exception();
      }
    }
    // One seat has seen that no index is left, which spares the others from looking.
    if (!is_over()) {
      is_over_.store(true, std::memory_order_relaxed);
    }
    for (Helper* child : children) {
      if (child) {
        child->dismiss();
      }
    }
  }

  void rethrow_error() const {
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

 private:
  using Children = std::array<Helper*, kChildrenPerSeat>;

  int size() const { return static_cast<int>(seats_.size()); }
  bool is_over() const { return is_over_.load(std::memory_order_relaxed); }

  void work(int seat, Children& children) {
    for (int offset = 0; offset < size(); ++offset) {
      Seat& share = seats_[(seat + offset) % size()];
      while (!is_over() && share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) {
          invite_missing(seat, children);  // Each time, since another run may have freed a helper.
          task_(index, seat);
        }
      }
    }
  }

  void invite_missing(int seat, Children& children) {
    const int first = kChildrenPerSeat * seat + 1;
    for (int child = first; child < std::min(first + kChildrenPerSeat, size()); ++child) {
      if (Helper*& helper = children[child - first]; !helper) {
        helper = pool_.invite(*this, child, seats_[child].favourite_helper);
      }
    }
  }

  ThreadPool& pool_;
  const std::span<Seat> seats_;
  const Task task_;
  const SubnormalScope::Mode subnormals_ = SubnormalScope::current();
  std::atomic<bool> is_over_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

void Team::run(int64_t count, int threads, Task task) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads > 1) {
    threads = std::min(threads, pool_.fair_share());
  }
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) {
      task(index, 0);
    }
    return;
  }
  if (seats_.empty()) {
    make_seats();
  }
  Job job(pool_, std::span(seats_).first(threads), count, task);
  job.take_seat(0);
  job.rethrow_error();
}

void Team::make_seats() {
  seats_ = std::vector<Seat>(pool_.size());
  for (int seat = 1; seat < pool_.size(); ++seat) {
    seats_[seat].favourite_helper = seat - 1;
  }
}

}  // namespace epkit
