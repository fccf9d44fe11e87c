// Adding to each 32-bit lane four products of bytes, or two of words. Nothing here saturates.
#pragma once

#include "simd/integer_vector.h"

namespace epkit::simd {
namespace {

#if EPKIT_DOTS
EPKIT_INLINE IntVec in_each_byte(uint8_t byte) {
  return IntVec{} + static_cast<int32_t>(0x01010101u * byte);
}

#if defined(__aarch64__)

// Arm multiplies uint8 only by uint8, so 128 is added to an int8 weight by flipping its top bit.
constexpr uint8_t kWeightLift = 0x80;

// Multiplies the same four uint8 by the lifted weights of every lane.
EPKIT_INLINE void add_dots(IntVec& sum, const uint8_t* inputs, IntVec weights) {
  const int32x2_t group = {load_as<int32_t>(inputs), 0};
  sum = IntVec(vdotq_lane_u32(uint32x4_t(sum), uint8x16_t(weights), uint8x8_t(group), 0));
}

// Multiplies the same four int8 by the weights of every lane. Arm takes those as int8 and x86 as
// uint8, so a uint8 that can be over 127 needs kWeightLift taken off.
EPKIT_INLINE void add_dots(IntVec& sum, const int8_t* inputs, IntVec weights) {
  const int32x2_t group = {load_as<int32_t>(inputs), 0};
  sum = vdotq_lane_s32(sum, int8x16_t(weights), int8x8_t(group), 0);
}

// Adds to each lane the sum of its own four uint8.
EPKIT_INLINE void add_byte_sums(IntVec& sum, IntVec bytes) {
  sum = IntVec(vdotq_u32(uint32x4_t(sum), uint8x16_t(bytes), uint8x16_t(in_each_byte(1))));
}

EPKIT_INLINE int32_t sum_of_lanes(IntVec x) {
  return vaddvq_s32(x);
}

#else

constexpr uint8_t kWeightLift = 0;

// The empty statements force each addition to its place: GCC would delay it, and spill the factors.
EPKIT_INLINE IntVec vnni(IntVec sum, IntVec unsigned_bytes, IntVec signed_bytes) {
#if defined(__AVX512F__)
  sum = IntVec(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
#else
  sum =
      IntVec(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(unsigned_bytes), __m256i(signed_bytes)));
#endif
  asm("" : "+v"(sum));
  return sum;
}

// Clang would split the intrinsic into a product and a sum, which is half as fast on Intel's cores.
EPKIT_INLINE IntVec vnni(IntVec sum, IntVec words, WordVec others) {
#if defined(__clang__) && defined(__AVX512F__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(words), "v"(others));
#elif defined(__clang__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(words), "x"(others));
#elif defined(__AVX512F__)
  sum = IntVec(_mm512_dpwssd_epi32(__m512i(sum), __m512i(words), __m512i(others)));
#else
  sum = IntVec(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(words), __m256i(others)));
#endif
  asm("" : "+v"(sum));
  return sum;
}

EPKIT_INLINE void add_dots(IntVec& sum, const uint8_t* inputs, IntVec weights) {
  sum = vnni(sum, splat_bytes(inputs), weights);
}

EPKIT_INLINE void add_dots(IntVec& sum, const int8_t* inputs, IntVec weights) {
  sum = vnni(sum, weights, splat_bytes(inputs));
}

EPKIT_INLINE void add_byte_sums(IntVec& sum, IntVec bytes) {
  sum = vnni(sum, bytes, in_each_byte(1));
}

// The lanes are only moved as floats.
EPKIT_INLINE int32_t sum_of_lanes(IntVec x) {
  const auto add = [](Vec a, Vec b) { return from_bits(bits(a) + bits(b)); };
  return __builtin_bit_cast(int32_t, fold_lanes(from_bits(x), add));
}

#endif
#else
constexpr uint8_t kWeightLift = 0;
#endif

// Each of two sums gains the dot products of the words of `a` with those of its own `b`.
EPKIT_INLINE void add_word_dots(IntVec* sums, const IntVec* a, const WordVec* b) {
#if EPKIT_DOTS && !defined(__aarch64__)
  sums[0] = vnni(sums[0], a[0], b[0]);
  sums[1] = vnni(sums[1], a[1], b[1]);
#else
  IntVec first = dot_words(a[0], b[0]), second = dot_words(a[1], b[1]);
  side_by_side(first, second);
  add_in_place(sums[0], first);
  add_in_place(sums[1], second);
#endif
}

// sums[row] += a(row) * b, for one pair of depths and two vectors of columns.
template <int Rows, class Inputs>
EPKIT_INLINE void add_word_step(IntVec (&sums)[Rows][2], Inputs a, const WordVec (&b)[2]) {
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const IntVec inputs[] = {splat_bytes(a(row)), splat_bytes(a(row))};
    add_word_dots(sums[row], inputs, b);
  }
}

}  // namespace
}  // namespace epkit::simd
