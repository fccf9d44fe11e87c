// Loading floats that may be stored in 16 bits.
#pragma once

#include "simd/halves.h"
#include "simd/table.h"

namespace epkit::simd {
namespace {

EPKIT_INLINE Vec widen_bfloat16(HalfVec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto codes = IntVec(_mm256_cvtepu16_epi32(__m128i(x)));  // GCC would go by halves.
#else
  const IntVec codes = __builtin_convertvector(x, IntVec);
#endif
  return from_bits(codes << 16);
}

EPKIT_INLINE const void* address_of(StoredView x, int64_t at) {
  return static_cast<const char*>(x.data) + at * (x.format == StoredFormat::kFloat32 ? 4 : 2);
}

EPKIT_INLINE Vec load(StoredView x, int64_t at, int64_t lanes = kLanes) {
  if (x.format == StoredFormat::kFloat32) {
    return load(static_cast<const float*>(x.data) + at, lanes);
  }
  HalfVec halves = {};
  __builtin_memcpy(&halves, static_cast<const uint16_t*>(x.data) + at, lanes * sizeof(uint16_t));
  return x.format == StoredFormat::kFloat16 ? widen(halves) : widen_bfloat16(halves);
}

template <StoredFormat Format>
void read_stored_as(const void* x, float* y, int64_t count) {
  for_each_vector(count, [=](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    store(y + at, load({x, Format}, at, lanes), lanes);
  });
}

inline void read_stored(StoredView x, float* y, int64_t count) {
  using enum StoredFormat;
  const auto loop = x.format == kFloat32   ? read_stored_as<kFloat32>
                    : x.format == kFloat16 ? read_stored_as<kFloat16>
                                           : read_stored_as<kBfloat16>;
  loop(x.data, y, count);
}

}  // namespace
}  // namespace epkit::simd
