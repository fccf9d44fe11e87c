// com.microsoft's MRotaryEmbedding. A token has a position in time, in height and in width, and
// each pair of elements is rotated by one of the three.
#include "kernels/attention/heads.h"

namespace epkit {
namespace {

constexpr int64_t kAxes = 3;

class MRotaryEmbedding final : public Kernel {
  enum Input { kX, kPositions, kCosines, kSines };

 public:
  explicit MRotaryEmbedding(const Setup& setup)
      : heads_(setup.integer("num_heads")),
        width_(setup.integer("rotary_embedding_dim")),
        layout_(setup.integer("mrope_layout")),
        sections_(setup.shape("mrope_section")),
        interleaved_(setup.flag("interleaved")),
        scale_(static_cast<float>(setup.real("scale"))) {
    require(sections_.rank() == kAxes && *std::ranges::min_element(sections_) >= 0,
            "mrope_section must have 3 sizes, not ", sections_);
    require(layout_ == 0 || layout_ == 1, "mrope_layout must be 0 or 1, not ", layout_);
    pairs_ = checked_add(checked_add(sections_[0], sections_[1]), sections_[2]);
  }

  void run(Call& call) const override {
    const Tensor& input = call.input(kX);
    const HeadTensor x =
        input.rank() == 4 ? HeadTensor::of(input) : HeadTensor::split(input, heads_);
    require(checked_mul(2, pairs_) == (width_ ? width_ : x.size), "an mrope_section of ", sections_,
            " does not rotate ", width_ ? width_ : x.size, " elements");
    const Tensor& positions = call.input(kPositions);
    require(positions.shape() == Shape{kAxes, x.batch, x.rows}, "position_ids have the shape ",
            positions.shape(), ", not ", Shape{kAxes, x.batch, x.rows});
    const Tensor cosines = by_token(call.run, call.input(kCosines), positions);
    const Tensor sines = by_token(call.run, call.input(kSines), positions);
    const auto token = [&](int64_t batch, int64_t row) { return batch * x.rows + row; };
    const HeadTensor y = output_heads(call, 0, x.shape(), input.rank() == 3);
    rotate(call.run, x, {cosines, sines, interleaved_, token}, y.view);
  }

 private:
  int64_t axis_of(int64_t pair) const {
    if (layout_ == 0) {
      return pair < sections_[0] ? 0 : pair < sections_[0] + sections_[1] ? 1 : 2;
    }
    return pair / kAxes < sections_[pair % kAxes] ? pair % kAxes : 0;
  }

  // From a cache with a row for each position, one with a row for each token.
  Tensor by_token(Run& run, const Tensor& cache, const Tensor& positions) const {
    require(cache.rank() == 2 && cache.dim(1) == pairs_, "a cache of ", cache.shape(),
            " does not fit an mrope_section of ", sections_);
    for (const int64_t position : positions.span<int64_t>()) {
      require(position >= 0 && position < cache.dim(0), "position ", position,
              " is outside the caches of sines and cosines, which have ", cache.dim(0));
    }
    const int64_t tokens = positions.count() / kAxes;
    const Tensor rows = run.temporary(DType::kFloat, {tokens, pairs_});
    const float* const source = cache.data<float>();
    run.parallel_ranges(tokens, 4.0 * pairs_, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t pair = 0; pair < pairs_; ++pair) {
          const int64_t position = positions.raw<int64_t>()[axis_of(pair) * tokens + token];
          rows.raw<float>()[token * pairs_ + pair] = scale_ * source[position * pairs_ + pair];
        }
      }
    });
    return rows;
  }

  int64_t heads_, width_, layout_, pairs_;
  Shape sections_;
  bool interleaved_;
  float scale_;
};

EPKIT_KERNEL(MRotaryEmbedding, "MRotaryEmbedding");

}  // namespace
}  // namespace epkit
