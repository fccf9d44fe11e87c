// Vectors of integers: widening, narrowing and multiplying, where each instruction set differs.
#pragma once

#include "simd/vector.h"

// Whether one instruction adds four products of bytes to a 32-bit sum.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define EPKIT_DOTS true
#else
#define EPKIT_DOTS false
#endif

// Whether, without that instruction, small enough products of bytes are summed in 16 bits.
#if defined(__AVX2__) && !EPKIT_DOTS
#define EPKIT_BYTE_FORMS true
#else
#define EPKIT_BYTE_FORMS false
#endif

namespace epkit::simd {
namespace {

using WordVec = int16_t __attribute__((vector_size(4 * kLanes)));
using UintVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ByteVec = uint8_t __attribute__((vector_size(4 * kLanes)));
using BytePerLane = uint8_t __attribute__((vector_size(kLanes)));

template <class Vector = IntVec>
EPKIT_INLINE Vector load_as(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
EPKIT_INLINE void store_as(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// Four bytes, in every lane.
EPKIT_INLINE IntVec splat_bytes(const void* source) {
  return IntVec{} + load_as<int32_t>(source);
}

template <class Vector>
EPKIT_INLINE Vec to_floats(Vector x) {
  return __builtin_convertvector(reinterpret_cast<IntVec>(x), Vec);
}

// A uint8 to each lane.
EPKIT_INLINE IntVec load_bytes(const uint8_t* source) {
#if defined(__AVX512F__)
  return IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, load_as<__m128i>(source)));
#elif defined(__AVX2__)
  return reinterpret_cast<IntVec>(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
#elif defined(__aarch64__)
  const int32x2_t bytes = {load_as<int32_t>(source), 0};
  return IntVec(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(bytes)))));
#else
  return __builtin_convertvector(load_as<BytePerLane>(source), IntVec);
#endif
}

EPKIT_INLINE IntVec load_bytes(const uint8_t* source, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return load_bytes(source);
  }
  uint8_t bytes[kLanes] = {};
  __builtin_memcpy(bytes, source, count);
  return load_bytes(bytes);
}

// The low byte of each of the first `count` lanes.
EPKIT_INLINE void store_bytes(uint8_t* target, IntVec x, int64_t count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i low_bytes = _mm256_set1_epi32(0x0c080400);
  const __m256i halves = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(x), low_bytes);
  const int64_t bytes = _mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#elif defined(__aarch64__)
  const int16x4_t words = vmovn_s32(x);
  const int32_t bytes = int32x2_t(vmovn_s16(vcombine_s16(words, words)))[0];
#else
  const BytePerLane bytes = __builtin_convertvector(x, BytePerLane);
#endif
  if (count >= kLanes) [[likely]] {
    store_as(target, bytes);
  } else {
    const auto in_memory = bytes;
    __builtin_memcpy(target, &in_memory, count);
  }
}

// In each lane, the dot product of the two words of `a` with those of `b`.
EPKIT_INLINE IntVec dot_words(IntVec a, WordVec b) {
#if defined(__AVX512F__)
  return IntVec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return IntVec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return IntVec(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                    vmull_high_s16(left, right));
#else
  return (a << 16 >> 16) * (IntVec(b) << 16 >> 16) + (a >> 16) * (IntVec(b) >> 16);
#endif
}

// Within each 16 bytes, those of one half of `a` and of the same half of `b`, taken in turns.
template <bool High>
EPKIT_INLINE ByteVec interleave(ByteVec a, ByteVec b) {
#if defined(__AVX512F__)
  return ByteVec(High ? _mm512_unpackhi_epi8(__m512i(a), __m512i(b))
                      : _mm512_unpacklo_epi8(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return ByteVec(High ? _mm256_unpackhi_epi8(__m256i(a), __m256i(b))
                      : _mm256_unpacklo_epi8(__m256i(a), __m256i(b)));
#else
  return High ? __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30,
                                        15, 31)
              : __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                        23);
#endif
}

// A uint8 to each word.
EPKIT_INLINE WordVec load_words(const uint8_t* source) {
#if defined(__AVX512F__)
  return WordVec(_mm512_cvtepu8_epi16(load_as<__m256i>(source)));
#elif defined(__AVX2__)
  return WordVec(_mm256_cvtepu8_epi16(load_as<__m128i>(source)));
#else
  using Halves = int64_t __attribute__((vector_size(16)));
  return WordVec(interleave<false>(ByteVec(Halves{load_as<int64_t>(source), 0}), ByteVec{}));
#endif
}

// The even or the odd int8 of `bytes`.
EPKIT_INLINE WordVec widen_bytes(WordVec bytes, bool odd) {
  return (odd ? bytes : bytes << 8) >> 8;
}

#if defined(__AVX2__)
// Four vectors are narrowed at once, by packing. That saturates, and works within each 16 bytes.
// `round_to_words` rounds ties to even, and takes a NaN to the lowest word.
#if defined(__AVX512F__)
EPKIT_INLINE WordVec round_to_words(Vec a, Vec b) {
  return WordVec(
      _mm512_packs_epi32(_mm512_maskz_cvtps_epi32(0xffff, a), _mm512_maskz_cvtps_epi32(0xffff, b)));
}

EPKIT_INLINE ByteVec narrow_in_order(WordVec a, WordVec b) {
  const IntVec packed = IntVec(_mm512_packus_epi16(__m512i(a), __m512i(b)));
  return ByteVec(__builtin_shufflevector(packed, packed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3,
                                         7, 11, 15));
}
#else
EPKIT_INLINE WordVec round_to_words(Vec a, Vec b) {
  return WordVec(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)));
}

EPKIT_INLINE ByteVec narrow_in_order(WordVec a, WordVec b) {
  const IntVec packed = IntVec(_mm256_packus_epi16(__m256i(a), __m256i(b)));
  return ByteVec(__builtin_shufflevector(packed, packed, 0, 4, 1, 5, 2, 6, 3, 7));
}
#endif
#endif

// Has both computed by this point. Zen shares a tile's work out among its ports a few percent
// better when two products come before their two additions.
template <class Vector>
EPKIT_INLINE void side_by_side([[maybe_unused]] Vector& a, [[maybe_unused]] Vector& b) {
#if defined(__AVX2__)
  asm("" : "+v"(a), "+v"(b));
#endif
}

#if EPKIT_BYTE_FORMS
// In each word, the dot product of the two uint8 of `a` with the two int8 of `b`. It saturates.
EPKIT_INLINE WordVec dot_bytes(IntVec a, IntVec b) {
  return WordVec(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

EPKIT_INLINE void add_in_place(WordVec& sum, WordVec term) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(term));
}
#endif

#if !EPKIT_DOTS || defined(__aarch64__)
// sum += term, at exactly this point. Otherwise compilers reorder a tile's sums and spill them.
EPKIT_INLINE void add_in_place(IntVec& sum, IntVec term) {
#if defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
#elif defined(__x86_64__)
  asm("paddd %1, %0" : "+x"(sum) : "x"(term));
#else
  sum += term;
#endif
}
#endif

}  // namespace
}  // namespace epkit::simd
