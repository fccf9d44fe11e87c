// The process's one pool of threads, which all runs share. team.h puts them to work.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace epkit {

// Processors fetch lines in pairs, so data that different threads write stays this far apart.
constexpr size_t kSharingDistance = 128;

// What helpers are invited to, each to a seat of its own.
class Errand {
 public:
  virtual void take_seat(int seat) noexcept = 0;

 protected:
  ~Errand() = default;
};

// One of the pool's threads. It starts when it is first invited.
class alignas(kSharingDistance) Helper {
 public:
  // Waits until the errand is done, or withdraws it if the helper has not begun.
  void dismiss();

 private:
  friend class ThreadPool;

  enum State : uint32_t { kAbsent, kIdle, kReserved, kInvited, kWorking, kDone, kRetired };

  bool try_move(State from, State to);
  void announce(State state);
  void wait_for_change(uint32_t old);
  void serve(int number);

  std::atomic<uint32_t> state_ = kAbsent;
  std::atomic<int> sleepers_ = 0;
  Errand* errand_ = nullptr;
  int seat_ = 0;
  std::thread thread_;
};

class ThreadPool {
 public:
  // `size` counts the calling thread too.
  explicit ThreadPool(int size) : helpers_(size - 1) {}
  ~ThreadPool() { retire_idle_helpers(); }

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // Each run in progress keeps one core busy itself, so it leaves one fewer for helpers.
  void begin_run() { runs_.fetch_add(1, std::memory_order_relaxed); }
  void end_run() { runs_.fetch_sub(1, std::memory_order_relaxed); }

  // How many threads one of the runs in progress may use, its own included.
  int fair_share() const { return (size() + runs() - 1) / runs(); }

  // Invites a free helper, if there is one, which must then be dismissed. The helper of number
  // `favourite` is asked first, and the number of the one that was invited is stored there.
  Helper* invite(Errand& errand, int seat, int& favourite);

  // Their threads end, and start again when they are next invited.
  void retire_idle_helpers();

 private:
  int runs() const { return std::max(runs_.load(std::memory_order_relaxed), 1); }
  bool start(int number);

  std::vector<Helper> helpers_;
  alignas(kSharingDistance) std::atomic<int> runs_ = 0;
};

// It has a thread for each usable core. A forked child gets a new one.
ThreadPool& process_pool();

}  // namespace epkit
