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
#if defined(__AVX2__)
    const uint8_t flip = rounding_.low < 0 ? kSignFlip : 0;  // Packing gives uint8.
    const WordVec zero = WordVec{} + static_cast<int16_t>(rounding_.zero + flip);
    const ByteVec low = ByteVec{} + static_cast<uint8_t>(rounding_.low + flip);
    const auto words = [&](int64_t at) EPKIT_INLINE_LAMBDA {
      return zero + round_to_words(at_most(real(at, kLanes), high_),
                                   at_most(real(at + kLanes, kLanes), high_));
    };
    for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
      const ByteVec bytes = narrow_in_order(words(done), words(done + 2 * kLanes));
      store_as(y + done, (bytes > low ? bytes : low) ^ flip);
    }
#endif
    for_each_vector(count - done, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
      store_bytes(y + done + at, bits(shifted(real(done + at, lanes))) + rounding_.zero, lanes);
    });
  }

  // The byte of `x`, less its zero point.
  EPKIT_INLINE Vec steps(Vec x) const { return shifted(x) - kRoundingShift; }

 private:
  EPKIT_INLINE Vec shifted(Vec x) const {
    return at_most(x > low_ ? x : low_, high_) + kRoundingShift;
  }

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

template <IntegerFinish::Kind kKind>
[[gnu::noinline]] void finish_rows(const IntegerFinish& given) {
  using enum IntegerFinish::Kind;
  const IntegerFinish finish = given;  // A copy, which the stores cannot alias.
  const Rounder rounder(finish.rounding), sum_rounder(finish.sum_rounding);
  for (int64_t row = 0; row < finish.rows; ++row) {
    const int32_t* const sums = finish.sums + row * finish.sums_stride;
    const int64_t first = row * finish.y_stride;
    const auto sum = [&](int64_t at) EPKIT_INLINE_LAMBDA {
      return load_as(sums + at) + load_as(finish.offsets + at);
    };
    const auto real = [&](int64_t at, int64_t) EPKIT_INLINE_LAMBDA {
      return to_floats(sum(at)) * load(finish.scales + at) + load(finish.bias + at);
    };
    const auto store_floats = [&](auto element) EPKIT_INLINE_LAMBDA {
      for_each_vector(finish.columns, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
        store(static_cast<float*>(finish.y) + first + at, element(at, lanes), lanes);
      });
    };
    if constexpr (kKind == kByte) {
      rounder.store(static_cast<uint8_t*>(finish.y) + first, finish.columns, real);
    } else if constexpr (kKind == kSumOfBytes) {
      const auto total = [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
        return rounder.steps(real(at, lanes)) * finish.byte_scale +
               load_real(finish.addend, first + at, lanes);
      };
      sum_rounder.store(static_cast<uint8_t*>(finish.y) + first, finish.columns, total);
    } else if constexpr (kKind == kInt32) {
      store_floats([&](int64_t at, int64_t) { return from_bits(sum(at)); });
    } else if (finish.residual) {
      store_floats([&](int64_t at, int64_t lanes) {
        return real(at, lanes) + load(finish.residual + first + at, lanes);
      });
    } else {
      store_floats(real);
    }
  }
}

void integer_finish(const IntegerFinish& finish) {
  using enum IntegerFinish::Kind;
  const auto loop = finish.kind == kByte         ? finish_rows<kByte>
                    : finish.kind == kSumOfBytes ? finish_rows<kSumOfBytes>
                    : finish.kind == kInt32      ? finish_rows<kInt32>
                                                 : finish_rows<kFloat>;
  loop(finish);
  if (finish.activation.kind != Activation::Kind::kNone) {
    for (int64_t row = 0; row < finish.rows; ++row) {
      float* const y = static_cast<float*>(finish.y) + row * finish.y_stride;
      table().activate(finish.activation, y, y, finish.columns);
    }
  }
}

}  // namespace
}  // namespace epkit::simd
