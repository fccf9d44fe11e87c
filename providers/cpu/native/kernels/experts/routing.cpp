#include "kernels/experts/routing.h"

#include <cmath>
#include <numeric>

#include "simd/table.h"

namespace epkit {
namespace {

// The greatest logits first. Of equals the last wins, as in onnxruntime.
void choose(std::span<const float> logits, std::span<Route> routes) {
  int64_t count = 0;
  for (int64_t expert = 0; expert < std::ssize(logits); ++expert) {
    int64_t place = count;
    while (place > 0 && logits[expert] >= logits[routes[place - 1].expert]) {
      --place;
    }
    if (place < std::ssize(routes)) {
      count = std::min(count + 1, std::ssize(routes));
      std::shift_right(routes.begin() + place, routes.begin() + count, 1);
      routes[place].expert = expert;
    }
  }
}

// Phi-3.5-MoE's rule. Each choice is weighed by a softmax over itself and the logits that come
// close to it, without the earlier choices.
void weigh_sparsely(std::span<const float> logits, std::span<Route> routes) {
  constexpr float kCloseness = 0.02f;
  for (auto route = routes.begin(); route != routes.end(); ++route) {
    const float top = logits[route->expert];
    float sum = 0;
    for (int64_t expert = 0; expert < std::ssize(logits); ++expert) {
      const float gap = top - logits[expert];
      const bool is_far = gap / std::max(std::abs(logits[expert]), top) > kCloseness;
      const bool is_taken =
          std::ranges::find(routes.begin(), route, expert, &Route::expert) != route;
      sum += is_far || is_taken ? 0 : std::exp(-gap);
    }
    route->weight = 1 / sum;
  }
}

void normalize(std::span<Route> routes) {
  float sum = 0;
  for (const Route& route : routes) {
    sum += route.weight;
  }
  for (Route& route : routes) {
    route.weight = sum == 0 ? 0 : route.weight / sum;
  }
}

// A counting sort, which keeps the order of the tokens.
Scratch<Route> by_expert(Run& run, std::span<const Route> routes, int64_t experts) {
  const Scratch<int64_t> starts = run.scratch<int64_t>(experts);
  std::ranges::fill(starts.span(), 0);
  for (const Route& route : routes) {
    ++starts[route.expert];
  }
  std::exclusive_scan(starts.data(), starts.data() + experts, starts.data(), int64_t{0});
  Scratch<Route> sorted = run.scratch<Route>(std::ssize(routes));
  for (const Route& route : routes) {
    sorted[starts[route.expert]++] = route;
  }
  return sorted;
}

}  // namespace

RoutingRule::RoutingRule(const Setup& setup)
    : choices(setup.integer("k")),
      normalizes(setup.flag("normalize_routing_weights")),
      sparse_mixer(setup.flag("use_sparse_mixer")) {
  require(choices > 0, "k must be positive, not ", choices);
  require(!sparse_mixer || choices == 2, "use_sparse_mixer needs a k of 2, not ", choices);
}

Scratch<Route> route(Run& run, const RoutingRule& rule, const Tensor& logits,
                     const Tensor* weights) {
  const int64_t tokens = logits.dim(0), experts = logits.dim(1);
  require(rule.choices <= experts, "k is ", rule.choices, ", but there are ", experts, " experts");
  if (weights) {
    require(weights->shape() == logits.shape(), "router_weights of ", weights->shape(),
            " do not fit router_probs of ", logits.shape());
  }
  const Scratch<Route> routes = run.scratch<Route>(tokens * rule.choices);
  const Scratch<float> softmax = run.scratch<float>(experts);
  for (int64_t token = 0; token < tokens; ++token) {
    run.tick();
    const std::span<const float> row = logits.span<float>().subspan(token * experts, experts);
    const std::span<Route> chosen = routes.span().subspan(token * rule.choices, rule.choices);
    choose(row, chosen);
    if (!weights) {
      simd::table().softmax(row.data(), 1, nullptr, softmax.data(), experts);
    }
    const float* const all = weights ? weights->data<float>() + token * experts : softmax.data();
    for (Route& route : chosen) {
      route.token = token;
      route.weight = all[route.expert];
    }
    if (rule.sparse_mixer && !weights) {
      weigh_sparsely(row, chosen);
    } else if (rule.normalizes) {
      normalize(chosen);
    }
  }
  return by_expert(run, routes.span(), experts);
}

}  // namespace epkit
