// Attention that sees only some blocks of keys, as com.microsoft's SparseAttention does.
#pragma once

#include "kernels/attention/cache.h"

namespace epkit {

// For each block of queries, the blocks of keys that it sees, as compressed sparse rows. There are
// several layouts, which the heads take in turn.
struct BlockLayouts {
  const Tensor& row_starts;
  const Tensor& columns;
  int64_t block_size;
};

// The problem has `visible`, but no mask.
void attend_to_blocks(Run& run, const AttentionProblem& problem, const BlockLayouts& layouts,
                      std::span<const Extent> extents);

}  // namespace epkit
