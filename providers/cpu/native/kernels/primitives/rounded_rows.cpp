#include "kernels/primitives/rounded_rows.h"

namespace epkit {
namespace {

// Floats that have to be gathered are rounded while they are in the first-level cache.
constexpr int64_t kChunkFloats = 4 << 10;
constexpr int64_t kWordsPerLine = kAlignment / sizeof(float);

// Rows start at cache lines, and an odd number of them apart, so that they use all of its sets.
RowSource::Block allocate_rows(Worker& worker, int64_t rows, int64_t words) {
  const int64_t stride = (ceil_div(words, kWordsPerLine) | 1) * kWordsPerLine;
  return RowSource::Block::allocate(worker, rows, stride);
}

RowSource::Block without_gaps(Worker& worker, RowSource::Block block, int64_t rows, int64_t depth) {
  if (block.gaps.first >= depth) {
    return block;
  }
  RowSource::Block whole = RowSource::Block::allocate(worker, rows, depth);
  const float* x = block.data;
  for (int64_t k = 0, piece = block.gaps.first; k < depth; k += piece, piece = block.gaps.each) {
    simd::table().copy_rows(x, block.stride, &whole.copy[k], depth, rows,
                            std::min(piece, depth - k));
    x += piece + block.gaps.skip;
  }
  return whole;
}

}  // namespace

RowSource::Block RoundedRows::fetch(Worker& worker, int64_t row, int64_t rows, int64_t k,
                                    int64_t words) const {
  Block block = allocate_rows(worker, rows, words);
  round(worker, row, rows, k, words, block.copy.data(), block.stride);
  return block;
}

RowSource::Block RoundedRows::fetch_all(Worker& worker, int64_t rows, int64_t words) const {
  Block block = allocate_rows(worker, rows, words);
  const int threads = std::min<int64_t>(worker.threads_for(1.0 * rows * words), rows);
  worker.parallel(threads, threads, [&](int64_t band, Worker& helper) {
    const int64_t first = rows * band / threads, end = rows * (band + 1) / threads;
    round(helper, first, end - first, 0, words, &block.copy[first * block.stride], block.stride);
  });
  return block;
}

void RoundedRows::round(Worker& worker, int64_t row, int64_t rows, int64_t k, int64_t words,
                        float* y, int64_t stride) const {
  const int64_t depth = std::min(2 * words, depth_ - 2 * k);
  const int64_t chunk = floats_.gathers() ? std::max<int64_t>(kChunkFloats / depth, 16) : rows;
  for (int64_t done = 0; done < rows; done += chunk) {
    const int64_t count = std::min(chunk, rows - done);
    const Block x =
        without_gaps(worker, floats_.fetch(worker, row + done, count, 2 * k, depth), count, depth);
    loops_.round_rows(x.data, x.stride, y + done * stride, stride, count, depth);
  }
}

}  // namespace epkit
