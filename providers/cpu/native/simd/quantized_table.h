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

// How an integer product multiplies. Every form is exact. Summing products of bytes in 16 bits is
// fastest, but may only be done where one side is known to be small enough.
//
// B is a sequence of groups, each [column][4 depths]. A 16-bit sum takes two bytes of a column from
// each group of a step: the first two, or the last two.
enum class IntegerForm {
  // Both sides are widened to 16 bits. A step is one group, whose depths are in the order 0 2 1 3.
  kWords,
  // A step is two groups, with their depths in order. Neither the positive nor the negative weights
  // of a 16-bit sum add up to more than kMaxWeightSum.
  kSmallWeights,
  // B is as for kWords, and A has its bytes in that order too. A step is two groups, or four. The
  // inputs of a 16-bit sum add up to no more than kMaxInputSum.
  kSmallInputs,
  kTinyInputs,
  // Products of bytes go straight into 32 bits, so nothing need be small. A step is one group, with
  // its depths in order, and B has the table's `weight_lift` added.
  kDots,
};
constexpr int kMaxWeightSum = 128;  // Times 255 is below 2^15.
constexpr int kMaxInputSum = 256;   // Times -128 is -2^15.
constexpr int kGroupDepth = 4;
constexpr int kMaxStretchDepth = 256;
// Sums are kept in rows of this many, so that their results fill whole cache lines even as bytes.
constexpr int64_t kStripColumns = 64;
// Inputs are examined in chunks of kInputChunk, with an outlier flag for every kInputsPerFlag.
constexpr int kInputChunk = 32;
constexpr int kInputsPerFlag = 8;

// Whole steps that read consecutive elements of each row of A, from `start` within a segment.
struct IntegerStretch {
  int32_t segment, start, depth;
};

// The steps of A that are too large for their form. A keeps their low three bits.
struct Outliers {
  uint8_t* flags;      // Set for the first inputs of such a step. Needs slack at its end.
  uint8_t* high_bits;  // Laid out like A, and only written at those steps.
};

// sums = A * B, for any number of rows and one panel of columns.
struct IntegerBlock {
  IntegerForm form;
  int64_t rows;
  int64_t columns;   // The sums of the rest of the panel may be written too.
  const uint8_t* a;  // A segment of a row starts at a + row_offsets[i] + segment_offsets[j].
  const int64_t* row_offsets;
  const int64_t* segment_offsets;
  const IntegerStretch* stretches;
  int64_t stretch_count;
  const int8_t* b;          // The groups of the stretches, in turn.
  const int16_t* b_zeros;   // kWords and kDots: [column][2], to subtract from B.
  bool symmetric;           // Whether those are all zero.
  const int32_t* row_sums;  // kDots: what `sum_rows` gives. Null if there is nothing to subtract.
  int32_t* sums;            // [row][kStripColumns]
};

// A 3x3 convolution by Winograd's method, which takes a tile of 6x6 inputs to 36 points and those
// to 4x4 outputs. In integers it is exact, as long as no sum's magnitude reaches kMaxWinogradSum.
constexpr int kWinogradInputSide = 6;
constexpr int kWinogradOutputSide = 4;
constexpr int kWinogradPoints = kWinogradInputSide * kWinogradInputSide;
constexpr int kMaxWinogradChunk = 64;
constexpr int64_t kMaxWinogradSum = 1 << 25;

// The points of some tiles of inputs, as [chunk of channels][point][tile][channel].
struct WinogradInputs {
  int16_t* points;
  int64_t channels;  // Whole groups.
  int64_t tiles;
  int64_t pitch;  // How many tiles a point has room for.
};

// The sums of those tiles, for one panel of columns.
struct WinogradBlock {
  WinogradInputs inputs;
  int64_t columns;
  const int8_t* b;  // In the general form, with the channels of each of the nine taps in turn.
  const int16_t* b_zeros;
  int32_t* products;  // Room for [point][pitch][panel].
  int32_t* sums;      // [line of a tile][tile][pixel of the line][kStripColumns]
  int64_t line_stride;
};

// sums[pixel][channel] of a channels-last depthwise convolution over uint8. It takes the taps in
// pairs, and the channels in bands of four vectors.
struct IntegerDepthwise {
  int64_t pixels, channels, pairs;
  const uint8_t* x;  // Whole bands are read, so it needs slack at its end.
  const int64_t* pixel_offsets;
  const int64_t* tap_offsets;
  // [band][pair][vector][lane][tap]. Each 16 channels of a band give four to each vector in turn.
  const int16_t* weights;
  int32_t* sums;
  int64_t sums_stride;
};

// Turns sums into results: (sum + offset) * scale + bias, for each column's own three.
struct IntegerFinish {
  enum class Kind { kInt32, kFloat, kByte, kSumOfBytes };

  Kind kind;
  int64_t rows, columns;
  const int32_t* sums;  // These four are read in whole vectors.
  const int32_t* offsets;
  const float* scales;  // Not for kInt32, nor is the bias.
  const float* bias;
  const float* residual;  // kFloat: laid out like y, and added. May be null.
  Activation activation;  // kFloat
  ByteRounding rounding;  // kByte and kSumOfBytes
  // kSumOfBytes goes on as `add_bytes` would, with that byte and one of `addend`, which is laid out
  // like y and may be y.
  float byte_scale;
  ByteSource addend;
  ByteRounding sum_rounding;
  int64_t sums_stride;
  void* y;
  int64_t y_stride;
};

// One panel of a matrix of 2-, 4- or 8-bit weights that stand for scale * (weight - zero), where
// each column has a scale and a zero for every block of depths.
struct LowBitPanel {
  int64_t bits, block_size, blocks;
  const uint32_t* words;  // [word][column], and one more. Depths count up from the low bits.
  StoredView scales;      // [block][column]
  const float* zeros;     // [block][column], or null if all are 2^(bits - 1).
};

// A piece of a row that is rounded to int8, for a product with a LowBitPanel. It lies in one block.
struct RoundedStep {
  static constexpr int kDepth = 32;

  int8_t inputs[kDepth];  // From -127 up. For 4-bit weights, in the order 0 2 4 6 1 3 5 7 8 10...
  float scale;
  // What a zero point of 2^(bits - 1) takes from the product: that, times the scale and the sum.
  float offset;
};

struct QuantizedTable {
  int64_t integer_panel_width;
  int64_t integer_tile_rows;  // An IntegerBlock is fastest with a multiple of this many rows.
  IntegerForm general_form;   // The form for any operands: kDots where available, else kWords.
  bool has_byte_forms;        // Whether there are the forms that sum bytes in 16 bits.
  uint8_t weight_lift;        // 128 where kDots multiplies uint8 by uint8, else 0.
  int64_t low_bit_panel_width;

  void (*integer_gemm)(const IntegerBlock& block);
  // For kDots: the sum of the bytes that a product reads in each row of A.
  void (*sum_rows)(const IntegerBlock& block, int32_t* row_sums);
  // Adds the outliers' share to the sums of this panel and of those that follow it.
  void (*integer_outliers)(const IntegerBlock& block, const Outliers& outliers, int64_t panels);
  // Sets one tile's points. Each of its 36 places has the channels of a pixel, which stand for
  // (byte ^ flip) - zero. These two are null where the method does not pay.
  void (*winograd_input)(const uint8_t* const* places, uint8_t flip, uint8_t zero,
                         const WinogradInputs& inputs, int64_t tile);
  void (*winograd_gemm)(const WinogradBlock& block);
  void (*integer_depthwise)(const IntegerDepthwise& block);
  void (*integer_finish)(const IntegerFinish& finish);
  // y = x ^ flip, as words for kWords and as bytes for kSmallWeights and kDots.
  void (*integer_operand)(IntegerForm form, const uint8_t* x, uint8_t flip, uint8_t* y,
                          int64_t count);
  // The same for the forms with small inputs, in whole chunks. Gives the number of outliers.
  int64_t (*split_outliers)(IntegerForm form, const uint8_t* x, uint8_t flip, uint8_t* y,
                            const Outliers& outliers, int64_t count);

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
  // These two are for weights of 4 or 8 bits in blocks of whole steps. The baseline has neither.
  // Rounds a row to steps that lie `stride` apart, with zeros up to the end of the last block.
  void (*round_row)(const float* x, int64_t depth, int64_t block_size, int64_t bits,
                    RoundedStep* steps, int64_t stride);
  // y[row][column] = a * panel, where `a` is [step][row].
  void (*rounded_gemm)(const LowBitPanel& panel, const RoundedStep* a, int64_t rows, float* y,
                       int64_t y_stride);
  // Columns [first, first + count) as floats, in rows of `count`. Both are whole vectors.
  void (*low_bit_expand)(const LowBitPanel& panel, int64_t first, int64_t count, float* y);
};

inline const QuantizedTable& quantized_table() {
  return *table().quantized;
}

}  // namespace epkit::simd
