// The instructions that add four products of bytes to each 32-bit lane. None of them saturates.
#pragma once

#include "simd/integer_vector.h"

namespace epkit::simd {
namespace {

#if EPKIT_DOTS
EPKIT_INLINE IntVec in_each_byte(uint8_t byte) {
  return IntVec{} + static_cast<int32_t>(0x01010101u * byte);
}

// Takes the bytes of each lane in the order 0 2 1 3.
EPKIT_INLINE IntVec middle_bytes_swapped() {
  return 0x03010200 + (lane_numbers() & 3) * 0x04040404;
}

#if defined(__aarch64__)

// Arm multiplies uint8 only by uint8, so 128 is added to an int8 weight by flipping its top bit.
constexpr uint8_t kWeightLift = 0x80;

EPKIT_INLINE IntVec arrange_weights(IntVec packed) {
  const uint8x16_t ordered = vqtbl1q_u8(uint8x16_t(packed), uint8x16_t(middle_bytes_swapped()));
  return IntVec(ordered) ^ in_each_byte(kWeightLift);
}

// Multiplies the same four uint8 by the arranged weights of every lane.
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

EPKIT_INLINE IntVec arrange_weights(IntVec packed) {
  return IntVec(_mm512_shuffle_epi8(__m512i(packed), __m512i(middle_bytes_swapped())));
}

EPKIT_INLINE IntVec vnni(IntVec sum, IntVec unsigned_bytes, IntVec signed_bytes) {
  sum = IntVec(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
  asm("" : "+v"(sum));  // Forces the addition here: GCC would delay it, and spill the factors.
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
#endif

}  // namespace
}  // namespace epkit::simd
