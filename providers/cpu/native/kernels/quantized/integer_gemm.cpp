#include "kernels/quantized/integer_gemm.h"

namespace epkit {
namespace {

// A strip of results fills whole cache lines even as bytes.
constexpr int64_t kStripColumns = 64;
// A block of A stays in the second-level cache while the panels of B stream past.
constexpr int64_t kBlockBytes = 192 << 10;
constexpr int64_t kMinBlockRows = 48;
constexpr int64_t kMaxBlockRows = 132;
constexpr double kWorkPerProduct = 1.0 / 16;
constexpr int64_t kTasksPerThread = 4;

}  // namespace

void integer_gemm(Run& run, const IntegerRows& a, const IntegerWeights& b,
                  const IntegerResult& result, int64_t first_row, int64_t first_column) {
  const simd::QuantizedTable& table = simd::quantized_table();
  // With few rows the time goes into reading B.
  const double products = std::max<double>(a.count, 4) * b.columns() * b.depth();
  const int threads = run.threads_for(products * kWorkPerProduct + 1.0 * a.count * b.columns());

  const int64_t tile = table.integer_tile_rows;
  const int64_t tiles = ceil_div(a.count, tile);
  const int64_t strips = ceil_div(b.columns(), kStripColumns);
  const int64_t row_bytes = std::max<int64_t>(1, b.depth() * element_bytes(a.form));
  const int64_t max_rows = std::clamp(kBlockBytes / row_bytes, kMinBlockRows, kMaxBlockRows);
  int64_t row_blocks = ceil_div(tiles, max_rows / tile);
  // Splitting by rows has every thread read all of B; by columns, all of A.
  const bool by_rows = 2 * a.count >= b.columns() || strips < threads;
  if (threads > 1 && by_rows) {
    const int64_t for_balance = ceil_div(threads * kTasksPerThread, strips);
    row_blocks = std::min(tiles, round_up(std::max(row_blocks, for_balance), threads));
  }

  run.parallel(row_blocks * strips, threads, [&](int64_t task, Worker& worker) {
    const int64_t row_block = by_rows ? task / strips : task % row_blocks;
    const int64_t column = (by_rows ? task % strips : task / row_blocks) * kStripColumns;
    const int64_t columns = std::min(kStripColumns, b.columns() - column);
    const int64_t row = tiles * row_block / row_blocks * tile;
    simd::IntegerBlock block = {};
    block.rows = std::min(a.count, tiles * (row_block + 1) / row_blocks * tile) - row;
    const Scratch<int32_t> strip = worker.scratch<int32_t>(block.rows * kStripColumns);
    block.a = a.data;
    block.row_offsets = a.row_offsets + row;
    block.segment_offsets = a.segment_offsets;
    block.sums_stride = kStripColumns;
    const int64_t width = table.integer_panel_width;
    const auto select = [&](int64_t at) -> const simd::IntegerBlock& {
      b.select_panel((column + at) / width, block);
      block.form = a.form;
      block.sums = strip.data() + at;
      return block;
    };
    for (int64_t at = 0; at < columns; at += width) {
      table.integer_gemm(select(at));
    }
    if (a.outliers) {
      table.integer_outliers(select(0), *a.outliers, ceil_div(columns, width));
    }
    result.write(strip.data(), kStripColumns, first_row + row, block.rows, first_column + column,
                 columns);
  });
}

}  // namespace epkit
