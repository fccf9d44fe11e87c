#include "memory.h"

#include <string>

namespace stand_in {

void out_of_bounds(const char* space, uint64_t offset, size_t size, size_t limit) {
  throw Fault(kIllegalAddress, "out of bounds: " + std::to_string(size) + " bytes at " +
                                   std::to_string(offset) + " in " + space + " of " +
                                   std::to_string(limit));
}

uint64_t GlobalMemory::allocate(size_t size) {
  require(size > 0, kInvalidValue, "an allocation cannot be empty");
  require(size < kWindowSize, kOutOfMemory, "an allocation is limited to 4 GiB");
  allocations_.emplace_back(size, kPoison);
  bytes_in_use_ += size;
  return (kFirstWindow + allocations_.size() - 1) * kWindowSize;
}

void GlobalMemory::free(uint64_t address) {
  require(address % kWindowSize == 0, kInvalidValue, "only the start of an allocation is freed");
  bytes_in_use_ -= allocation(address).size();
  allocation(address) = std::vector<uint8_t>();
}

void SharedMemory::reset(size_t size) {
  bytes_.assign(size, kPoison);
  touches_.resize(size);
  pass_barrier();
}

uint8_t* SharedMemory::at(uint64_t address, size_t size, Access access, uint32_t warp) {
  check_bounds("shared memory", address, size, bytes_.size());
  const uint32_t own = 1u << warp;
  for (size_t byte = address; byte < address + size; ++byte) {
    Touches& touches = touches_[byte];
    if (touches.epoch != epoch_) touches = {epoch_};
    const auto [readers, writers, atomics] = touches.by_access;
    const uint32_t rivals = writers | (access == Access::kRead ? 0 : readers) |
                            (access == Access::kAtomic ? 0 : atomics);
    if (rivals & ~own) {
      throw Fault(kLaunchFailed, "a race between warps on shared byte " + std::to_string(byte));
    }
    touches.by_access[static_cast<int>(access)] |= own;
  }
  return bytes_.data() + address;
}

}  // namespace stand_in
