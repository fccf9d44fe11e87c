// What the filters that use Winograd's method share.
#pragma once

#include <cfloat>

#include "kernels/convolution/filter.h"
#include "kernels/primitives/scalar.h"

namespace epkit::winograd {

// With this many rows, a product's arithmetic outweighs the time to read its weights.
constexpr int64_t kMinBlockTiles = 24;
// A block's transformed inputs and outputs should stay in the second-level cache.
constexpr int64_t kBlockFloats = 96 << 10;

// The transformed tiles of a block: for each point, a matrix with a row per tile.
struct Points {
  // Keeps the points of a tile from competing for one cache set.
  static constexpr int64_t kSkew = 16;

  Points(Worker& worker, int64_t points, int64_t tiles, int64_t channels)
      : channels(channels),
        stride(round_up(tiles * channels, 2 * kSkew) + kSkew),
        floats(worker.scratch<float>(points * stride)) {}

  float* at(int64_t point, int64_t tile) const { return &floats[point * stride + tile * channels]; }

  int64_t channels, stride;
  Scratch<float> floats;
};

// Whether a tile must be left to the direct method. `largest` is its largest magnitude, and each of
// its windows holds one of at least `least`. `gain` bounds the sum of one tap's weights.
inline bool is_uneven(float largest, float least, float gain) {
  // Rounding errors scale with a tile's largest pixel. It may be up to this many times the largest
  // pixel of any one window, which leaves each result about four correct digits.
  constexpr float kMaxContrast = 64;
  // The transforms make no sum larger than this many times the products that it is made of.
  constexpr float kMaxGrowth = 1 << 14;
  const bool stays_finite = largest * greater_of(gain, 1.0f) < FLT_MAX / kMaxGrowth;
  return !stays_finite || largest > kMaxContrast * least;
}

// For one group and one or two axes, the last of which has at least 3 taps and no stride. Or for a
// single column of at least 3 taps, with no stride and no padding at the sides.
std::unique_ptr<Filter> make_line_winograd_filter(const FilterShape& shape, const float* weights,
                                                  const float* scale);

}  // namespace epkit::winograd
