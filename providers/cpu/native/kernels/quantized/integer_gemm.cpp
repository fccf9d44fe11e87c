#include "kernels/quantized/integer_gemm.h"

namespace epkit {
namespace {

// A block of A stays in the second-level cache while the panels of B stream past.
constexpr int64_t kBlockBytes = 192 << 10;
constexpr int64_t kMinBlockRows = 48;
constexpr int64_t kMaxBlockRows = 132;
// Up to this depth, much of the time goes into the results. Their sums are then kept in the
// first-level cache, by finishing fewer rows at a time.
constexpr int64_t kShallowDepth = 256;
constexpr int64_t kShallowRows = 36;
// Fewer cost each thread less to read than the rows of A that another core has written.
constexpr int64_t kMaxSharedWeights = 800 << 10;
constexpr double kWorkPerProduct = 1.0 / 16;
constexpr int64_t kTasksPerThread = 4;

simd::IntegerBlock block_of(const IntegerRows& a, int64_t row, int64_t rows) {
  simd::IntegerBlock block = {};
  block.form = a.form;
  block.rows = rows;
  block.a = a.data;
  block.row_offsets = a.row_offsets + row;
  block.segment_offsets = a.segment_offsets;
  return block;
}

}  // namespace

Scratch<int32_t> row_sums_for(Worker& worker, const IntegerRows& a, const IntegerWeights& b) {
  if (!b.needs_row_sums() || b.columns() == 0) {
    return {};
  }
  Scratch<int32_t> sums = worker.scratch<int32_t>(a.count);
  worker.parallel_ranges(a.count, b.depth() / 8.0, [&](int64_t begin, int64_t end) {
    simd::IntegerBlock block = block_of(a, begin, end - begin);
    b.select_panel(0, block);
    simd::quantized_table().sum_rows(block, &sums[begin]);
  });
  return sums;
}

void multiply_strip(const IntegerRows& a, const Scratch<int32_t>& row_sums, int64_t row,
                    int64_t rows, const IntegerWeights& b, int64_t column, int32_t* sums) {
  const simd::QuantizedTable& table = simd::quantized_table();
  const int64_t columns = std::min(kStripColumns, b.columns() - column);
  simd::IntegerBlock block = block_of(a, row, rows);
  block.row_sums = row_sums.size() > 0 ? &row_sums[row] : nullptr;
  const auto select = [&](int64_t at) -> const simd::IntegerBlock& {
    b.select_panel(column + at, block);
    block.sums = sums + at;
    return block;
  };
  for (int64_t at = 0; at < columns; at += table.integer_panel_width) {
    table.integer_gemm(select(at));
  }
  if (a.outliers) {
    table.integer_outliers(select(0), *a.outliers, ceil_div(columns, table.integer_panel_width));
  }
}

void integer_gemm(Run& run, const IntegerRows& a, const IntegerWeights& b,
                  const IntegerResult& result, int64_t first_row, int64_t first_column) {
  // With few rows the time goes into reading B.
  const double products = std::max<double>(a.count, 4) * b.columns() * b.depth();
  const int threads = run.threads_for(products * kWorkPerProduct + 1.0 * a.count * b.columns());

  const int64_t tile = simd::quantized_table().integer_tile_rows;
  const int64_t tiles = ceil_div(a.count, tile);
  const int64_t strips = ceil_div(b.columns(), kStripColumns);
  const int64_t row_bytes = std::max<int64_t>(1, b.depth() * element_bytes(a.form));
  const int64_t max_rows = std::clamp(kBlockBytes / row_bytes, kMinBlockRows, kMaxBlockRows);
  int64_t row_blocks = ceil_div(tiles, max_rows / tile);
  // Splitting by rows has every thread read all of B; by columns, all of A.
  const bool is_b_cheap =
      b.depth() * b.columns() < kMaxSharedWeights && a.count >= kMinBlockRows * threads;
  const bool by_rows = is_b_cheap || 2 * a.count >= b.columns() || strips < threads;
  if (threads > 1 && by_rows) {
    const int64_t for_balance = ceil_div(threads * kTasksPerThread, strips);
    row_blocks = std::min(tiles, round_up(std::max(row_blocks, for_balance), threads));
  }

  const Scratch<int32_t> row_sums = row_sums_for(run, a, b);
  run.parallel(row_blocks * strips, threads, [&](int64_t task, Worker& worker) {
    const int64_t row_block = by_rows ? task / strips : task % row_blocks;
    const int64_t column = (by_rows ? task % strips : task / row_blocks) * kStripColumns;
    const int64_t columns = std::min(kStripColumns, b.columns() - column);
    const int64_t begin = tiles * row_block / row_blocks * tile;
    const int64_t end = std::min(a.count, tiles * (row_block + 1) / row_blocks * tile);
    const int64_t at_once = b.depth() <= kShallowDepth ? kShallowRows : end - begin;
    const Scratch<int32_t> sums = worker.scratch<int32_t>(at_once * kStripColumns);
    for (int64_t row = begin; row < end; row += at_once) {
      const int64_t rows = std::min(at_once, end - row);
      result.prefetch(first_row + row, rows, first_column + column, columns);
      multiply_strip(a, row_sums, row, rows, b, column, sums.data());
      result.write(sums.data(), kStripColumns, first_row + row, rows, first_column + column,
                   columns);
    }
  });
}

}  // namespace epkit
