// A max pool in which each line of a window, along the last axis, ends at its first masked element.
#include <cmath>
#include <limits>

#include "kernels/primitives/window.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

float largest(const float* x, const int32_t* mask, const std::vector<Tap>& taps,
              int64_t line_length) {
  float best = std::numeric_limits<float>::lowest();
  int64_t ended_line = -1;
  for (const Tap& tap : taps) {
    const int64_t line = tap.index / line_length;
    if (mask[tap.pixel] == 0) {
      ended_line = line;
    } else if (line != ended_line && (x[tap.pixel] > best || std::isnan(x[tap.pixel]))) {
      best = x[tap.pixel];
    }
  }
  return best;
}

class MaxpoolWithMask final : public Kernel {
 public:
  explicit MaxpoolWithMask(const Setup& setup) : options_(setup) {}

  void run(Call& call) const override {
    const Tensor &x = call.input(0), &mask = call.input(1);
    require(x.rank() >= 3, "expected images of rank 3 or more, got the shape ", x.shape());
    const Shape planes = x.shape().slice(0, 2), size = x.shape().slice(2, x.rank());
    require(mask.rank() == x.rank() && mask.shape().slice(2, x.rank()) == size &&
                broadcast(mask.shape(), x.shape()) == x.shape(),
            "the mask ", mask.shape(), " does not fit the images ", x.shape());
    // A plane is a channels-last image of one channel.
    Shape image = size;
    image.insert(0, 1);
    image.push_back(1);
    const Window window = options_.slide(image, options_.kernel_shape(), ShortAxis::kAllowed);
    Shape shape = planes;
    shape.extend(window.output);
    const float* const pixels = x.data<float>();
    const int32_t* const flags = mask.data<int32_t>();
    const Tensor& y = call.output(0, DType::kFloat, shape);
    if (y.empty()) {
      return;
    }
    const Shape mask_strides = broadcast_strides(mask.shape().slice(0, 2), planes);
    const int64_t area = size.count(), pooled_area = window.output.count();
    const int threads = call.run.threads_for(4.0 * y.count() * window.kernel.count());
    call.run.parallel(planes.count(), threads, [&](int64_t plane, Worker& worker) {
      const int32_t* const own_flags = flags + offset_of(plane, planes, mask_strides) * area;
      float* const target = y.raw<float>() + plane * pooled_area;
      for_each_stretch(window, 0, pooled_area, [&](const Stretch& stretch) {
        for (int64_t i = 0; i < stretch.count; ++i) {
          worker.tick();
          const int64_t shift = i * window.strides.back();
          target[stretch.first + i] = largest(pixels + plane * area + shift, own_flags + shift,
                                              stretch.taps, window.kernel.back());
        }
      });
    });
  }

 private:
  WindowOptions options_;
};

EPKIT_KERNEL(MaxpoolWithMask, "MaxpoolWithMask");

}  // namespace
}  // namespace epkit
