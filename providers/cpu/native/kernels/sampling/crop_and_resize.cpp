// TensorFlow's crop_and_resize, on images in ONNX's layout.
#include <cmath>

#include "runtime/kernel.h"

namespace epkit {
namespace {

enum Input { kX, kBoxes, kBatchIndices, kCropSize };

// Where a row or a column of a crop lies in the image.
struct Sample {
  bool inside = false;
  int64_t before = 0, after = 0;
  float fraction = 0;
};

// The box goes from `start` to `end`, where 0 and 1 are the centres of the outermost pixels.
float coordinate(float start, float end, int64_t length, int64_t index, int64_t count) {
  const float last = length - 1;
  if (count == 1) {
    return 0.5 * (start + end) * last;
  }
  // The ends are computed directly, since rounding must not push them off the image.
  if (index == 0 || index == count - 1) {
    return (index == 0 ? start : end) * last;
  }
  return start * last + index * ((end - start) * last / (count - 1));
}

class CropAndResize final : public Kernel {
 public:
  explicit CropAndResize(const Setup& setup)
      : mode_(setup.choice<Mode>("mode", {"bilinear", "nearest"})),
        outside_(setup.real("extrapolation_value")) {}

  void run(Call& call) const override {
    const Tensor &x = call.input(kX), &boxes = call.input(kBoxes);
    require(x.rank() == 4, "expected images of rank 4, got the shape ", x.shape());
    require(boxes.rank() == 2 && boxes.dim(1) == 4,
            "a box has 4 coordinates, but the boxes have "
            "the shape ",
            boxes.shape());
    const Tensor& batch_indices = call.input(kBatchIndices);
    require(batch_indices.shape() == Shape{boxes.dim(0)}, "there are ", boxes.dim(0),
            " boxes, but their batch indices have the shape ", batch_indices.shape());
    const std::vector<int64_t> images = batch_indices.to_integers();
    for (const int64_t image : images) {
      require(image >= 0 && image < x.dim(0), "the batch index ", image, " is not below ",
              x.dim(0));
    }
    const Shape crop = call.input(kCropSize).to_shape();
    require(crop.rank() == 2 && crop[0] > 0 && crop[1] > 0,
            "crop_size must be a positive height and width, not ", crop);
    const int64_t channels = x.dim(1), height = x.dim(2), width = x.dim(3);
    const float *const pixels = x.data<float>(), *const corners = boxes.data<float>();
    const Tensor& y = call.output(0, DType::kFloat, {boxes.dim(0), channels, crop[0], crop[1]});
    if (y.empty()) {
      return;
    }
    const int threads = call.run.threads_for(8.0 * y.count());
    call.run.parallel(boxes.dim(0), threads, [&](int64_t index, Worker& worker) {
      const float* const box = corners + 4 * index;
      const Scratch<Sample> rows = samples(worker, box[0], box[2], height, crop[0]);
      const Scratch<Sample> columns = samples(worker, box[1], box[3], width, crop[1]);
      float* target = y.raw<float>() + index * channels * crop.count();
      for (int64_t channel = 0; channel < channels; ++channel) {
        const float* const plane = pixels + (images[index] * channels + channel) * height * width;
        for (const Sample& row : rows.span()) {
          for (const Sample& column : columns.span()) {
            *target++ = read(plane, width, row, column);
          }
        }
      }
    });
  }

 private:
  enum class Mode { kBilinear, kNearest };

  Scratch<Sample> samples(Worker& worker, float start, float end, int64_t length,
                          int64_t count) const {
    Scratch<Sample> found = worker.scratch<Sample>(count);
    const auto pixel = [&](float whole) { return std::min<int64_t>(whole, length - 1); };
    for (int64_t index = 0; index < count; ++index) {
      const float at = coordinate(start, end, length, index, count);
      if (!(at >= 0 && at <= length - 1)) {  // Also NaN.
        found[index] = {};
      } else if (mode_ == Mode::kNearest) {
        found[index] = {.inside = true, .before = pixel(std::round(at))};
      } else {
        found[index] = {true, pixel(std::floor(at)), pixel(std::ceil(at)), at - std::floor(at)};
      }
    }
    return found;
  }

  float read(const float* plane, int64_t width, const Sample& row, const Sample& column) const {
    if (!row.inside || !column.inside) {
      return outside_;
    }
    const float *const upper = plane + row.before * width, *const lower = plane + row.after * width;
    if (mode_ == Mode::kNearest) {
      return upper[column.before];
    }
    const auto blend = [](float a, float b, float fraction) { return a + (b - a) * fraction; };
    return blend(blend(upper[column.before], upper[column.after], column.fraction),
                 blend(lower[column.before], lower[column.after], column.fraction), row.fraction);
  }

  Mode mode_;
  float outside_;
};

EPKIT_KERNEL(CropAndResize, "CropAndResize");

}  // namespace
}  // namespace epkit
