// Between floats, bytes and the sums of integer products.
#pragma once

#include "simd/functions.h"
#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

// Ties go to even before the zero point is added. NaN becomes the lowest value.
class Rounder {
 public:
  explicit Rounder(ByteRounding rounding)
      : rounding_(rounding),
        low_(splat(rounding.low - rounding.zero)),
        high_(splat(rounding.high - rounding.zero)) {}

  // Fills `y` with the bytes of real(offset, lanes).
  template <class Real>
  EPKIT_INLINE void store(uint8_t* y, int64_t count, Real real) const {
    int64_t done = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    // Packing saturates, and narrows four vectors at once. It works on uint8.
    const uint8_t flip = rounding_.low < 0 ? kSignFlip : 0;
    const __m256i zero = _mm256_set1_epi16(rounding_.zero + flip);
    const __m256i low = _mm256_set1_epi8(rounding_.low + flip);
    const auto rounded = [&](int64_t at) EPKIT_INLINE_LAMBDA {
      return _mm256_cvtps_epi32(_mm256_min_ps(high_, real(at, kLanes)));
    };
    const auto words = [&](int64_t at) EPKIT_INLINE_LAMBDA {
      return _mm256_adds_epi16(_mm256_packs_epi32(rounded(at), rounded(at + kLanes)), zero);
    };
    for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
      const __m256i bytes =
          _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words(done), words(done + 2 * kLanes)),
                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
      store_as(y + done, _mm256_max_epu8(bytes, low) ^ _mm256_set1_epi8(flip));
    }
#endif
    for_each_vector(count - done, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
      const Vec x = real(done + at, lanes);
      const Vec clipped = at_most(x > low_ ? x : low_, high_);
      store_bytes(y + done + at, bits(clipped + kRoundingShift) + rounding_.zero, lanes);
    });
  }

 private:
  ByteRounding rounding_;
  Vec low_, high_;
};

EPKIT_INLINE Vec load_real(const ByteSource& source, int64_t at, int64_t count) {
  return to_floats((load_bytes(source.data + at, count) ^ source.flip) - source.zero) *
         source.scale;
}

void extend_range(const float* x, int64_t count, float* low, float* high) {
  constexpr int kChains = 4;
  Vec lows[kChains], highs[kChains];
  EPKIT_UNROLL
  for (int chain = 0; chain < kChains; ++chain) {
    lows[chain] = splat(*low);
    highs[chain] = splat(*high);
  }
  int64_t at = 0;
  for (; at + kChains * kLanes <= count; at += kChains * kLanes) {
    EPKIT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Vec values = load(x + at + chain * kLanes);
      lows[chain] = at_most(lows[chain], values);
      highs[chain] = at_least(highs[chain], values);
    }
  }
  *low = fold_lanes(at_most(at_most(lows[0], lows[1]), at_most(lows[2], lows[3])), at_most);
  *high = max_of_lanes(at_least(at_least(highs[0], highs[1]), at_least(highs[2], highs[3])));
  for (; at < count; ++at) {
    *low = x[at] < *low ? x[at] : *low;
    *high = x[at] > *high ? x[at] : *high;
  }
}

void quantize(const float* x, float scale, ByteRounding rounding, uint8_t* y, int64_t count) {
  Rounder(rounding).store(y, count, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    return load(x + at, lanes) / scale;
  });
}

void dequantize(ByteSource x, float* y, int64_t count) {
  for_each_vector(count, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    store(y + at, load_real(x, at, lanes), lanes);
  });
}

void add_bytes(ByteSource a, ByteSource b, ByteRounding rounding, uint8_t* y, int64_t count) {
  Rounder(rounding).store(y, count, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    return load_real(a, at, lanes) + load_real(b, at, lanes);
  });
}

void integer_finish(const IntegerFinish& given) {
  const IntegerFinish finish = given;  // A copy, which the stores cannot alias.
  const Rounder rounder(finish.rounding);
  for (int64_t row = 0; row < finish.rows; ++row) {
    const int32_t* const sums = finish.sums + row * finish.sums_stride;
    const auto sum = [&](int64_t at) EPKIT_INLINE_LAMBDA {
      return load_as(sums + at) + load_as(finish.offsets + at);
    };
    const auto real = [&](int64_t at, int64_t) EPKIT_INLINE_LAMBDA {
      return to_floats(sum(at)) * load(finish.scales + at) + load(finish.bias + at);
    };
    const int64_t first = row * finish.y_stride;
    if (finish.kind == IntegerFinish::Kind::kByte) {
      uint8_t* const y = static_cast<uint8_t*>(finish.y) + first;
      rounder.store(y, finish.columns, real);
      continue;
    }
    float* const y = static_cast<float*>(finish.y) + first;
    const auto fill = [&](auto element) EPKIT_INLINE_LAMBDA {
      for_each_vector(finish.columns, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
        store(y + at, element(at, lanes), lanes);
      });
    };
    if (finish.kind == IntegerFinish::Kind::kInt32) {
      fill([&](int64_t at, int64_t) { return from_bits(sum(at)); });
    } else if (finish.residual) {
      fill([&](int64_t at, int64_t lanes) {
        return real(at, lanes) + load(finish.residual + first + at, lanes);
      });
    } else {
      fill(real);
    }
    if (finish.activation.kind != Activation::Kind::kNone) {
      table().activate(finish.activation, y, y, finish.columns);
    }
  }
}

}  // namespace
}  // namespace epkit::simd
