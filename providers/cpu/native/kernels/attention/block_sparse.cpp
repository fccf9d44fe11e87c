#include "kernels/attention/block_sparse.h"

#include <cmath>

namespace epkit {
namespace {

// The additive mask that all queries of one block share in one layout.
void write_mask(const BlockLayouts& layouts, int64_t layout, int64_t block, std::span<float> mask) {
  const int64_t blocks = layouts.row_starts.dim(1) - 1, entries = layouts.columns.dim(1);
  require(block < blocks, "the sequence is longer than the layout's ", blocks, " blocks of ",
          layouts.block_size, " tokens");
  const int32_t* const starts = layouts.row_starts.data<int32_t>() + layout * (blocks + 1) + block;
  require(starts[0] >= 0 && starts[0] <= starts[1] && starts[1] <= entries,
          "block_row_indices must rise from 0 to at most ", entries);
  std::ranges::fill(mask, -INFINITY);
  for (int64_t entry = starts[0]; entry < starts[1]; ++entry) {
    const int64_t column = layouts.columns.data<int32_t>()[layout * entries + entry];
    require(column >= 0 && column < blocks, "block_col_indices has ", column, ", but there are ",
            blocks, " blocks");
    const int64_t first = std::min(column * layouts.block_size, std::ssize(mask));
    std::fill_n(mask.begin() + first, std::min(layouts.block_size, std::ssize(mask) - first), 0.0f);
  }
}

}  // namespace

void attend_to_blocks(Run& run, const AttentionProblem& problem, const BlockLayouts& layouts,
                      std::span<const Extent> extents) {
  const int64_t count = layouts.row_starts.dim(0), block_size = layouts.block_size;
  require(block_size > 0 && block_size <= INT32_MAX, "sparse_block_size is ", block_size);
  require(layouts.row_starts.rank() == 2 && layouts.columns.rank() == 2 && count > 0 &&
              layouts.columns.dim(0) == count && problem.heads % count == 0,
          "block_row_indices of ", layouts.row_starts.shape(), " and block_col_indices of ",
          layouts.columns.shape(), " do not fit ", problem.heads, " heads");
  const Scratch<float> masks = run.scratch<float>(checked_mul(problem.heads, problem.keys));
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    for (int64_t first = 0; first < problem.queries;) {
      const int64_t position = extents[batch].start + first, block = position / block_size;
      const int64_t block_end = (block + 1) * block_size;
      AttentionProblem part = problem;
      part.batch = 1;
      part.queries = std::min(problem.queries - first, block_end - position);
      part.keys = std::min(problem.keys, block_end);
      part.q.data = problem.q.row(batch, 0, first);
      part.k.data = problem.k.row(batch, 0, 0);
      part.v.data = problem.v.row(batch, 0, 0);
      part.output.data = problem.output.row(batch, 0, first);
      part.mask = {.data = masks.data(), .head_stride = part.keys};
      for (int64_t head = 0; head < problem.heads; ++head) {
        write_mask(layouts, head % count, block, masks.span().subspan(head * part.keys, part.keys));
      }
      const auto visible = [&](int64_t, int64_t query) {
        return (*problem.visible)(batch, first + query);
      };
      part.visible.emplace(visible);
      attend(run, part);
      first += part.queries;
    }
  }
}

}  // namespace epkit
