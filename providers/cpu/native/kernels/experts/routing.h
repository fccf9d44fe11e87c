// Which experts each token goes to, and what their results weigh.
#pragma once

#include "runtime/kernel.h"

namespace epkit {

struct RoutingRule {
  explicit RoutingRule(const Setup& setup);

  int64_t choices;  // For each token.
  bool normalizes;  // The weights of a token's choices add up to one.
  bool sparse_mixer;
};

struct Route {
  int64_t expert, token;
  float weight;
};

// Sorted by expert, and then by token. `logits` are [token, expert], as are `weights`, which
// replace their softmax if they are given.
Scratch<Route> route(Run& run, const RoutingRule& rule, const Tensor& logits,
                     const Tensor* weights);

}  // namespace epkit
