// Conversion between float and IEEE 16-bit floats, rounding to nearest and ties to even.
#pragma once

#include "simd/vector.h"

namespace epkit::simd {
namespace {

using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));

#if defined(__AVX512F__)

EPKIT_INLINE Vec widen(HalfVec x) {
  return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(x));
}

EPKIT_INLINE HalfVec narrow(Vec x) {
  return reinterpret_cast<HalfVec>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

EPKIT_INLINE Vec widen(HalfVec x) {
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(x));
}

EPKIT_INLINE HalfVec narrow(Vec x) {
  return reinterpret_cast<HalfVec>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)

EPKIT_INLINE Vec widen(HalfVec x) {
  return vcvt_f32_f16(vreinterpret_f16_u16(x));
}

EPKIT_INLINE HalfVec narrow(Vec x) {
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
}

#else

constexpr int32_t kHalfInfinity = 0x7c00;
constexpr int32_t kHalfNan = 0x7e00;
constexpr int32_t kBiasDifference = (127 - 15) << 23;

EPKIT_INLINE Vec widen(HalfVec x) {
  const IntVec code = __builtin_convertvector(x, IntVec);
  const IntVec size = code & 0x7fff;
  const IntVec rebiased = (size << 13) + kBiasDifference;
  const IntVec normal = size >= kHalfInfinity ? rebiased + kBiasDifference : rebiased;
  const IntVec subnormal = bits(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return from_bits((size < 0x400 ? subnormal : normal) | (code > 0x7fff ? INT32_MIN : 0));
}

EPKIT_INLINE HalfVec narrow(Vec x) {
  const Vec size = at_most(magnitude(x), splat(0x1p16f));
  const IntVec normal = (bits(size) - kBiasDifference + 0xfff + (bits(size) >> 13 & 1)) >> 13;
  // Floats near 0.5 are spaced like float16's subnormals, so adding 0.5 does the rounding.
  const IntVec subnormal = bits(size + 0.5f) - bits(splat(0.5f));
  const IntVec code = x != x ? kHalfNan : size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(code | (bits(x) >> 16 & 0x8000), HalfVec);
}

#endif

inline void from_float16(const uint16_t* x, float* y, int64_t count) {
  for_each_vector(count, [=](int64_t at, int64_t lanes) {
    HalfVec halves = {};
    __builtin_memcpy(&halves, x + at, lanes * sizeof(uint16_t));
    store(y + at, widen(halves), lanes);
  });
}

inline void to_float16(const float* x, uint16_t* y, int64_t count) {
  for_each_vector(count, [=](int64_t at, int64_t lanes) {
    const HalfVec halves = narrow(load(x + at, lanes));
    __builtin_memcpy(y + at, &halves, lanes * sizeof(uint16_t));
  });
}

}  // namespace
}  // namespace epkit::simd
