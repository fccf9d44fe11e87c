// Fused attention in float: softmax(scale * Q K' + mask) V, a block of queries at a time, so that
// the scores never leave the cache.
#pragma once

#include <optional>

#include "kernels/primitives/precision.h"
#include "runtime/run.h"

namespace epkit {

// A tensor seen as [batch, head, row, element], contiguous along the last. A stride may be zero.
struct Heads {
  float* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;

  float* row(int64_t batch, int64_t head, int64_t index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

struct KeyRange {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// The caller has checked that the views cover these sizes.
struct AttentionProblem {
  int64_t batch, heads;
  int64_t kv_heads;  // Divides `heads`; consecutive heads share a key and a value.
  int64_t queries, keys;
  int64_t head_size, value_size;
  Heads q, k, v, output;
  float scale;
  float softcap = 0;  // If positive, scaled scores become softcap * tanh(score / softcap).
  Heads mask = {};    // Optional, and added after the cap. Its rows are `keys` long.
  // The keys that (batch, query) may see: causal order, windows and lengths. Clamped to all keys.
  std::optional<FunctionRef<KeyRange(int64_t, int64_t)>> visible = {};
  // A query that is masked from every key gets zeros, where a plain softmax would give NaN.
  bool zero_when_masked = false;
  bool zero_nans = false;  // So does one whose weights are NaN for any other reason.
  // Per head, an extra score that joins the softmax but has no value.
  const float* sinks = nullptr;
  // Of the two products. With a few queries, reading the keys takes the time, and it is float32.
  Precision precision = {};
};

void attend(Run& run, const AttentionProblem& problem);

}  // namespace epkit
