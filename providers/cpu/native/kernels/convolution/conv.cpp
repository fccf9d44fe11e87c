// Convolution of a channels-last input.
#include "kernels/convolution/filter.h"
#include "kernels/primitives/epilogue.h"

namespace epkit {

FilterShape::FilterShape(const Shape& weights, int64_t group_count) : groups(group_count) {
  require(weights.rank() >= 3, "the weights need at least 3 axes, but have the shape ", weights);
  require(groups >= 1 && weights[0] % groups == 0 && groups <= std::max<int64_t>(weights[0], 1),
          "weights of shape ", weights, " cannot form ", groups, " groups");
  group_outputs = weights[0] / groups;
  group_inputs = weights[1];
  kernel = weights.slice(2, weights.rank());
}

namespace {

enum Input { kX, kWeights, kBias, kResidual };

// Plain loops: double is for checking results, not for speed.
void convolve_doubles(Run& run, const Window& window, const FilterShape& shape, const double* x,
                      const double* weights, const double* bias, const Tensor& y) {
  const int64_t taps = shape.kernel.count();
  const auto convolve_pixel = [&](const Stretch& stretch, int64_t pixel) {
    double* result = y.raw<double>() + (stretch.first + pixel) * shape.outputs();
    for (int64_t output = 0; output < shape.outputs(); ++output) {
      const double* group = x + output / shape.group_outputs * shape.group_inputs;
      double sum = bias ? bias[output] : 0;
      for (const Tap& tap : stretch.taps) {
        const double* inputs = group + (tap.pixel + pixel * window.strides.back()) * shape.inputs();
        for (int64_t input = 0; input < shape.group_inputs; ++input) {
          sum += inputs[input] * weights[(output * shape.group_inputs + input) * taps + tap.index];
        }
      }
      result[output] = sum;
    }
  };
  const double work = 1.0 * shape.outputs() * shape.group_inputs * taps;
  run.parallel_ranges(y.count() / shape.outputs(), work, [&](int64_t begin, int64_t end) {
    for_each_stretch(window, begin, end, [&](const Stretch& stretch) {
      for (int64_t pixel = 0; pixel < stretch.count; ++pixel) {
        convolve_pixel(stretch, pixel);
      }
    });
  });
}

// With constant float weights, the result may get a `scale` per channel, a residual and an
// activation.
class Conv final : public Kernel {
 public:
  explicit Conv(Setup& setup)
      : options_(setup), groups_(setup.integer("group", 1)), epilogue_(setup, kResidual) {
    const Tensor* weights = setup.constant(kWeights);
    if (weights && weights->dtype() == DType::kFloat) {
      shape_.emplace(weights->shape(), groups_);
      filter_ = prepare(*shape_, *weights, weight_scale(setup, shape_->outputs()));
      setup.consume(kWeights);
    }
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(kX);
    const FilterShape shape = shape_ ? *shape_ : FilterShape(call.input(kWeights).shape(), groups_);
    const Window window = options_.slide(x.shape(), shape.kernel);
    require(x.dim(-1) == shape.inputs(), "the input has ", x.dim(-1),
            " channels, but the weights are for ", shape.inputs());
    const Shape y_shape = window.output_shape(x.dim(0), shape.outputs());
    const Tensor* bias = call.optional_input(kBias);
    if (x.dtype() == DType::kDouble) {
      if (const Tensor& y = call.output(0, x.dtype(), y_shape); !y.empty()) {
        convolve_doubles(call.run, window, shape, x.data<double>(),
                         call.input(kWeights).data<double>(),
                         per_channel<double>(bias, shape.outputs(), "bias"), y);
      }
      return;
    }
    epilogue_.produce(call, y_shape, [&](float* y, const float* residual, const auto& activation) {
      const auto fresh = filter_ ? nullptr : prepare(shape, call.input(kWeights), nullptr);
      const GemmOutput out{y, shape.outputs(), per_channel<float>(bias, shape.outputs(), "bias"),
                           residual, activation};
      (fresh ? fresh : filter_)->convolve(call.run, {window, x.dim(0), x.data<float>(), out});
    });
  }

 private:
  std::unique_ptr<Filter> prepare(const FilterShape& shape, const Tensor& weights,
                                  const float* scale) const {
    if (shape.group_inputs == 1 && shape.group_outputs == 1) {
      return make_depthwise_filter(shape, weights.data<float>(), scale);
    }
    return make_gemm_filter(shape, weights.data<float>(), scale);
  }

  WindowOptions options_;
  int64_t groups_;
  Epilogue epilogue_;
  std::optional<FilterShape> shape_;
  std::unique_ptr<Filter> filter_;
};

EPKIT_KERNEL(Conv, "Conv");

}  // namespace
}  // namespace epkit
