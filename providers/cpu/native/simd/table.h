// The hot loops, as a table of functions that is built once per instruction set.
//
// These functions check nothing and choose nothing: the kernels that call them validate shapes,
// block for the caches and spread the work over threads. None reads or writes past its ranges.
#pragma once

#include <cstdint>

namespace epkit::simd {

// A function of one float, with up to two parameters.
struct Activation {
  enum class Kind {
    kNone,
    kClip,         // To [alpha, beta]; NaN stays NaN. Relu is the clip to [0, infinity].
    kLeakyRelu,    // alpha * x below zero
    kHardSigmoid,  // alpha * x + beta, clipped to [0, 1]
    kHardSwish,
    kSigmoid,
    kSwish,  // x * sigmoid(alpha * x)
    kTanh,
    kGelu,
    kGeluTanh,
    kErf,
    kExp,
    kSqrt,
  };

  Kind kind = Kind::kNone;
  float alpha = 0;
  float beta = 0;
};

enum class Arithmetic { kAdd, kSub, kMul, kDiv };

enum class Elementary { kSin, kCos, kAtan, kLog, kSoftplus, kMish, kFloor, kCeil, kRound };

enum class RowFold { kSum, kSumOfMagnitudes, kSumOfSquares, kMax, kMin };

// slope * x above zero, and depth * (e^(rate * x) - 1) below. The rate is positive.
struct ExponentialUnit {
  float slope, depth, rate;
};

enum class StoredFormat { kFloat32, kBfloat16, kFloat16 };

struct StoredView {
  const void* data;
  StoredFormat format;
};

// Rows that are not in one piece: after `first` elements, and then after every `each`, a row goes
// on `skip` elements further along.
struct Gaps {
  int64_t first = INT64_MAX, each = 0, skip = 0;
};

// C = activation(A * B * scale + bias + residual), for any number of rows and one panel of columns.
struct GemmBlock {
  int64_t rows, columns, depth;
  const float* a;
  int64_t a_stride;
  Gaps a_gaps;
  const void* b;  // `depth` rows, each of `columns` rounded up to whole vectors.
  float* c;
  int64_t c_stride;
  bool accumulate;    // Add to C, in place of the bias.
  const float* bias;  // May be null, as may `residual`, which is laid out like C.
  const float* residual;
  Activation activation;
  const void* upcoming;  // The next panel, to be fetched from memory meanwhile.
  int64_t upcoming_bytes;
  const float* scale = nullptr;  // One per column.
};

// A core reads memory faster in this many streams than in one.
constexpr int kPanelsAtOnce = 4;

// A matrix, and `count` vectors that it takes from x to y.
struct FewVectors {
  const float* matrix;
  int64_t stride, rows, columns;
  int64_t count;
  const float* x;
  int64_t x_stride;
  float* y;
  int64_t y_stride;
};

// Neighbouring output pixels of a channels-last sliding window that have the same taps.
struct WindowRow {
  int64_t pixels, channels;
  int64_t taps;
  const float* const* inputs;             // Per tap, its first pixel.
  int64_t input_step;                     // From one output pixel's input to the next one's.
  const float* const* weights = nullptr;  // Per tap, one for each channel. Not for pooling.
  const float* bias = nullptr;
  const float* residual = nullptr;  // Laid out like the output.
  Activation activation = {};
  float* output;
};

// Neighbouring output pixels of a channels-last depthwise convolution. Their windows may reach past
// the ends of the input's rows, by up to half their width.
struct DepthwiseRow {
  int64_t pixels, channels;
  int64_t lines;                // The rows of the kernel that lie inside the image.
  const float* const* inputs;   // Per line, the start of its row of the image.
  const float* const* weights;  // Per line, as [tap, channel].
  int64_t input_pixels;         // In a row of the image.
  int64_t origin;               // Where in that row the first window begins.
  const float* bias;
  const float* residual;
  Activation activation;
  float* output;
};

using DepthwiseLoop = void (*)(const DepthwiseRow& row);

// The next rows of scores, for a softmax down each column. The matrices are dense, and `columns` is
// a whole number of vectors.
struct ColumnSoftmax {
  float* scores;  // Become e^(score - peak).
  int64_t rows, columns;
  float* peaks;   // Each column's largest score so far. They start as the lowest finite float.
  float* totals;  // Each column's sum of terms so far.
  float* sums;    // Weighted by the earlier terms, and so rescaled when a peak rises.
  int64_t sum_rows;
};

struct QuantizedTable;
// The way back from Winograd's points to a tile of output pixels.
struct WinogradOutput {
  const float* points;  // Each a vector of `channels`, `stride` after the one before.
  int64_t stride, channels;
  const int64_t* offsets;  // Per pixel, into `y` and `residual`; negative to skip it.
  float* y;
  const float* bias;
  const float* residual;
  Activation activation;
};

struct WinogradTransforms {
  // From a square of places, each a vector of `channels`, to points that lie `stride` apart. Gives
  // the largest magnitude that it read, or NaN if there is one.
  using Forward = float (*)(const float* const* places, int64_t channels, float* points,
                            int64_t stride);
  Forward weights, input;
  void (*output)(const WinogradOutput& tile);
};

struct Table {
  const char* name;
  int64_t lanes;        // Floats per vector.
  int64_t panel_width;  // The most columns of a GemmBlock.
  int64_t tile_rows;    // A GemmBlock is fastest with a multiple of this many rows.
  const QuantizedTable* quantized;

  // Outputs may be the same memory as inputs, except where a function moves elements around.
  void (*activate)(const Activation& activation, const float* x, float* y, int64_t count);
  void (*elementary)(Elementary function, const float* x, float* y, int64_t count);
  void (*exponential_unit)(const ExponentialUnit& unit, const float* x, float* y, int64_t count);
  void (*from_float16)(const uint16_t* x, float* y, int64_t count);
  void (*to_float16)(const float* x, uint16_t* y, int64_t count);
  void (*read_stored)(StoredView x, float* y, int64_t count);
  // An operand's step is 1, or 0 to repeat one element.
  void (*arithmetic)(Arithmetic operation, const float* a, int64_t a_step, const float* b,
                     int64_t b_step, float* y, int64_t count);
  // y = kept * y + added * x
  void (*blend)(float kept, float* y, float added, const float* x, int64_t count);
  float (*sum)(const float* x, int64_t count);
  double (*fold)(RowFold kind, const float* x, int64_t count);
  // NaN if there is one.
  float (*largest_magnitude)(const float* x, int64_t count);
  // y = softmax(scale * x + mask), with `mask` optional. Gives the largest logit, which is
  // -infinity only if all are.
  float (*softmax)(const float* x, float scale, const float* mask, float* y, int64_t count);
  // Gives the mean, or zero without `centered`, and the mean square distance from it.
  void (*moments)(const float* x, int64_t count, bool centered, float* mean, float* variance);
  // y = (x - mean) * factor * scale + bias, with `scale` and `bias` optional.
  void (*normalize)(const float* x, float mean, float factor, const float* scale, const float* bias,
                    float* y, int64_t count);
  // For rows so short that a call of memcpy each would dominate.
  void (*copy_rows)(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
                    int64_t columns);
  // y[column][row] = x[row][column], for any 4-byte elements.
  void (*transpose)(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
                    int64_t columns);
  void (*gemm)(const GemmBlock& block);
  // For a B in 16 bits, of a whole `panel_width`. Each tile of rows widens it again.
  void (*gemm_narrow)(const GemmBlock& block, StoredFormat format);
  // For a matrix that is read too few times to be worth packing: y = M x, and y = x M.
  void (*matrix_times_vector)(const float* matrix, int64_t stride, int64_t rows, int64_t columns,
                              const float* x, float* y);
  void (*vector_times_matrix)(const float* matrix, int64_t stride, int64_t rows, int64_t columns,
                              const float* x, float* y);
  void (*matrix_times_vectors)(const FewVectors& job);
  void (*vectors_times_matrix)(const FewVectors& job);
  void (*depthwise)(const WindowRow& row);
  void (*max_pool)(const WindowRow& row);
  WinogradTransforms winograd2, winograd4;  // By the side of an output tile.
  WinogradTransforms winograd_line;         // For tiles of 4 outputs in a line, from 6 places.
  // Null unless there is a loop for a kernel of this width and stride.
  DepthwiseLoop (*depthwise_row)(int64_t width, int64_t stride);
  void (*softmax_columns)(const ColumnSoftmax& job);
  // Up to kPanelsAtOnce blocks, each of a whole `panel_width`. They share a single row of A, which
  // has no gaps. A result does not depend on how many others there are.
  void (*gemm_row)(const GemmBlock* blocks, int64_t count, StoredFormat format);
};

// The name of the table that a build for an instruction set defines.
#define EPKIT_TABLE_(isa) isa##_table
#define EPKIT_TABLE(isa) EPKIT_TABLE_(isa)

// The table for this machine.
const Table& table();

}  // namespace epkit::simd
