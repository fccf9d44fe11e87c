// GroupQueryAttention's caches, which may have room to spare, slide with a window, or be quantized.
#pragma once

#include "kernels/attention/heads.h"

namespace epkit {

// One sequence of the batch in one call. Positions count from the first token that it ever had.
struct Extent {
  int64_t start;   // The position of the first query.
  int64_t cached;  // How many keys there were before the call.
  int64_t total;   // How many there are after it.
  int64_t stored;  // The same, with any padding that is stored too.
  int64_t origin;  // The position of the first row of the keys that attention is given.
};

// How a row of floats is stored: as it is, in 16 bits, or as signed integers of 8 or 4 bits times
// a scale.
class RowFormat {
 public:
  // As floats of this type.
  RowFormat(DType dtype, const HeadTensor& rows);
  // As integers. There is one scale, or one for each element of each head.
  RowFormat(Run& run, int64_t bits, const Tensor* scales, const HeadTensor& rows);

  DType dtype() const { return dtype_; }
  int64_t bytes() const { return size_ * bits_ / 8; }
  void encode(const float* x, int64_t head, std::byte* row) const;
  void decode(const std::byte* row, int64_t head, float* x) const;

 private:
  DType dtype_;
  int64_t bits_, size_;
  Scratch<float> scales_;
};

// How many tokens a cache holds, and which.
struct CacheLayout {
  int64_t capacity;
  int64_t window = 0;  // If positive, old tokens are evicted, but never the last `window`.

  // The position of row 0 once there are this many tokens. A full cache evicts all that it may at
  // once, so the rest moves only now and then.
  int64_t first_position(int64_t tokens) const {
    return window > 0 && tokens > capacity ? round_up(tokens - capacity, capacity - window + 1) : 0;
  }
};

// The keys or the values in one call: those from the past, and the fresh ones.
class Cache {
 public:
  // Fails unless all fit together.
  Cache(const Tensor* past, const HeadTensor& fresh, RowFormat format, const CacheLayout& layout,
        std::span<const Extent> extents);

  bool holds_floats() const { return format_.dtype() == DType::kFloat; }

  // `rows` rows from each sequence's origin on, as floats. Call it before `store`.
  Tensor gather(Run& run, int64_t rows) const;

  // Creates the present cache. In place, only the fresh rows and those that slide are written.
  Tensor store(Call& call, int output) const;

 private:
  Shape shape(int64_t rows) const;
  const std::byte* past_row(int64_t index, int64_t position) const;

  const Tensor* past_;
  HeadTensor fresh_;
  RowFormat format_;
  CacheLayout layout_;
  std::span<const Extent> extents_;
};

}  // namespace epkit
