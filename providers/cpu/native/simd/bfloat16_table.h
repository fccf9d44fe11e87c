// The hot loops of products in bfloat16. They are built for the processors that have instructions
// for them, and go with the Table of that processor: they have its lanes and its panel width.
//
// Two bfloat16 make a word, which is moved as a float is. So the code that gathers rows and blocks
// for the caches sees a product of half the depth.
#pragma once

#include "simd/table.h"

namespace epkit::simd {

struct Bfloat16Table {
  // One instruction takes this many neighbours along the depth, which is padded with zeros to a
  // multiple of it. In a panel of B, they lie together for each column.
  int64_t group;

  // Rounds rows of A to nearest, and pads them. `y_stride` counts words.
  void (*round_rows)(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
                     int64_t columns);
  // Rounds at most `panel_width` columns of B into a panel, and pads it both ways.
  void (*pack_panel)(const float* x, int64_t x_stride, float* panel, int64_t depth,
                     int64_t columns);
  // A, B and the depth are in words. The sums are float.
  void (*gemm)(const GemmBlock& block);
  // As Table's. Null where the instruction takes two rows at once.
  void (*gemm_row)(const GemmBlock* blocks, int64_t count);
};

// The loops that go with `table()` on this processor, or null.
const Bfloat16Table* bfloat16_table();

}  // namespace epkit::simd
