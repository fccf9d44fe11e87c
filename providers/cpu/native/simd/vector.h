// The vector type that the hot loops are written over.
//
// Everything in this folder's headers is compiled with one instruction set's flags, so it all has
// internal linkage and avoids the standard library's templates: the linker would otherwise be free
// to pick an AVX-512 copy of an inline function for the whole module.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace epkit::simd {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));

#define EPKIT_INLINE [[gnu::always_inline]] inline
// For a lambda that captures a tile's sums: if it is inlined late, they may stay in memory.
#define EPKIT_INLINE_LAMBDA __attribute__((always_inline))
#define EPKIT_UNROLL _Pragma("GCC unroll 32")

constexpr int kFloatsPerLine = 16;
constexpr float kInfinity = __builtin_inff();

EPKIT_INLINE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

EPKIT_INLINE Vec splat(float value) {
  return value - Vec{};
}

EPKIT_INLINE IntVec lane_numbers() {
  IntVec numbers;
  EPKIT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    numbers[lane] = lane;
  }
  return numbers;
}

EPKIT_INLINE IntVec first_lanes(int64_t count) {
  return lane_numbers() < static_cast<int32_t>(count);
}

EPKIT_INLINE Vec load(const float* source) {
  Vec vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

EPKIT_INLINE void store(float* target, Vec vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// AddressSanitizer cannot see masked loads and stores, so it is shown their last element.
EPKIT_INLINE void show_to_sanitizer([[maybe_unused]] const float* first,
                                    [[maybe_unused]] int64_t count) {
#ifdef __SANITIZE_ADDRESS__
  if (count > 0) {
    [[maybe_unused]] const char last = reinterpret_cast<const volatile char*>(first + count)[-1];
  }
#endif
}

// The first `count` lanes; the others are zero.
EPKIT_INLINE Vec load(const float* source, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return load(source);
  }
  show_to_sanitizer(source, count);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(source, reinterpret_cast<__m256i>(first_lanes(count)));
#elif defined(__aarch64__)
  // Lane by lane, since a call of memcpy would spill every vector register.
  Vec vector = {};
  EPKIT_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) {
      float element;
      __builtin_memcpy(&element, source + lane, sizeof element);
      vector[lane] = element;
    }
  }
  return vector;
#else
  Vec vector = {};
  __builtin_memcpy(&vector, source, count * sizeof(float));
  return vector;
#endif
}

EPKIT_INLINE void store(float* target, Vec vector, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return store(target, vector);
  }
  show_to_sanitizer(target, count);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, vector);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(target, reinterpret_cast<__m256i>(first_lanes(count)), vector);
#elif defined(__aarch64__)
  EPKIT_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) {
      target[lane] = vector[lane];
    }
  }
#else
  __builtin_memcpy(target, &vector, count * sizeof(float));
#endif
}

// Calls body(offset, lanes) for each vector of a range. `lanes` is short only in the last call.
template <class Body>
EPKIT_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) {
    body(offset, kLanes);
  }
  if (offset < count) {
    body(offset, count - offset);
  }
}

// sum += a * b, in the register that holds `sum`. Otherwise GCC rotates a tile's sums through the
// registers of their factors, and with only 16 registers it ends up spilling them.
EPKIT_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#ifdef __FMA__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// These two keep a NaN in `x`. For a constant bound, GCC would compare and blend.
EPKIT_INLINE Vec at_least(Vec x, Vec bound) {
#ifdef __FMA__
  Vec result;
  asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(bound), "v"(x));
  return result;
#else
  return bound > x ? bound : x;
#endif
}

EPKIT_INLINE Vec at_most(Vec x, Vec bound) {
#ifdef __FMA__
  Vec result;
  asm("vminps %2, %1, %0" : "=v"(result) : "v"(bound), "v"(x));
  return result;
#else
  return bound < x ? bound : x;
#endif
}

EPKIT_INLINE Vec clip(Vec x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

EPKIT_INLINE IntVec bits(Vec x) {
  return reinterpret_cast<IntVec>(x);
}

EPKIT_INLINE Vec from_bits(IntVec x) {
  return reinterpret_cast<Vec>(x);
}

EPKIT_INLINE Vec magnitude(Vec x) {
  return from_bits(bits(x) & INT32_MAX);
}

EPKIT_INLINE Vec with_sign_of(Vec non_negative, Vec sign) {
  return from_bits(bits(non_negative) | (bits(sign) & INT32_MIN));
}

// Combines all lanes, by halves.
template <class Combine>
EPKIT_INLINE float fold_lanes(Vec x, Combine combine) {
  EPKIT_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    Vec partner;
    EPKIT_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      partner[lane] = x[lane ^ distance];
    }
    x = combine(x, partner);
  }
  return x[0];
}

EPKIT_INLINE float sum_of_lanes(Vec x) {
  return fold_lanes(x, [](Vec a, Vec b) { return a + b; });
}

EPKIT_INLINE float max_of_lanes(Vec x) {
  return fold_lanes(x, at_least);
}

// Magnitudes order as their bits do, and then NaN is above infinity.
EPKIT_INLINE Vec larger_magnitude(Vec largest, Vec x) {
  const IntVec known = bits(largest), other = bits(magnitude(x));
  return from_bits(other > known ? other : known);
}

inline float largest_magnitude(const float* x, int64_t count) {
  Vec largest = {};
  for_each_vector(count, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    largest = larger_magnitude(largest, load(x + at, lanes));
  });
  return fold_lanes(largest, larger_magnitude);
}

}  // namespace
}  // namespace epkit::simd
