// A softmax down the columns of a matrix that arrives a block of rows at a time.
#pragma once

#include "simd/functions.h"

namespace epkit::simd {
namespace {

// e^x for x <= 0, and zero below -88. The relative error is 3e-7 near zero.
EPKIT_INLINE Vec softmax_term(Vec x) {
  const auto [mantissa, power] = exp2_parts(at_least(x, splat(-88)), kLog2OfE);
  return mantissa * power;
}

inline void softmax_columns(const ColumnSoftmax& given) {
  constexpr int kChains = 4;
  const ColumnSoftmax job = given;  // A copy, which the stores cannot alias.
  const int64_t width = job.columns, end = job.rows * width;
  for (int64_t column = 0; column < width; column += kLanes) {
    float* const scores = job.scores + column;
    const Vec old_peak = load(job.peaks + column);
    Vec peaks[kChains] = {old_peak, old_peak, old_peak, old_peak};
    int64_t at = 0;
    for (; at + kChains * width <= end; at += kChains * width) {
      EPKIT_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        peaks[chain] = at_least(peaks[chain], load(scores + at + chain * width));
      }
    }
    Vec peak = at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3]));
    for (; at < end; at += width) {
      peak = at_least(peak, load(scores + at));
    }

    Vec total = {};
    for (at = 0; at < end; at += width) {
      const Vec term = softmax_term(load(scores + at) - peak);
      store(scores + at, term);
      total += term;
    }

    const Vec decay = softmax_term(old_peak - peak);
    store(job.peaks + column, peak);
    store(job.totals + column, load(job.totals + column) * decay + total);
    for (at = column; at < job.sum_rows * width; at += width) {
      store(job.sums + at, load(job.sums + at) * decay);
    }
  }
}

}  // namespace
}  // namespace epkit::simd
