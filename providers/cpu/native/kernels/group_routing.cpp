// DeepSeek-V3's choice of experts: the best groups of them first, and then the best in those.
#include <cmath>
#include <numeric>

#include "runtime/kernel.h"

namespace epkit {
namespace {

// Moves the `count` indices with the highest scores to the front. The lower index wins a tie, and
// NaN counts as minus infinity.
std::span<int64_t> best_of(std::span<int64_t> indices, int64_t count, const float* scores) {
  const auto key = [&](int64_t index) {
    return std::pair(std::isnan(scores[index]) ? INFINITY : -scores[index], index);
  };
  std::ranges::partial_sort(indices, indices.begin() + count, {}, key);
  return indices.first(count);
}

class RouteByGroups final : public Kernel {
 public:
  explicit RouteByGroups(const Setup& setup)
      : groups_(setup.integer("n_group")),
        chosen_groups_(setup.integer("topk_group")),
        summed_(setup.integer("group_topk")),
        chosen_experts_(setup.integer("top_k")),
        sentinel_(setup.real("router_sentinel")) {
    require(std::min({groups_, chosen_groups_, summed_, chosen_experts_}) > 0,
            "n_group, topk_group, group_topk and top_k must be positive");
    require(chosen_groups_ <= groups_, "cannot choose ", chosen_groups_, " of ", groups_,
            " groups");
  }

  void run(Call& call) const override {
    const Tensor &weights = call.input(0), &scores = call.input(1);
    require(weights.rank() == 2 && scores.shape() == weights.shape(), "the scores ", scores.shape(),
            " do not fit the weights ", weights.shape());
    const int64_t experts = weights.dim(1);
    require(experts % groups_ == 0, "cannot split ", experts, " experts into ", groups_, " groups");
    require(chosen_experts_ <= experts / groups_ * chosen_groups_, "cannot choose ",
            chosen_experts_, " experts from ", chosen_groups_, " groups of ", experts / groups_);
    float* const y = call.output(0, DType::kFloat, weights.shape()).raw<float>();
    const int threads = call.run.threads_for(16.0 * weights.count());
    call.run.parallel(weights.dim(0), threads, [&](int64_t token, Worker& worker) {
      const int64_t at = token * experts;
      route(worker, weights.data<float>() + at, scores.data<float>() + at, experts, y + at);
    });
  }

 private:
  void route(Worker& worker, const float* weights, const float* scores, int64_t count,
             float* y) const {
    constexpr float kLeastWeight = 1e-20f;
    const int64_t size = count / groups_;
    const Scratch<int64_t> experts = worker.scratch<int64_t>(count);
    const Scratch<int64_t> groups = worker.scratch<int64_t>(groups_);
    const Scratch<float> group_scores = worker.scratch<float>(groups_);
    std::iota(experts.data(), experts.data() + count, 0);
    for (int64_t group = 0; group < groups_; ++group) {
      groups[group] = group;
      group_scores[group] = 0;
      const std::span<int64_t> members = experts.span().subspan(group * size, size);
      for (const int64_t expert : best_of(members, std::min(summed_, size), scores)) {
        group_scores[group] += scores[expert];
      }
    }
    int64_t eligible = 0;
    for (const int64_t group : best_of(groups.span(), chosen_groups_, group_scores.data())) {
      std::iota(&experts[eligible], &experts[eligible] + size, group * size);
      eligible += size;
    }
    std::fill_n(y, count, sentinel_);
    for (const int64_t expert : best_of(experts.span().first(eligible), chosen_experts_, scores)) {
      y[expert] = std::log(std::max(weights[expert], kLeastWeight));
    }
  }

  int64_t groups_, chosen_groups_, summed_, chosen_experts_;
  float sentinel_;
};

EPKIT_KERNEL(RouteByGroups, "RouteByGroups");

}  // namespace
}  // namespace epkit
