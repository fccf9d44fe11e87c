// The hot loops of quantized operators, built once per instruction set like those of table.h.
#pragma once

#include "simd/table.h"

namespace epkit::simd {

// What is added to an int8 to make it a uint8, by flipping its top bit. The loops see only uint8.
constexpr uint8_t kSignFlip = 0x80;

// Bytes that stand for scale * ((byte ^ flip) - zero).
struct ByteSource {
  const uint8_t* data;
  uint8_t flip;
  int32_t zero;
  float scale;
};

// From a real number to the byte of clip(round(number) + zero, low, high), signed or not.
struct ByteRounding {
  int32_t zero, low, high;
};

// How an integer product multiplies. Both forms are exact.
enum class IntegerForm {
  // A is widened to 16 bits, and so is B, as it is read. A step is 2 deep.
  kWords,
  // A stays in bytes, and four products at a time are summed in 16 bits. A step is 8 deep, and
  // suits only weights that cannot overflow such a sum: see kMaxQuadWeight.
  kBytes,
};
// In a step of kBytes, depths {0, 1, 4, 5} of a column form a quad, as do {2, 3, 6, 7}. Neither the
// positive nor the negative weights of a quad may add up to more than this: 255 * 128 < 2^15.
constexpr int kMaxQuadWeight = 128;

// Steps that read consecutive elements of each row of A, from `start` within one of its segments.
struct IntegerStretch {
  int32_t segment, start, steps;
};

// sums = A * B, for any number of rows and one panel of columns.
struct IntegerBlock {
  IntegerForm form;
  int64_t rows;
  const uint8_t* a;  // A segment of a row starts at a + row_offsets[i] + segment_offsets[j].
  const int64_t* row_offsets;
  const int64_t* segment_offsets;
  const IntegerStretch* stretches;
  int64_t stretch_count;
  const int8_t* b;         // Per step, [column][2] for kWords and [2][column][4] for kBytes.
  const int16_t* b_zeros;  // kWords: [column][2], to subtract from B.
  int16_t* widened;        // kWords: room for all of B.
  int32_t* sums;
  int64_t sums_stride;
};

// sums[pixel][channel] of a channels-last depthwise convolution over uint8.
struct IntegerDepthwise {
  int64_t pixels, channels, taps;
  const uint8_t* x;  // Whole vectors are read, so it needs slack at its end.
  const int64_t* pixel_offsets;
  const int64_t* tap_offsets;
  const int32_t* weights;  // [tap][weight_stride], each within 16 bits.
  int64_t weight_stride;
  int32_t* sums;
  int64_t sums_stride;
};

// Turns sums into results: (sum + offset) * scale + bias, for each column's own three.
struct IntegerFinish {
  enum class Kind { kInt32, kFloat, kByte };

  Kind kind;
  int64_t rows, columns;
  const int32_t* sums;  // These four are read in whole vectors.
  const int32_t* offsets;
  const float* scales;    // Not for kInt32, nor is the bias.
  const float* bias;      // May be null.
  const float* residual;  // kFloat: laid out like y, and added. May be null.
  Activation activation;  // kFloat
  ByteRounding rounding;  // kByte
  int64_t sums_stride;
  void* y;
  int64_t y_stride;
};

// One panel of a matrix of 2-, 4- or 8-bit weights that stand for scale * (weight - zero), where
// each column has a scale and a zero for every block of depths.
struct LowBitPanel {
  int64_t bits, block_size, blocks;
  const uint32_t* words;  // [word][column], and one more. Depths count up from the low bits.
  const float* scales;    // [block][column]
  const float* zeros;     // [block][column], or null if all are 2^(bits - 1).
};

constexpr int kMaxLowBitPanelWidth = 64;

struct QuantizedTable {
  int64_t integer_panel_width;
  int64_t integer_tile_rows;  // An IntegerBlock is fastest with a multiple of this many rows.
  bool has_byte_form;
  int64_t low_bit_panel_width;

  void (*integer_gemm)(const IntegerBlock& block);
  void (*integer_depthwise)(const IntegerDepthwise& block);
  void (*integer_finish)(const IntegerFinish& finish);
  // y = x ^ flip, as the elements that `form` reads.
  void (*integer_operand)(IntegerForm form, const uint8_t* x, uint8_t flip, uint8_t* y,
                          int64_t count);

  // Widens [*low, *high] to cover x. NaNs are passed over.
  void (*extend_range)(const float* x, int64_t count, float* low, float* high);
  // y = x / scale, rounded.
  void (*quantize)(const float* x, float scale, ByteRounding rounding, uint8_t* y, int64_t count);
  void (*dequantize)(ByteSource x, float* y, int64_t count);
  // y = a + b, rounded.
  void (*add_bytes)(ByteSource a, ByteSource b, ByteRounding rounding, uint8_t* y, int64_t count);

  // y = a * panel, for one row. Depth k of `a` comes divided by 2^(k * bits % 16), which saves
  // shifting the weights, and `block_sums` holds the sum of each block before that division.
  void (*low_bit_gemv)(const LowBitPanel& panel, const float* a, const float* block_sums, float* y);
  // Columns [first, first + count) as floats, in rows of `count`. Both are whole vectors.
  void (*low_bit_expand)(const LowBitPanel& panel, int64_t first, int64_t count, float* y);
};

inline const QuantizedTable& quantized_table() {
  return *table().quantized;
}

}  // namespace epkit::simd
