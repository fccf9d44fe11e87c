// Pooling over regions of interest.
#include <cmath>

#include "kernels/primitives/scalar.h"
#include "kernels/primitives/strided_copy.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Limits the time that an absurdly large region can take.
constexpr int64_t kMaxSamplesPerRegion = 1 << 26;

constexpr int64_t kChannelsAtOnce = 64;

// Two neighbours on one axis, and their weights. Both are zero for a sample outside the image.
template <class T>
struct Neighbours {
  int64_t low = 0, high = 0;
  T low_weight = 0, high_weight = 0;
};

// Where a region is sampled along one axis.
template <class T>
struct Samples {
  int64_t per_bin;
  Scratch<Neighbours<T>> all;

  std::span<const Neighbours<T>> of(int64_t bin) const {
    return {all.data() + bin * per_bin, static_cast<size_t>(per_bin)};
  }
};

class RoiAlign final : public Kernel {
 public:
  explicit RoiAlign(const Setup& setup)
      : takes_max_(setup.choice<bool>("mode", {"avg", "max"})),
        half_pixel_(!setup.choice<bool>("coordinate_transformation_mode",
                                        {"half_pixel", "output_half_pixel"})),
        height_(setup.integer("output_height")),
        width_(setup.integer("output_width")),
        sampling_ratio_(setup.integer("sampling_ratio")),
        scale_(setup.real("spatial_scale")) {
    require(height_ > 0 && width_ > 0, "the output size ", Shape{height_, width_},
            " is not positive");
    require(sampling_ratio_ >= 0, "the sampling ratio ", sampling_ratio_, " is negative");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& rois = call.input(1);
    const Tensor& images = call.input(2);
    require(x.rank() == 4, "expected an input of rank 4, got ", x.shape());
    require(images.rank() == 1 && rois.shape() == Shape{images.count(), 4}, "the regions ",
            rois.shape(), " do not fit the batch indices ", images.shape());
    const Tensor& y = call.output(0, x.dtype(), {images.count(), x.dim(1), height_, width_});
    if (y.empty()) {
      return;
    }
    require(!x.empty(), "cannot sample the empty ", x.shape());
    // With channels last the sums vectorise, which pays for the copy if most pixels are read.
    const bool moves = y.count() > x.count() / 8;
    const Tensor pixels = moves ? transposed(call.run, x, {0, 2, 3, 1}) : x;
    const Shape strides =
        permuted(pixels.shape().strides(), moves ? Shape{0, 3, 1, 2} : Shape{0, 1, 2, 3});
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      for (int64_t region = 0; region < images.count(); ++region) {
        const int64_t image = images.data<int64_t>()[region];
        require(image >= 0 && image < x.dim(0), "the batch index ", image,
                " is out of range for a batch of ", x.dim(0));
        call.run.poll();
        align(call.run, pixels.raw<T>() + image * strides[0], x.shape(), strides,
              rois.data<T>() + 4 * region, y.raw<T>() + region * x.dim(1) * height_ * width_);
      }
    });
  }

 private:
  template <class T>
  Samples<T> place(Run& run, T start, T end, int64_t bins, int64_t length) const {
    const T shift = half_pixel_ ? 0.5 : 0;
    start = start * static_cast<T>(scale_) - shift;
    const T extent = end * static_cast<T>(scale_) - shift - start;
    const T bin = (half_pixel_ ? extent : std::max<T>(extent, 1)) / bins;
    const double wanted = sampling_ratio_ > 0 ? sampling_ratio_ : std::ceil(bin);
    require(wanted * bins <= kMaxSamplesPerRegion, "a region of length ", extent,
            " needs more than ", kMaxSamplesPerRegion, " samples");
    const int64_t per_bin = static_cast<int64_t>(std::max(wanted, 0.0));
    Samples<T> samples{per_bin, run.scratch<Neighbours<T>>(bins * per_bin)};
    for (int64_t i = 0; i < bins * per_bin; ++i) {
      const T x = start + i / per_bin * bin + (i % per_bin + T{0.5}) * bin / per_bin;
      samples.all[i] = {};
      if (x >= -1 && x <= length) {
        const int64_t low = std::min(static_cast<int64_t>(std::max<T>(x, 0)), length - 1);
        const T beyond = low < length - 1 ? std::max<T>(x, 0) - low : 0;
        samples.all[i] = {low, std::min(low + 1, length - 1), 1 - beyond, beyond};
      }
    }
    return samples;
  }

  template <class T>
  void align(Run& run, const T* image, const Shape& shape, const Shape& strides, const T* box,
             T* y) const {
    const int64_t channels = shape[1], bins = height_ * width_;
    const Samples<T> rows = place(run, box[1], box[3], height_, shape[2]);
    const Samples<T> columns = place(run, box[0], box[2], width_, shape[3]);
    const double samples = 1.0 * bins * rows.per_bin * columns.per_bin;
    require(samples <= kMaxSamplesPerRegion, "a region needs more than ", kMaxSamplesPerRegion,
            " samples");
    // Take several channels at once only if they are contiguous; others would evict each other.
    const int64_t block = strides[1] == 1 ? kChannelsAtOnce : 1;
    run.parallel_ranges(ceil_div(channels, block), 4 * samples * block,
                        [&](int64_t begin, int64_t end) {
                          for (int64_t first = begin * block; first < end * block; first += block) {
                            const int64_t count = std::min(block, channels - first);
                            for (int64_t row = 0, bin = 0; row < height_; ++row) {
                              for (int64_t column = 0; column < width_; ++column, ++bin) {
                                const T* x = image + first * strides[1];
                                T* target = y + first * bins + bin;
                                if (count == 1) {
                                  pool(x, strides, rows.of(row), columns.of(column), 1, target);
                                } else {
                                  pool(x, strides, rows.of(row), columns.of(column), count, target);
                                }
                              }
                            }
                          }
                        });
  }

  // One bin of `count` adjacent channels.
  template <class T>
  [[gnu::always_inline]] void pool(const T* x, const Shape& strides,
                                   std::span<const Neighbours<T>> rows,
                                   std::span<const Neighbours<T>> columns, int64_t count,
                                   T* y) const {
    const int64_t samples = std::ssize(rows) * std::ssize(columns);
    T results[kChannelsAtOnce];
    std::fill_n(results, count, takes_max_ && samples > 0 ? -INFINITY : 0);
    for (const Neighbours<T>& row : rows) {
      for (const Neighbours<T>& column : columns) {
        const T *upper = x + row.low * strides[2], *lower = x + row.high * strides[2];
        const int64_t left = column.low * strides[3], right = column.high * strides[3];
        const T a = row.low_weight * column.low_weight, b = row.low_weight * column.high_weight;
        const T c = row.high_weight * column.low_weight, d = row.high_weight * column.high_weight;
        if (takes_max_) {
          // ONNX takes the greatest weighted corner, not the greatest interpolated sample.
          for (int64_t i = 0; i < count; ++i) {
            const T above = greater_of(a * upper[left + i], b * upper[right + i]);
            const T below = greater_of(c * lower[left + i], d * lower[right + i]);
            results[i] = greater_of(results[i], greater_of(above, below));
          }
        } else {
          for (int64_t i = 0; i < count; ++i) {
            results[i] += (a * upper[left + i] + b * upper[right + i]) +
                          (c * lower[left + i] + d * lower[right + i]);
          }
        }
      }
    }
    const T share = takes_max_ || samples == 0 ? 1 : T{1} / samples;
    for (int64_t i = 0; i < count; ++i) {
      y[i * height_ * width_] = results[i] * share;
    }
  }

  bool takes_max_, half_pixel_;
  int64_t height_, width_, sampling_ratio_;
  double scale_;
};

EPKIT_KERNEL(RoiAlign, "RoiAlign");

class MaxRoiPool final : public Kernel {
 public:
  explicit MaxRoiPool(const Setup& setup)
      : pooled_(setup.shape("pooled_shape")), scale_(setup.real("spatial_scale")) {
    require(pooled_.rank() == 2 && pooled_[0] > 0 && pooled_[1] > 0, "the pooled shape ", pooled_,
            " is not two positive sizes");
  }

  void run(Call& call) const override {
    const Tensor& x = call.input(0);
    const Tensor& rois = call.input(1);
    require(x.rank() == 4, "expected an input of rank 4, got ", x.shape());
    require(rois.rank() == 2 && rois.dim(1) == 5, "expected regions of shape [n, 5], got ",
            rois.shape());
    const int64_t channels = x.dim(1), plane = x.dim(2) * x.dim(3);
    const Tensor& y = call.output(0, x.dtype(), {rois.dim(0), channels, pooled_[0], pooled_[1]});
    const int64_t bins = pooled_.count();
    dispatch(Floats{}, x.dtype(), [&]<class T>() {
      for (int64_t region = 0; region < rois.dim(0) && channels > 0; ++region) {
        const T* roi = rois.data<T>() + 5 * region;
        require(roi[0] >= 0 && roi[0] < x.dim(0), "the batch index ", roi[0],
                " is out of range for a batch of ", x.dim(0));
        const T* image = x.raw<T>() + static_cast<int64_t>(roi[0]) * channels * plane;
        call.run.poll();
        call.run.parallel_ranges(channels, plane + 16.0 * bins, [&](int64_t begin, int64_t end) {
          for (int64_t channel = begin; channel < end; ++channel) {
            pool(image + channel * plane, x.shape(), roi + 1,
                 y.raw<T>() + (region * channels + channel) * bins);
          }
        });
      }
    });
  }

 private:
  template <class T>
  std::pair<int64_t, int64_t> range(T start, T end, int64_t bin, int64_t bins,
                                    int64_t length) const {
    start = std::round(start * static_cast<T>(scale_));
    const T size = std::max<T>(std::round(end * static_cast<T>(scale_)) - start + 1, 1) / bins;
    const auto inside = [&](double x) {
      return x > 0 ? static_cast<int64_t>(std::min<double>(x, length)) : 0;
    };
    return {inside(start + std::floor(bin * size)), inside(start + std::ceil((bin + 1) * size))};
  }

  template <class T>
  void pool(const T* plane, const Shape& shape, const T* box, T* y) const {
    for (int64_t i = 0; i < pooled_[0]; ++i) {
      const auto [top, bottom] = range(box[1], box[3], i, pooled_[0], shape[2]);
      for (int64_t j = 0; j < pooled_[1]; ++j) {
        const auto [left, right] = range(box[0], box[2], j, pooled_[1], shape[3]);
        T greatest = top < bottom && left < right ? -INFINITY : 0;
        for (int64_t row = top; row < bottom && left < right; ++row) {
          for (int64_t column = left; column < right; ++column) {
            greatest = greater_of(greatest, plane[row * shape[3] + column]);
          }
        }
        *y++ = greatest;
      }
    }
  }

  Shape pooled_;
  double scale_;
};

EPKIT_KERNEL(MaxRoiPool, "MaxRoiPool");

}  // namespace
}  // namespace epkit
