// Matrix products: packing, cache blocking and threading around the SIMD tile.
#pragma once

#include <span>

#include "kernels/primitives/precision.h"
#include "kernels/primitives/stored_floats.h"
#include "runtime/run.h"
#include "simd/table.h"

namespace epkit {

// Any matrix in memory. Swapping the sizes and the strides transposes it.
template <class T>
struct Matrix {
  const T* data;
  int64_t rows, columns;
  int64_t row_stride, column_stride = 1;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// The right-hand side of a product, laid out in the order in which the tile reads it: blocks of
// rows, each cut into panels of columns. A view; the floats belong to someone else.
//
// For a product in bfloat16, two rows make a row of words. Otherwise a word is one element.
class PackedMatrix {
 public:
  // How many floats the packed form of such a matrix takes.
  static int64_t size(int64_t depth, int64_t columns,
                      const simd::Bfloat16Table* bfloat16 = nullptr);

  PackedMatrix() = default;
  PackedMatrix(std::span<float> storage, int64_t depth, int64_t columns,
               const simd::Bfloat16Table* bfloat16 = nullptr);

  void pack(const Matrix<float>& source, int64_t first_panel, int64_t last_panel) const;
  // Multiplies each column of floats by its factor.
  void fold_scale(const float* scale) const;

  // Writes the `depth` floats of one column.
  void read_column(int64_t column, float* y) const;

  // Views of a part, to multiply by. The columns are rounded up to whole panels.
  PackedMatrix first_rows(int64_t count) const;
  PackedMatrix first_columns(int64_t count) const;

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  int64_t words() const { return words_of(depth_, bfloat16_); }
  int64_t block_depth() const { return block_depth_; }  // In words.
  const simd::Bfloat16Table* bfloat16() const { return bfloat16_; }
  // The factors that a product must still apply to its columns, or null.
  const float* scale() const { return scale_; }
  int64_t panel_count() const;
  // The panel at `column`, of the block that starts at word `k` of each column.
  simd::StoredView panel(int64_t k, int64_t column) const {
    const int64_t depth = std::min(block_depth_, stored_depth_ - k);
    return advanced(data_, k * stored_columns_ + column * depth);
  }
  // The same, for a matrix that was given floats to pack into.
  float* panel_to_fill(int64_t k, int64_t column) const;
  simd::StoredView end() const { return advanced(data_, stored_depth_ * stored_columns_); }

 protected:
  void look_at(simd::StoredView data, int64_t depth, int64_t columns,
               const simd::Bfloat16Table* bfloat16, const float* scale = nullptr);

 private:
  static int64_t words_of(int64_t depth, const simd::Bfloat16Table* bfloat16) {
    return bfloat16 ? round_up(depth, bfloat16->group) / 2 : depth;
  }

  simd::StoredView data_ = {};
  const simd::Bfloat16Table* bfloat16_ = nullptr;
  const float* scale_ = nullptr;
  int64_t depth_ = 0, columns_ = 0;
  int64_t stored_depth_ = 0, stored_columns_ = 0;  // In words, and with their padding.
  int64_t block_depth_ = 1;
};

// A packed matrix that owns its memory, for constant weights.
class PackedWeights : public PackedMatrix {
 public:
  PackedWeights() = default;
  // Each column is multiplied by its `scale`, if there is one. A large matrix is kept in 16 bits if
  // that is exact.
  explicit PackedWeights(const Matrix<float>& source, const float* scale = nullptr,
                         Precision precision = {});

 private:
  StoredFloats storage_;
  packing::Array<float> unfolded_scale_;
};

// A packed matrix in scratch memory, for operands that change from run to run.
class PackedOperand : public PackedMatrix {
 public:
  PackedOperand(Worker& worker, const Matrix<float>& source, Precision precision = {});

 private:
  Scratch<float> storage_;
};

// Where the rows of the left-hand side come from.
class RowSource {
 public:
  struct Block {
    const float* data;
    int64_t stride;
    simd::Gaps gaps = {};
    Scratch<float> copy = {};  // Holds `data`, unless the rows are read where they lie.

    // Room for dense rows, which the caller fills through `copy`.
    static Block allocate(Worker& worker, int64_t rows, int64_t depth);
  };

  // Rows [row, row + rows) by columns [k, k + depth).
  virtual Block fetch(Worker& worker, int64_t row, int64_t rows, int64_t k,
                      int64_t depth) const = 0;
  // Whether `fetch` is likely to copy.
  virtual bool gathers() const = 0;

 protected:
  ~RowSource() = default;
};

class MatrixRows final : public RowSource {
 public:
  explicit MatrixRows(const Matrix<float>& matrix) : matrix_(matrix) {}

  Block fetch(Worker& worker, int64_t row, int64_t rows, int64_t k, int64_t depth) const override;
  bool gathers() const override { return matrix_.column_stride != 1; }

 private:
  Matrix<float> matrix_;
};

// C = activation(A * B + bias + residual)
struct GemmOutput {
  float* c;
  int64_t stride;
  const float* bias = nullptr;      // One per column.
  const float* residual = nullptr;  // Laid out like C, and may be C itself.
  simd::Activation activation = {};
  bool accumulate = false;  // Add what C holds, in place of a bias.

  // The part that starts at a row and a column.
  GemmOutput at(int64_t row, int64_t column) const {
    const int64_t offset = row * stride + column;
    return {c + offset,
            stride,
            bias ? bias + column : nullptr,
            residual ? residual + offset : nullptr,
            activation,
            accumulate};
  }
};

// Uses as many of the worker's threads as the product is worth.
void gemm(Worker& worker, const RowSource& a, int64_t rows, const PackedMatrix& b,
          const GemmOutput& out);
// The same, for rows that are in B's form already: for bfloat16, as words.
void gemm_of_words(Worker& worker, const RowSource& a, int64_t rows, const PackedMatrix& b,
                   const GemmOutput& out);

// C = A * B, or C += A * B, with B packed on the way. For float, double and 32- and 64-bit
// integers; only float is tuned.
template <class T>
void multiply(Worker& worker, const Matrix<T>& a, const Matrix<T>& b, T* c, int64_t c_stride,
              bool accumulate = false, Precision precision = {});

}  // namespace epkit
