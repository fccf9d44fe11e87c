// Linear attention: a recurrence over tokens, whose state is a matrix for each head of values.
#pragma once

#include "kernels/attention/heads.h"

namespace epkit {

// The attribute update_rule: which of the two gates there are.
struct UpdateRule {
  explicit UpdateRule(const Setup& setup);

  bool decays, corrects;
};

// A [batch, token, width] input that steers the update, if the rule has it.
struct Gate {
  const float* data = nullptr;
  int64_t width = 0;
};

// The caller has checked the sizes. The heads of y are a multiple of those of q and of v, and those
// of v a multiple of those of k.
struct Recurrence {
  HeadTensor q, k, v, y;
  Gate decay;  // Logarithms: one for each head, or for each element of each head's key.
  Gate beta;   // The rate of the delta rule: one for each head, or one for all.
  float scale;
  float* states = nullptr;  // After each token, if they are wanted.

  // Takes one head's state, of [key element, value element], through the rows [first, end).
  void run(Worker& worker, int64_t batch, int64_t head, int64_t first, int64_t end,
           float* state) const;
};

}  // namespace epkit
