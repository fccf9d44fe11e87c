// Between floats, bytes and the sums of integer products.
#pragma once

#include "simd/functions.h"
#include "simd/integer_vector.h"
#include "simd/quantized_table.h"

namespace epkit::simd {
namespace {

class Rounder {
 public:
  explicit Rounder(ByteRounding rounding)
      : low_(splat(rounding.low - rounding.zero)),
        high_(splat(rounding.high - rounding.zero)),
        zero_(IntVec{} + rounding.zero) {}

  // Ties go to even before the zero point is added. NaN becomes the lowest value.
  EPKIT_INLINE void store(uint8_t* target, Vec x, int64_t count) const {
    const Vec clipped = at_most(x > low_ ? x : low_, high_);
    store_bytes(target, bits(clipped + kRoundingShift) + zero_, count);
  }

 private:
  Vec low_, high_;
  IntVec zero_;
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
  const Rounder rounder(rounding);
  for_each_vector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    rounder.store(y + at, load(x + at, lanes) / scale, lanes);
  });
}

void dequantize(ByteSource x, float* y, int64_t count) {
  for_each_vector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    store(y + at, load_real(x, at, lanes), lanes);
  });
}

void add_bytes(ByteSource a, ByteSource b, ByteRounding rounding, uint8_t* y, int64_t count) {
  const Rounder rounder(rounding);
  for_each_vector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    rounder.store(y + at, load_real(a, at, lanes) + load_real(b, at, lanes), lanes);
  });
}

void integer_finish(const IntegerFinish& given) {
  const IntegerFinish finish = given;  // A copy, which the stores cannot alias.
  const auto for_each_sum = [&](auto write) __attribute__((always_inline)) {
    for (int64_t row = 0; row < finish.rows; ++row) {
      const int32_t* const sums = finish.sums + row * finish.sums_stride;
      for_each_vector(
          finish.columns, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
            const IntVec sum = load_as(sums + column) + load_as(finish.offsets + column);
            write(sum, column, row * finish.y_stride + column, lanes);
          });
    }
  };
  const auto real = [&](IntVec sum, int64_t column) __attribute__((always_inline)) {
    const Vec bias = finish.bias ? load(finish.bias + column) : Vec{};
    return to_floats(sum) * load(finish.scales + column) + bias;
  };
  float* const floats = static_cast<float*>(finish.y);
  switch (finish.kind) {
    case IntegerFinish::Kind::kInt32:
      return for_each_sum([&](IntVec sum, int64_t, int64_t at, int64_t lanes) {
        store(floats + at, from_bits(sum), lanes);
      });
    case IntegerFinish::Kind::kByte: {
      const Rounder rounder(finish.rounding);
      return for_each_sum([&](IntVec sum, int64_t column, int64_t at,
                              int64_t lanes) __attribute__((always_inline)) {
        rounder.store(static_cast<uint8_t*>(finish.y) + at, real(sum, column), lanes);
      });
    }
    case IntegerFinish::Kind::kFloat:
      for_each_sum([&](IntVec sum, int64_t column, int64_t at,
                       int64_t lanes) __attribute__((always_inline)) {
        const Vec y = real(sum, column);
        store(floats + at, finish.residual ? y + load(finish.residual + at, lanes) : y, lanes);
      });
      if (finish.activation.kind != Activation::Kind::kNone) {
        for (int64_t row = 0; row < finish.rows; ++row) {
          float* const y = floats + row * finish.y_stride;
          table().activate(finish.activation, y, y, finish.columns);
        }
      }
  }
}

}  // namespace
}  // namespace epkit::simd
