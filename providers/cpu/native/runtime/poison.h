// Tells AddressSanitizer which bytes of an arena are in use. In other builds this does nothing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace epkit {

#ifdef __SANITIZE_ADDRESS__

constexpr bool kAddressSanitizer = true;

inline void poison(void* begin, int64_t bytes) {
  ASAN_POISON_MEMORY_REGION(begin, bytes);
}

// The bytes read as NaN or -1, so that a kernel which counts on what they held gives wrong results.
inline void unpoison(void* begin, int64_t bytes) {
  constexpr int64_t kMaxFilled = 16 << 20;
  ASAN_UNPOISON_MEMORY_REGION(begin, bytes);
  std::memset(begin, 0xff, std::min(bytes, kMaxFilled));
}

#else

constexpr bool kAddressSanitizer = false;

inline void poison(void*, int64_t) {}
inline void unpoison(void*, int64_t) {}

#endif

}  // namespace epkit
