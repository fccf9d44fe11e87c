// Where bytes come from: the heap for what outlives a run, an arena for what does not.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/fault.h"
#include "runtime/spare_blocks.h"

namespace epkit {

constexpr int64_t kAlignment = 64;

// Linux overcommits memory and kills the process later, so a request above the machine's or the
// container's memory is refused here. Call this before growing a container to a size from a model.
void check_allocation(int64_t bytes);

// Aligned heap memory, to be released with `heap_free`.
void* heap_allocate(int64_t bytes);

// An uninitialised, aligned array that a kernel keeps, such as packed weights.
template <class T>
class HeapArray {
 public:
  HeapArray() = default;
  explicit HeapArray(int64_t count)
      : items_(static_cast<T*>(heap_allocate(checked_mul(count, sizeof(T))))) {}

  T* data() const { return items_.get(); }

 private:
  std::unique_ptr<T, HeapBlock::Free> items_;
};

// Hands out the memory of one run at a time. A block is reused as soon as it is given back, so the
// footprint follows what is live, whatever the shapes turn out to be. Aligned, so that the arenas
// of two threads share no cache line.
class alignas(2 * kAlignment) Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena();

  // `bytes` must be a multiple of kAlignment. The block comes poisoned (see poison.h).
  std::byte* take(int64_t bytes);
  void give_back(std::byte* block, int64_t bytes) noexcept;

  // An arena whose memory only that thread touches. Writing to a line that another core has cached
  // is slow, the more so between cores that share no cache.
  Arena& of_thread(int thread) const { return *of_threads_[thread]; }
  // Makes those arenas, before the threads start.
  void prepare_threads(int threads);

 private:
  struct Range {
    std::byte* begin;
    int64_t bytes;
  };

  void grow(int64_t bytes);
  void insert_free(Range range) noexcept;

  std::vector<Range> chunks_;
  std::vector<Range> free_;  // By address, and merged where they touch.
  std::vector<std::unique_ptr<Arena>> of_threads_;
  int64_t live_bytes_ = 0;
  size_t live_blocks_ = 0;
};

// The idle arenas of a session. Each run borrows one. Guarded by the GIL, which unlike a mutex of
// our own cannot be left locked in a forked child.
class ArenaPool {
 public:
  std::unique_ptr<Arena> borrow();
  void give_back(std::unique_ptr<Arena> arena);
  void clear();

 private:
  std::vector<std::unique_ptr<Arena>> idle_;
};

// A counted reference to a block. The count is not atomic: only the thread that made a buffer may
// copy or drop it. For a tensor, that is the run's own thread.
class Buffer {
 public:
  Buffer() = default;
  // From the heap if `arena` is null.
  Buffer(Arena* arena, int64_t bytes);
  Buffer(SpareBlocks& spares, int64_t bytes);
  Buffer(const Buffer& other) : header_(other.header_) {
    if (header_) {
      ++header_->references;
    }
  }
  Buffer(Buffer&& other) noexcept : header_(std::exchange(other.header_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(header_, other.header_);
    return *this;
  }
  ~Buffer() {
    if (header_) {
      drop();
    }
  }

  std::byte* data() const { return reinterpret_cast<std::byte*>(header_) + kAlignment; }
  bool unique() const { return header_ && header_->references == 1; }
  bool on_heap() const { return header_ && !header_->arena; }

  // Gives up a unique heap block.
  HeapBlock release() {
    const int64_t bytes = header_->bytes;
    return {{std::exchange(header_, nullptr), {}}, bytes};
  }

 private:
  struct Header {
    Arena* arena;
    int64_t bytes;
    int64_t references;
  };

  void drop() noexcept;

  Header* header_ = nullptr;
};

}  // namespace epkit
