// Loops that reduce a row, or scale it by what they found.
#pragma once

#include "simd/functions.h"

namespace epkit::simd {
namespace {

// Sums term(offset, lanes) over a range. Blocks are added up in double, so long sums do not drift.
template <class Term>
EPKIT_INLINE double sum_terms(int64_t count, Term term) {
  constexpr int kChains = 4;
  constexpr int64_t kBlock = 16 * kChains * kLanes;
  double total = 0;
  for (int64_t block = 0; block < count; block += kBlock) {
    const int64_t end = least(count, block + kBlock);
    Vec sums[kChains] = {};
    int64_t at = block;
    for (; at + kChains * kLanes <= end; at += kChains * kLanes) {
      EPKIT_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        sums[chain] += term(at + chain * kLanes, kLanes);
      }
    }
    for (; at + kLanes <= end; at += kLanes) {
      sums[0] += term(at, kLanes);
    }
    if (at < end) {
      sums[1] += first_lanes(end - at) ? term(at, end - at) : Vec{};
    }
    total += sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

float sum(const float* x, int64_t count) {
  return sum_terms(count, [x](int64_t at, int64_t lanes) { return load(x + at, lanes); });
}

float softmax(const float* x, float scale, const float* mask, float* y, int64_t count) {
  Vec largest = splat(-kInfinity);
  for_each_vector(count, [&](int64_t at, int64_t lanes) {
    Vec logits = load(x + at, lanes) * scale;
    if (mask) {
      logits += load(mask + at, lanes);
    }
    store(y + at, logits, lanes);
    largest = at_least(largest, first_lanes(lanes) ? logits : largest);
  });
  float peak = max_of_lanes(largest);
  // The search passed over NaNs. A row of them must not look as if it were all masked.
  for (int64_t at = 0; at < count && peak == -kInfinity; ++at) {
    peak = y[at];
  }
  const double total = sum_terms(count, [=](int64_t at, int64_t lanes) {
    const Vec weights = exp_of_negative(load(y + at, lanes) - peak);
    store(y + at, weights, lanes);
    return weights;
  });
  const float factor = 1 / static_cast<float>(total);
  for_each_vector(count, [=](int64_t at, int64_t lanes) {
    store(y + at, load(y + at, lanes) * factor, lanes);
  });
  return peak;
}

// Two passes: the mean of squares less the squared mean cancels badly.
void moments(const float* x, int64_t count, bool centered, float* mean, float* variance) {
  const float center = centered ? sum(x, count) / count : 0;
  const double squares = sum_terms(count, [=](int64_t at, int64_t lanes) {
    const Vec distance = load(x + at, lanes) - center;
    return distance * distance;
  });
  *mean = center;
  *variance = static_cast<float>(squares / count);
}

void normalize(const float* x, float mean, float factor, const float* scale, const float* bias,
               float* y, int64_t count) {
  for_each_vector(count, [=](int64_t at, int64_t lanes) {
    Vec result = (load(x + at, lanes) - mean) * factor;
    if (scale) {
      result *= load(scale + at, lanes);
    }
    if (bias) {
      result += load(bias + at, lanes);
    }
    store(y + at, result, lanes);
  });
}

}  // namespace
}  // namespace epkit::simd
