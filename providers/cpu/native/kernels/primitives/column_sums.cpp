#include "kernels/primitives/column_sums.h"

#include <array>

#include "simd/table.h"

namespace epkit {
namespace {

// Floats are added in float for this many rows, and those sums in double.
constexpr int64_t kBlockRows = 32;
// A task sums a piece of the rows in a band of the columns. Their sizes are fixed, so that the
// result does not depend on the number of threads.
constexpr int64_t kPieceRows = 8 * kBlockRows, kBandColumns = 256;
constexpr double kWorkPerElement = 0.25;

void sum_piece(const float* x, int64_t stride, int64_t rows, int64_t columns, double* totals) {
  std::array<float, kBlockRows> ones;
  ones.fill(1);
  std::fill_n(totals, columns, 0);
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    float sums[kBandColumns];
    simd::table().vector_times_matrix(x + row * stride, stride, std::min(kBlockRows, rows - row),
                                      columns, ones.data(), sums);
    std::transform(totals, totals + columns, sums, totals, std::plus());
  }
}

}  // namespace

void sum_columns(Worker& worker, const float* x, const AroundAxis& sizes, int64_t divisor,
                 float* y) {
  const int64_t length = sizes.length, inner = sizes.inner;
  const int64_t pieces = ceil_div(length, kPieceRows), bands = ceil_div(inner, kBandColumns);
  const Scratch<double> totals = worker.scratch<double>(sizes.outer * pieces * inner);
  const double work = kWorkPerElement * length / pieces * inner / bands;
  worker.parallel_ranges(sizes.outer * pieces * bands, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t piece = task / bands, column = task % bands * kBandColumns;
      const int64_t row = piece % pieces * kPieceRows;
      sum_piece(x + (piece / pieces * length + row) * inner + column, inner,
                std::min(kPieceRows, length - row), std::min(kBandColumns, inner - column),
                &totals[piece * inner + column]);
    }
  });
  worker.parallel_ranges(sizes.outer, 1.0 * pieces * inner, [&](int64_t begin, int64_t end) {
    for (int64_t outer = begin; outer < end; ++outer) {
      double* const first = &totals[outer * pieces * inner];
      for (int64_t piece = 1; piece < pieces; ++piece) {
        std::transform(first, first + inner, first + piece * inner, first, std::plus());
      }
      std::transform(first, first + inner, y + outer * inner,
                     [divisor](double total) { return static_cast<float>(total / divisor); });
    }
  });
}

}  // namespace epkit
