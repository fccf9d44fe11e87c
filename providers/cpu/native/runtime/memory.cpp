#include "runtime/memory.h"

#include <algorithm>
#include <atomic>

#include "platform/platform.h"
#include "runtime/poison.h"
#include "runtime/shape.h"

namespace epkit {
namespace {

// Under AddressSanitizer, all of an arena is poisoned but the bytes that were asked for, and at
// least this many follow each block.
constexpr int64_t kGuardBytes = kAddressSanitizer ? 4 * kAlignment : 0;

constexpr int64_t kFirstChunk = 256 << 10;
// Poisoning takes time even where pages are never touched.
constexpr int64_t kLargeChunk = kAddressSanitizer ? 2 << 20 : 64 << 20;
using platform::kHugePage;

[[noreturn]] void out_of_memory(int64_t bytes) {
  throw_fault(Fault::Kind::kOutOfMemory, message("cannot allocate ", bytes, " bytes"));
}

// Null if there is no room. AddressSanitizer caps only what malloc gives out.
std::byte* allocate_chunk(int64_t bytes) {
  if constexpr (kAddressSanitizer) {
    return static_cast<std::byte*>(platform::allocate_aligned(bytes, kAlignment));
  }
  return static_cast<std::byte*>(platform::map_pages(bytes));
}

void free_chunk(std::byte* chunk, int64_t bytes) {
  if constexpr (kAddressSanitizer) {
    platform::free_aligned(chunk);
  } else {
    platform::unmap_pages(chunk, bytes);
  }
}

void prefer_huge_pages(void* block, int64_t bytes) {
  const auto address = reinterpret_cast<intptr_t>(block);
  const intptr_t first = round_up(address, kHugePage);
  const intptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) {
    platform::prefer_huge_pages(reinterpret_cast<void*>(first), last - first);
  }
}

int64_t memory_limit() {
  // A static with an initialiser has a lock, which a fork by another thread could leave held.
  static constinit std::atomic<int64_t> limit = 0;
  if (limit == 0) {
    limit = platform::memory_limit();
  }
  return limit;
}

}  // namespace

void check_allocation(int64_t bytes) {
  if (bytes < 0 || bytes > memory_limit()) {
    out_of_memory(bytes);
  }
}

void* heap_allocate(int64_t bytes) {
  check_allocation(bytes);
  void* block = platform::allocate_aligned(std::max<int64_t>(bytes, 1), kAlignment);
  if (!block) {
    out_of_memory(bytes);
  }
  prefer_huge_pages(block, bytes);
  return block;
}

void heap_free(void* block) {
  platform::free_aligned(block);
}

Arena::~Arena() {
  for (const Range& chunk : chunks_) {
    free_chunk(chunk.begin, chunk.bytes);
  }
}

std::byte* Arena::take(int64_t bytes) {
  check_allocation(live_bytes_ + bytes);
  // Each live block can split a free range. Reserve room now, so that freeing never allocates.
  if (const size_t ranges = live_blocks_ + chunks_.size() + 2; ranges > free_.capacity()) {
    free_.reserve(2 * ranges);
  }
  auto best = free_.end();
  for (auto range = free_.begin(); range != free_.end(); ++range) {
    if (range->bytes >= bytes && (best == free_.end() || range->bytes < best->bytes)) {
      best = range;
    }
  }
  if (best == free_.end()) {
    grow(bytes);
    return take(bytes);
  }
  std::byte* block = best->begin;
  *best = {block + bytes, best->bytes - bytes};
  if (best->bytes == 0) {
    free_.erase(best);
  }
  live_bytes_ += bytes;
  ++live_blocks_;
  return block;
}

void Arena::give_back(std::byte* block, int64_t bytes) noexcept {
  live_bytes_ -= bytes;
  --live_blocks_;
  poison(block, bytes);
  insert_free({block, bytes});
}

void Arena::prepare_threads(int threads) {
  while (std::ssize(of_threads_) < threads) {
    of_threads_.push_back(std::make_unique<Arena>());
  }
}

// Pages cost nothing until they are touched, so chunks are generous: ever longer inputs then fit
// the chunks that are already there.
void Arena::grow(int64_t bytes) {
  const bool small = chunks_.empty() && bytes <= kFirstChunk;
  int64_t size = small ? kFirstChunk : round_up(std::max(4 * bytes, kLargeChunk), kHugePage);
  chunks_.reserve(chunks_.size() + 1);
  std::byte* pages = allocate_chunk(size);
  if (!pages) {
    size = bytes;
    pages = allocate_chunk(size);
  }
  if (!pages) {
    out_of_memory(bytes);
  }
  prefer_huge_pages(pages, size);
  poison(pages, size);
  chunks_.push_back({pages, size});
  insert_free({pages, size});
}

void Arena::insert_free(Range range) noexcept {
  auto next = std::ranges::lower_bound(free_, range.begin, {}, &Range::begin);
  if (next != free_.end() && range.begin + range.bytes == next->begin) {
    range.bytes += next->bytes;
    next = free_.erase(next);
  }
  if (next != free_.begin() && next[-1].begin + next[-1].bytes == range.begin) {
    next[-1].bytes += range.bytes;
  } else {
    free_.insert(next, range);
  }
}

std::unique_ptr<Arena> ArenaPool::borrow() {
  if (idle_.empty()) {
    return std::make_unique<Arena>();
  }
  std::unique_ptr<Arena> arena = std::move(idle_.back());
  idle_.pop_back();
  return arena;
}

void ArenaPool::give_back(std::unique_ptr<Arena> arena) {
  idle_.push_back(std::move(arena));
}

void ArenaPool::clear() {
  idle_.clear();
}

Buffer::Buffer(Arena* arena, int64_t bytes) {
  check_allocation(bytes);
  if (!arena) {
    header_ = new (heap_allocate(kAlignment + bytes)) Header{nullptr, kAlignment + bytes, 1};
    return;
  }
  const int64_t block_bytes = kAlignment + round_up(bytes, kAlignment) + kGuardBytes;
  std::byte* block = arena->take(block_bytes);
  unpoison(block, sizeof(Header));
  header_ = new (block) Header{arena, block_bytes, 1};
  unpoison(data(), bytes);
}

Buffer::Buffer(SpareBlocks& spares, int64_t bytes) {
  check_allocation(bytes);
  bytes += kAlignment;
  // A spare block may be larger than what was asked for, which would hide an overrun.
  HeapBlock block =
      kAddressSanitizer ? HeapBlock{{heap_allocate(bytes), {}}, bytes} : spares.take(bytes);
  header_ = new (block.start.release()) Header{nullptr, block.bytes, 1};
}

void Buffer::drop() noexcept {
  if (--header_->references > 0) {
    return;
  }
  if (header_->arena) {
    header_->arena->give_back(reinterpret_cast<std::byte*>(header_), header_->bytes);
  } else {
    heap_free(header_);
  }
}

}  // namespace epkit
