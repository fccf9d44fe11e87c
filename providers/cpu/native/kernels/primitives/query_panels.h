// Attention for many queries in float32, with a query in each lane of a vector.
//
// The scores are transposed: keys by a panel of queries. They are then a packed right-hand side as
// they stand, the softmax needs no sums across lanes, and a block of them fits the first-level
// cache however many keys there are.
#pragma once

#include "kernels/primitives/attention.h"

namespace epkit {

// Queries [first, end) of one head.
struct QueryRange {
  int64_t batch, head, first, end;
};

// The keys that a query sees, clamped to those that there are.
KeyRange visible_keys(const AttentionProblem& problem, int64_t batch, int64_t query);

// The least range that holds every key that these queries see.
KeyRange keys_seen_by(const AttentionProblem& problem, const QueryRange& queries);

// For a problem without softcap or sinks. Queries that have no ordinary softmax, because all their
// keys are masked or a number is not finite, are handed to `redo` with the rest of their panel.
void attend_in_panels(Worker& worker, const AttentionProblem& problem, const QueryRange& queries,
                      FunctionRef<void(const QueryRange&)> redo);

}  // namespace epkit
