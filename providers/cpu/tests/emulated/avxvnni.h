// Lets the AVX-VNNI loops run on a processor that has only AVX2, for `make avx512`.
#pragma once

#include <immintrin.h>

#define __AVXVNNI__ 1

namespace emulated {
namespace {

// Each lane gains the four products of the uint8 in `a` with the int8 in `b`.
inline __m256i dpbusd_epi32(__m256i sum, __m256i a, __m256i b) {
  const __m256i even = _mm256_madd_epi16(__m256i(__v16hu(a) & 0xff), __m256i(__v16hi(b) << 8 >> 8));
  const __m256i odd = _mm256_madd_epi16(__m256i(__v16hu(a) >> 8), __m256i(__v16hi(b) >> 8));
  return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}

}  // namespace
}  // namespace emulated

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
