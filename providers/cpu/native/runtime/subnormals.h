// Whether a thread's arithmetic takes subnormal numbers for zero, as operands and as results.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace epkit {

// Puts the calling thread in a mode until the end of the scope.
class SubnormalScope {
 public:
  // The bits of the floating-point control register that concern subnormals.
  using Mode = uint64_t;

#if defined(__x86_64__)
  static constexpr Mode kFlush = 0x8040;  // MXCSR's FTZ for results, and DAZ for operands.
#elif defined(__aarch64__)
  static constexpr Mode kFlush = 1 << 24;  // FPCR's FZ, for both.
#else
  static constexpr Mode kFlush = 0;
#endif

  static Mode current() { return read_register() & kFlush; }

  explicit SubnormalScope(Mode mode) : previous_(current()) { enter(mode); }
  ~SubnormalScope() { enter(previous_); }
  SubnormalScope(const SubnormalScope&) = delete;
  SubnormalScope& operator=(const SubnormalScope&) = delete;

 private:
  // Writing the register stalls the processor, so it is written only to change it.
  static void enter(Mode mode) {
    if (const uint64_t bits = read_register(); (bits & kFlush) != mode) {
      write_register((bits & ~kFlush) | mode);
    }
  }

#if defined(__x86_64__)
  static uint64_t read_register() { return _mm_getcsr(); }
  static void write_register(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static uint64_t read_register() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write_register(uint64_t bits) {
    asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
  }
#else
  static uint64_t read_register() { return 0; }
  static void write_register(uint64_t) {}
#endif

  Mode previous_;
};

}  // namespace epkit
