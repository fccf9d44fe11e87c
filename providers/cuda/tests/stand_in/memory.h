// The device's memories. Every access is checked, and what is new holds 0xFF, which is a NaN.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fault.h"

namespace stand_in {

constexpr uint8_t kPoison = 0xff;

// Where shared memory, local memory and parameters appear among generic addresses.
constexpr uint64_t kWindowSize = uint64_t{1} << 32;
constexpr uint64_t kSharedWindow = 1 * kWindowSize;
constexpr uint64_t kLocalWindow = 2 * kWindowSize;
constexpr uint64_t kParameterWindow = 3 * kWindowSize;

enum class Access { kRead, kWrite, kAtomic };

[[noreturn]] void out_of_bounds(const char* space, uint64_t offset, size_t size, size_t limit);

inline void check_bounds(const char* space, uint64_t offset, size_t size, size_t limit) {
  if (offset > limit || size > limit - offset) out_of_bounds(space, offset, size, limit);
}

// Each allocation has 4 GiB of addresses to itself. The host cannot use them, and none is reused.
class GlobalMemory {
 public:
  uint64_t allocate(size_t size);
  void free(uint64_t address);
  size_t bytes_in_use() const { return bytes_in_use_; }

  uint8_t* at(uint64_t address, size_t size) {
    std::vector<uint8_t>& bytes = allocation(address);
    check_bounds("an allocation", address % kWindowSize, size, bytes.size());
    return bytes.data() + address % kWindowSize;
  }

 private:
  static constexpr uint64_t kFirstWindow = uint64_t{1} << 24;

  std::vector<uint8_t>& allocation(uint64_t address) {
    const uint64_t index = address / kWindowSize - kFirstWindow;
    require(index < allocations_.size() && !allocations_[index].empty(), kIllegalAddress,
            "the address is in no live allocation");
    return allocations_[index];
  }

  std::vector<std::vector<uint8_t>> allocations_;
  size_t bytes_in_use_ = 0;
};

// Faults if two warps touch one byte between two barriers, unless both read or both are atomic.
class SharedMemory {
 public:
  void reset(size_t size);
  void pass_barrier() { ++epoch_; }
  uint8_t* at(uint64_t address, size_t size, Access access, uint32_t warp);

 private:
  // The warps that have touched a byte in an epoch, one bit each.
  struct Touches {
    uint32_t epoch = 0;
    uint32_t by_access[3] = {};
  };

  std::vector<uint8_t> bytes_;
  std::vector<Touches> touches_;
  uint32_t epoch_ = 0;
};

}  // namespace stand_in
