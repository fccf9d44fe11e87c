#include "runtime/packing.h"

#include <stdexcept>

#include "platform/platform.h"
#include "runtime/shape.h"

namespace epkit::packing {
namespace {

thread_local Tape* current_tape = nullptr;

// malloc has a heap for each thread, and keeps most of what is freed there. A program that compiles
// on many threads would end up holding a model's weights once for each, so they get their own
// pages.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kMinMappedBytes = INT64_MAX;  // ASan only sees overruns of malloc's blocks.
#else
constexpr int64_t kMinMappedBytes = 128 << 10;
#endif

}  // namespace

Tape::Tape() {
  current_tape = this;
}

Tape::Tape(std::vector<Bytes> items) : replaying_(true), items_(std::move(items)) {
  current_tape = this;
}

Tape::~Tape() {
  current_tape = nullptr;
}

Tape* Tape::current() {
  return current_tape;
}

bool Tape::replaces(const void* constant) const {
  return std::ranges::find(replaced_, constant) != replaced_.end();
}

const Bytes& Tape::take() {
  if (position_ == items_.size()) {
    throw std::logic_error("a kernel packs more than was saved for it");
  }
  return items_[position_++];
}

Bytes allocate(int64_t size) {
  check_allocation(size);
  if (size >= kMinMappedBytes) {
    // Weights are read faster from huge pages. The pages skipped to align them are never touched.
    const int64_t alignment = size >= platform::kHugePage ? platform::kHugePage : 1;
    const int64_t mapped = size + alignment - 1;
    if (void* pages = platform::map_pages(mapped)) {
      auto* const block =
          reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(pages), alignment));
      platform::prefer_huge_pages(block, size);
      // The rest has small pages, which come sooner all at once than by a fault for each.
      const int64_t in_huge_pages = size / platform::kHugePage * platform::kHugePage;
      platform::prefault(static_cast<std::byte*>(block) + in_huge_pages, size - in_huge_pages);
      const auto unmap = [pages, mapped](void*) { platform::unmap_pages(pages, mapped); };
      return {std::shared_ptr<void>(block, unmap), size};
    }
  }
  return {std::shared_ptr<void>(heap_allocate(size), heap_free), size};
}

}  // namespace epkit::packing
