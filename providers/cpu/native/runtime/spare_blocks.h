// The memory of results that the caller has released, kept for the results of later runs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace epkit {

void heap_free(void* block);

struct HeapBlock {
  struct Free {
    void operator()(void* start) const { heap_free(start); }
  };

  std::unique_ptr<void, Free> start;
  int64_t bytes;
};

// malloc gives large blocks back to the system, and faulting their pages in again takes longer than
// filling them: for a decoder's cache, as long as the rest of the run.
//
// A session's blocks are guarded by the GIL, so a run borrows them all. It keeps no more than the
// results of one run have needed.
class SpareBlocks {
 public:
  // malloc recycles smaller ones well.
  static constexpr int64_t kSmallest = 128 << 10;

  // A spare block of at least `bytes`, or else a new one.
  HeapBlock take(int64_t bytes);
  void add(HeapBlock block) noexcept;

  SpareBlocks lend();
  void take_back(SpareBlocks lent);

 private:
  std::vector<HeapBlock> blocks_;  // The oldest first.
  int64_t held_bytes_ = 0;
  int64_t taken_bytes_ = 0;
  int64_t limit_ = 0;
};

}  // namespace epkit
