#include "runtime/spare_blocks.h"

#include <algorithm>
#include <bit>

#include "runtime/memory.h"
#include "runtime/shape.h"

namespace epkit {
namespace {

// Up to an eighth more, so that a result which grows from run to run fits the same block for long.
int64_t with_room_to_grow(int64_t bytes) {
  return round_up(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 8);
}

HeapBlock allocate(int64_t bytes) {
  return {{heap_allocate(bytes), {}}, bytes};
}

}  // namespace

HeapBlock SpareBlocks::take(int64_t bytes) {
  if (bytes < kSmallest) {
    return allocate(bytes);
  }
  const auto fits = [&](const HeapBlock& block) {
    return bytes <= block.bytes && block.bytes <= 2 * bytes;
  };
  const auto spare = std::find_if(blocks_.rbegin(), blocks_.rend(), fits);
  HeapBlock block;
  if (spare == blocks_.rend()) {
    block = allocate(with_room_to_grow(bytes));
  } else {
    block = std::move(*spare);
    blocks_.erase(std::next(spare).base());
    held_bytes_ -= block.bytes;
  }
  taken_bytes_ += block.bytes;
  return block;
}

void SpareBlocks::add(HeapBlock block) noexcept {
  if (block.bytes > limit_) {
    return;
  }
  auto kept = blocks_.begin();
  for (; held_bytes_ + block.bytes > limit_; ++kept) {
    held_bytes_ -= kept->bytes;
  }
  blocks_.erase(blocks_.begin(), kept);
  try {
    held_bytes_ += blocks_.emplace_back(std::move(block)).bytes;
  } catch (const std::bad_alloc&) {  // The block is freed instead.
  }
}

SpareBlocks SpareBlocks::lend() {
  SpareBlocks lent;
  lent.blocks_.swap(blocks_);
  lent.held_bytes_ = std::exchange(held_bytes_, 0);
  return lent;
}

void SpareBlocks::take_back(SpareBlocks lent) {
  limit_ = std::max(limit_, lent.taken_bytes_);
  for (HeapBlock& block : lent.blocks_) {
    add(std::move(block));
  }
}

}  // namespace epkit
