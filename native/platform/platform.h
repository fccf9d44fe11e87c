// What our native code asks of the system and the processor. libraries.h has the rest.
// Each system has one file that implements both: linux.cpp, windows.cpp.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace epkit::platform {

// Memory

// Null if there is no room. `alignment` is a power of two. Only `free_aligned` may free it.
void* allocate_aligned(size_t bytes, size_t alignment);
void free_aligned(void* block);

// Pages of zeros, straight from the system, which take RAM once touched. Null if there is no room.
void* map_pages(size_t bytes);
void unmap_pages(void* pages, size_t bytes);

// Only a range that is aligned to this size can be one huge page.
constexpr int64_t kHugePage = 2 << 20;

// Asks for fewer page faults and TLB misses in these whole pages. It is only advice.
void prefer_huge_pages(void* pages, size_t bytes);

// Asks for the memory of these pages now, since they are about to be written. It is only advice.
void prefault(void* pages, size_t bytes);

// Bytes of RAM and swap, capped by the limit of the process's container or job.
int64_t memory_limit();

// Processors

// The physical cores that the process may run on, capped by its container's or job's quota.
int usable_cores();

// Each is true only if the processor has it and the system saves the registers that it needs.
struct ProcessorFeatures {
  bool avx2 = false;  // With FMA, F16C and BMI2. Each of the next four implies it.
  bool avx_vnni = false;
  bool avx512 = false;  // F, BW, DQ and VL. Each of the next two implies it.
  bool avx512_vnni = false;
  bool avx512_bf16 = false;
  bool by_intel = false;

  bool arm_dot_product = false;
  bool arm_bf16 = false;
};

ProcessorFeatures processor_features();

// Clocks

// On the clock of Python's `time.perf_counter_ns()`.
int64_t now_ns();

// Cheaper to read, but it ticks only every few milliseconds.
int64_t coarse_now_ns();

// Threads

// For a pool's thread to call first. It gets a name of up to 15 characters. Where threads do not
// reach all cores by themselves, it moves to the group of the usable core of that `number`.
void become_worker(const char* name, int number);

// Sleeps until `word` differs from `old`, and `wake_all` has been called on it. In some standard
// libraries, std::atomic's own `wait` polls.
void sleep_until_change(const std::atomic<uint32_t>& word, uint32_t old);
void wake_all(std::atomic<uint32_t>& word);

// Calls `function(argument)` when this thread ends, but not when the process does.
// A library may pass only one function, and a thread only one argument.
void at_thread_end(void (*function)(void*), void* argument);

// Either may be null. Where there is no fork, neither is ever called.
void at_fork(void (*before)(), void (*in_child)());

// Fills at most 256 bytes from the system's source of randomness. False if it has none.
bool fill_randomly(std::span<std::byte> bytes);

}  // namespace epkit::platform
