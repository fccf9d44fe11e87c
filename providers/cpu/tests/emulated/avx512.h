// Lets the AVX-512 loops run on a processor that has only AVX2, for `make avx512`. The compiler
// splits their 16-lane vectors by itself, and this stands in for the intrinsics that they name.
#pragma once

#include <immintrin.h>

#include <array>
#include <bit>
#include <cstdint>

#define __AVX512F__ 1
#define __AVX512VNNI__ 1

// Inline assembly needs its vectors in registers. Without FMA, all that is left of it is empty.
#undef __FMA__
#define asm(...)

namespace emulated {
namespace {

template <class Half>
struct Halves {
  Half low, high;
};

// As the same instruction of half the width does to each half.
#define EPKIT_BY_HALVES(instruction, a, b)                                                    \
  std::bit_cast<__m512i>(                                                                     \
      emulated::Halves<__v4di>{instruction(emulated::halves(a).low, emulated::halves(b).low), \
                               instruction(emulated::halves(a).high, emulated::halves(b).high)})

inline Halves<__v4di> halves(__m512i x) {
  return std::bit_cast<Halves<__v4di>>(x);
}

template <class Vector>
Vector keep_lanes(__mmask16 mask, Vector x) {
  for (int lane = 0; lane < 16; ++lane) {
    x[lane] = mask >> lane & 1 ? x[lane] : 0;
  }
  return x;
}

// Lanes outside the mask are not touched.
inline __m512 maskz_loadu_ps(__mmask16 mask, const float* source) {
  std::array<float, 16> lanes = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) {
      __builtin_memcpy(&lanes[lane], source + lane, sizeof(float));
    }
  }
  return std::bit_cast<__m512>(lanes);
}

inline void mask_storeu_ps(float* target, __mmask16 mask, __m512 x) {
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) {
      target[lane] = x[lane];
    }
  }
}

inline __m512i maskz_cvtepu8_epi32(__mmask16 mask, __m128i x) {
  return __m512i(keep_lanes(mask, __builtin_convertvector(__v16qu(x), __v16si)));
}

inline __m512i cvtepu8_epi16(__m256i x) {
  return __m512i(__builtin_convertvector(__v32qu(x), __v32hi));
}

inline __m512i maskz_cvtps_epi32(__mmask16 mask, __m512 x) {
  const auto [low, high] = std::bit_cast<Halves<__v8sf>>(x);
  const Halves<__v4di> whole = {_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high)};
  return __m512i(keep_lanes(mask, std::bit_cast<__v16si>(whole)));
}

// Two bits of `choice` pick each piece of four lanes: the first two from `a`, the others from `b`.
inline __m512i maskz_shuffle_i32x4(__mmask16 mask, __m512i a, __m512i b, int choice) {
  __v16si picked = {};
  for (int lane = 0; lane < 16; ++lane) {
    picked[lane] = __v16si(lane < 8 ? a : b)[(choice >> lane / 4 * 2 & 3) * 4 + lane % 4];
  }
  return __m512i(keep_lanes(mask, picked));
}

inline __m512 maskz_cvtph_ps(__mmask16 mask, __m256i x) {
  const auto [low, high] = std::bit_cast<Halves<__v2di>>(x);
  const Halves<__v8sf> wide = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)};
  return keep_lanes(mask, std::bit_cast<__v16sf>(wide));
}

template <int Rounding>
__m256i maskz_cvtps_ph(__mmask16 mask, __m512 x) {
  const auto [low, high] = std::bit_cast<Halves<__v8sf>>(keep_lanes(mask, __v16sf(x)));
  return _mm256_set_m128i(_mm256_cvtps_ph(high, Rounding), _mm256_cvtps_ph(low, Rounding));
}

// Each lane gains the four products of the uint8 in `a` with the int8 in `b`.
inline __m512i dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  __v16si total = __v16si(sum);
  for (int shift = 0; shift < 32; shift += 8) {
    total += (__v16si(a) >> shift & 0xff) * (__v16si(b) << (24 - shift) >> 24);
  }
  return __m512i(total);
}

// The bfloat16 instructions take subnormal numbers for zero, whatever the thread's mode is.
inline __m512 flushed(__m512 x) {
  const __v16si code = __v16si(x);
  return __m512((code & 0x7f800000) == 0 ? code & INT32_MIN : code);
}

inline __m512 flushed_multiply_add(__m512 a, __m512 b, __m512 sum) {
  const auto [x, y, z] = std::bit_cast<std::array<Halves<__v8sf>, 3>>(
      std::array<__v16sf, 3>{flushed(a), flushed(b), flushed(sum)});
  return flushed(std::bit_cast<__v16sf>(Halves<__v8sf>{_mm256_fmadd_ps(x.low, y.low, z.low),
                                                       _mm256_fmadd_ps(x.high, y.high, z.high)}));
}

// Each lane gains the product of its upper halves, and then that of its lower ones.
// Not inlined, because the unrolled tiles would take minutes to compile.
[[gnu::noinline]] inline __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum = flushed_multiply_add(__m512(__v16su(a) & 0xffff0000), __m512(__v16su(b) & 0xffff0000), sum);
  return flushed_multiply_add(__m512(__v16su(a) << 16), __m512(__v16su(b) << 16), sum);
}

// To nearest, with ties to even. A NaN becomes quiet.
inline __v16hu to_bfloat16(__m512 x) {
  const __v16su code = __v16su(flushed(x));
  const __v16su rounded = x != x ? code | 0x00400000 : code + 0x7fff + (code >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, __v16hu);
}

inline __m512bh cvtne2ps_pbh(__m512 high, __m512 low) {
  return std::bit_cast<__m512bh>(Halves<__v16hu>{to_bfloat16(low), to_bfloat16(high)});
}

}  // namespace
}  // namespace emulated

#undef _mm512_maskz_cvtps_ph  // A macro already, unless GCC is optimising.
#define _mm512_maskz_cvtps_ph(mask, x, rounding) emulated::maskz_cvtps_ph<rounding>(mask, x)
#define _mm512_maskz_cvtph_ps emulated::maskz_cvtph_ps
#define _mm512_maskz_cvtepu8_epi32 emulated::maskz_cvtepu8_epi32
#undef _mm512_maskz_shuffle_i32x4
#define _mm512_maskz_shuffle_i32x4 emulated::maskz_shuffle_i32x4
#define _mm512_maskz_cvtps_epi32 emulated::maskz_cvtps_epi32
#define _mm512_cvtepu8_epi16 emulated::cvtepu8_epi16
#define _mm512_maskz_loadu_ps emulated::maskz_loadu_ps
#define _mm512_mask_storeu_ps emulated::mask_storeu_ps
#define _mm512_dpbusd_epi32 emulated::dpbusd_epi32
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_madd_epi16(a, b) EPKIT_BY_HALVES(_mm256_madd_epi16, a, b)
#define _mm512_dpwssd_epi32(sum, a, b) __m512i(__v16su(sum) + __v16su(_mm512_madd_epi16(a, b)))
#define _mm512_maddubs_epi16(a, b) EPKIT_BY_HALVES(_mm256_maddubs_epi16, a, b)
#define _mm512_packs_epi32(a, b) EPKIT_BY_HALVES(_mm256_packs_epi32, a, b)
#define _mm512_packus_epi16(a, b) EPKIT_BY_HALVES(_mm256_packus_epi16, a, b)
#define _mm512_unpacklo_epi8(a, b) EPKIT_BY_HALVES(_mm256_unpacklo_epi8, a, b)
#define _mm512_unpackhi_epi8(a, b) EPKIT_BY_HALVES(_mm256_unpackhi_epi8, a, b)
#define _mm512_shuffle_epi8(a, b) EPKIT_BY_HALVES(_mm256_shuffle_epi8, a, b)
