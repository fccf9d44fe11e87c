// NonMaxSuppression.
#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

struct Box {
  float top, left, bottom, right;

  float area() const { return (bottom - top) * (right - left); }
};

struct Candidate {
  float score;
  int64_t index;

  // Of equal scores, the earlier box is the better.
  bool operator<(const Candidate& other) const {
    return score < other.score || (score == other.score && index > other.index);
  }
};

bool overlap(const Box& a, const Box& b, float threshold) {
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  if (std::min(height, width) <= 0) {
    return false;
  }
  const float shared = height * width;
  return shared / (a.area() + b.area() - shared) > threshold;
}

class NonMaxSuppression final : public Kernel {
 public:
  explicit NonMaxSuppression(const Setup& setup) : centred_(setup.integer("center_point_box")) {
    require(centred_ == 0 || centred_ == 1, "center_point_box must be 0 or 1, got ", centred_);
  }

  void run(Call& call) const override {
    const Tensor& boxes = call.input(0);
    const Tensor& scores = call.input(1);
    require(scores.rank() == 3 && boxes.shape() == Shape{scores.dim(0), scores.dim(2), 4},
            "the boxes ", boxes.shape(), " do not fit the scores ", scores.shape());
    const Rules rules = read_rules(call);
    if (scores.empty() || rules.limit == 0) {
      call.output(0, DType::kInt64, {0, 3});
      return;
    }
    const int64_t classes = scores.dim(1), lists = scores.dim(0) * classes, count = rules.boxes;
    const float* all_boxes = boxes.data<float>();
    const float* all_scores = scores.data<float>();
    Run& run = call.run;
    const int threads = run.threads_for(4.0 * scores.count());
    const Scratch<int64_t> chosen = run.scratch<int64_t>(lists * rules.limit);
    const Scratch<int64_t> lengths = run.scratch<int64_t>(lists);
    run.parallel(lists, threads, [&](int64_t list, Worker& worker) {
      lengths[list] =
          select(worker, rules, all_boxes + list / classes * count * 4, all_scores + list * count,
                 chosen.span().subspan(list * rules.limit, rules.limit));
    });

    int64_t total = 0;
    for (int64_t list = 0; list < lists; ++list) {
      total += lengths[list];
    }
    int64_t* y = call.output(0, DType::kInt64, {total, 3}).raw<int64_t>();
    for (int64_t list = 0; list < lists; ++list) {
      for (int64_t i = 0; i < lengths[list]; ++i) {
        *y++ = list / classes;
        *y++ = list % classes;
        *y++ = chosen[list * rules.limit + i];
      }
    }
  }

 private:
  struct Rules {
    int64_t boxes;
    int64_t limit = 0;
    float max_overlap = 0;
    std::optional<float> score_floor = {};
  };

  static Rules read_rules(const Call& call) {
    Rules rules{call.input(0).dim(1)};
    if (const Tensor* limit = call.optional_input(2)) {
      rules.limit = std::clamp<int64_t>(limit->to_integer(), 0, rules.boxes);
    }
    if (const Tensor* threshold = call.optional_input(3)) {
      rules.max_overlap = static_cast<float>(threshold->to_real());
      require(rules.max_overlap >= 0 && rules.max_overlap <= 1, "the IoU threshold ",
              rules.max_overlap, " is not between 0 and 1");
    }
    if (const Tensor* threshold = call.optional_input(4)) {
      rules.score_floor = static_cast<float>(threshold->to_real());
    }
    return rules;
  }

  Box read_box(const float* p) const {
    if (centred_) {
      return {p[1] - p[3] / 2, p[0] - p[2] / 2, p[1] + p[3] / 2, p[0] + p[2] / 2};
    }
    return {std::min(p[0], p[2]), std::min(p[1], p[3]), std::max(p[0], p[2]), std::max(p[1], p[3])};
  }

  // For one class of one image. A heap, since few of the candidates are usually needed.
  int64_t select(Worker& worker, const Rules& rules, const float* boxes, const float* scores,
                 std::span<int64_t> chosen) const {
    const Scratch<Candidate> candidates = worker.scratch<Candidate>(rules.boxes);
    const Scratch<Box> kept = worker.scratch<Box>(rules.limit);
    Candidate* const heap = candidates.data();
    Candidate* end = heap;
    for (int64_t i = 0; i < rules.boxes; ++i) {
      if (rules.score_floor ? scores[i] > *rules.score_floor : !std::isnan(scores[i])) {
        *end++ = {scores[i], i};
      }
    }
    std::make_heap(heap, end);
    int64_t count = 0;
    while (end != heap && count < rules.limit) {
      if ((end - heap) % 256 == 0) {
        worker.poll();
      }
      std::pop_heap(heap, end--);
      const Box box = read_box(boxes + 4 * end->index);
      const auto hides = [&](const Box& better) { return overlap(box, better, rules.max_overlap); };
      if (std::none_of(kept.data(), kept.data() + count, hides)) {
        kept[count] = box;
        chosen[count++] = end->index;
      }
    }
    return count;
  }

  int64_t centred_;
};

EPKIT_KERNEL(NonMaxSuppression, "NonMaxSuppression");

}  // namespace
}  // namespace epkit
