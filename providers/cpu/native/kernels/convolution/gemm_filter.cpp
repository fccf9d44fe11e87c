// Convolution as a product of patches and weights. Patches are gathered a cache block at a time.
#include "kernels/convolution/filter.h"

namespace epkit {
namespace {

class PatchRows final : public RowSource {
 public:
  explicit PatchRows(const Patches<float>& patches)
      : patches_(patches), gathers_(!patches.window.is_pointwise()) {}

  Block fetch(int64_t row, int64_t rows, int64_t k, int64_t depth, float* scratch) const override {
    if (!gathers_) {
      return {patches_.x + row * patches_.pixel_stride + k, patches_.pixel_stride};
    }
    patches_.gather(row, rows, k, depth, scratch, depth);
    return {scratch, depth};
  }

  bool gathers() const override { return gathers_; }

 private:
  Patches<float> patches_;
  bool gathers_;
};

class GemmFilter final : public Filter {
 public:
  GemmFilter(const FilterShape& shape, const float* weights, const float* scale) : shape_(shape) {
    const int64_t taps = shape.kernel.count();
    const int64_t depth = taps * shape.group_inputs;
    // Each output's weights go from [input, tap] to the order of a patch, [tap, input].
    const HeapArray<float> reordered(taps > 1 ? shape.group_outputs * depth : 0);
    for (int64_t group = 0; group < shape.groups; ++group) {
      const int64_t first = group * shape.group_outputs;
      const float* source = weights + first * depth;
      if (taps > 1) {
        for (int64_t at = 0; at < shape.group_outputs * depth; at += depth) {
          simd::table().transpose(source + at, taps, reordered.data() + at, shape.group_inputs,
                                  shape.group_inputs, taps);
        }
        source = reordered.data();
      }
      groups_.emplace_back(Matrix<float>{source, depth, shape.group_outputs, 1, depth},
                           scale ? scale + first : nullptr);
    }
  }

  void convolve(Run& run, const Convolution& c) const override {
    if (shape_.groups < 2 * run.threads()) {
      for (int64_t group = 0; group < shape_.groups; ++group) {
        gemm(run, rows_of(c, group), c.pixels(), groups_[group], output_of(c, group));
      }
      return;
    }
    const int64_t scratch_size = gemm_scratch_size(groups_[0]);
    const Scratch<float> scratch = run.scratch<float>(run.threads() * scratch_size);
    const double work = 1.0 * c.pixels() * shape_.inputs() * shape_.kernel.count();
    run.parallel(shape_.groups, run.threads_for(work), [&](int64_t group, int thread) {
      gemm_serial(rows_of(c, group), c.pixels(), groups_[group], output_of(c, group),
                  scratch.data() + thread * scratch_size);
    });
  }

 private:
  PatchRows rows_of(const Convolution& c, int64_t group) const {
    return PatchRows(
        {c.window, c.x + group * shape_.group_inputs, shape_.group_inputs, shape_.inputs(), 0});
  }

  GemmOutput output_of(const Convolution& c, int64_t group) const {
    return c.out.at(0, group * shape_.group_outputs);
  }

  FilterShape shape_;
  std::vector<PackedWeights> groups_;
};

}  // namespace

std::unique_ptr<Filter> make_gemm_filter(const FilterShape& shape, const float* weights,
                                         const float* scale) {
  return std::make_unique<GemmFilter>(shape, weights, scale);
}

}  // namespace epkit
