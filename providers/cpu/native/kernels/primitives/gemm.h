// Matrix products: packing, cache blocking and threading around the SIMD tile.
#pragma once

#include "runtime/packing.h"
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
class PackedMatrix {
 public:
  // How many floats the packed form of such a matrix takes.
  static int64_t size(int64_t depth, int64_t columns);

  PackedMatrix() = default;
  PackedMatrix(float* storage, int64_t depth, int64_t columns);

  void pack(const Matrix<float>& source) const { pack(source, 0, panel_count()); }
  void pack(const Matrix<float>& source, int64_t first_panel, int64_t last_panel,
            const float* scale = nullptr) const;

  int64_t depth() const { return depth_; }
  int64_t columns() const { return columns_; }
  int64_t block_depth() const { return block_depth_; }
  int64_t panel_count() const;
  // The panel at `column`, of the block that starts at row `k`.
  float* panel(int64_t k, int64_t column) const;
  const float* end() const { return data_ + size(depth_, columns_); }

 private:
  float* data_ = nullptr;
  int64_t depth_ = 0;
  int64_t columns_ = 0;
  int64_t block_depth_ = 1;
};

// A packed matrix that owns its memory, for constant weights.
class PackedWeights : public PackedMatrix {
 public:
  PackedWeights() = default;
  // Each column is multiplied by its `scale`, if there is one.
  explicit PackedWeights(const Matrix<float>& source, const float* scale = nullptr);

 private:
  packing::Array<float> storage_;
};

// Where the rows of the left-hand side come from.
class RowSource {
 public:
  struct Block {
    const float* data;
    int64_t stride;
    simd::Gaps gaps = {};
  };

  // Rows [row, row + rows) by columns [k, k + depth): where they lie, or gathered into `scratch`,
  // which holds rows * depth floats.
  virtual Block fetch(int64_t row, int64_t rows, int64_t k, int64_t depth,
                      float* scratch) const = 0;
  // Whether `fetch` uses its scratch.
  virtual bool gathers() const = 0;

 protected:
  ~RowSource() = default;
};

class MatrixRows final : public RowSource {
 public:
  explicit MatrixRows(const Matrix<float>& matrix) : matrix_(matrix) {}

  Block fetch(int64_t row, int64_t rows, int64_t k, int64_t depth, float* scratch) const override;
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

// Uses as many threads as the product is worth.
void gemm(Run& run, const RowSource& a, int64_t rows, const PackedMatrix& b, const GemmOutput& out);

// On the calling thread alone, so it may be used inside a parallel task. `scratch` is needed only
// if `a` gathers, and then holds gemm_scratch_size(b) floats.
void gemm_serial(const RowSource& a, int64_t rows, const PackedMatrix& b, const GemmOutput& out,
                 float* scratch = nullptr);
int64_t gemm_scratch_size(const PackedMatrix& b);

// C = A * B, or C += A * B, with B packed on the way. For float, double and 32- and 64-bit
// integers; only float is tuned.
template <class T>
void multiply(Run& run, const Matrix<T>& a, const Matrix<T>& b, T* c, int64_t c_stride,
              bool accumulate = false);

}  // namespace epkit
