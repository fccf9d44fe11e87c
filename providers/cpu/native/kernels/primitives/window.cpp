#include "kernels/primitives/window.h"

#include "simd/table.h"

namespace epkit {
namespace {

// Keeps all arithmetic on positions far from overflow.
constexpr int64_t kMaxAttribute = INT32_MAX;

Shape per_axis(const Shape& given, int rank, int64_t lowest, const char* name) {
  if (given.rank() == 0) {
    return Shape::filled(rank, lowest);
  }
  require(given.rank() == rank, name, " ", given, " does not fit ", rank, " spatial axes");
  for (int64_t value : given) {
    require(value >= lowest && value <= kMaxAttribute, name, " ", given, " is out of range");
  }
  return given;
}

int64_t reach(const Window& window, int axis) {
  return (window.kernel[axis] - 1) * window.dilations[axis] + 1;
}

// The taps along one axis that land inside the input, for a window that starts at `origin`.
struct TapRange {
  int64_t origin, first, end;
};

TapRange taps_inside(const Window& window, int axis, int64_t position) {
  const int64_t origin = position * window.strides[axis] - window.pads_before[axis];
  const int64_t dilation = window.dilations[axis];
  const auto taps_before = [&](int64_t limit) {
    const int64_t distance = limit - origin;
    const int64_t count = dilation == 1 ? distance : ceil_div(distance, dilation);
    return std::clamp<int64_t>(count, 0, window.kernel[axis]);
  };
  return {origin, taps_before(0), taps_before(window.input[axis])};
}

void collect_taps(const Window& window, const TapRange* ranges, int axis, Tap outer,
                  std::vector<Tap>& taps) {
  const TapRange& range = ranges[axis];
  for (int64_t step = range.first; step < range.end; ++step) {
    const Tap tap{outer.index * window.kernel[axis] + step,
                  outer.pixel * window.input[axis] + range.origin + step * window.dilations[axis]};
    if (axis + 1 == window.rank()) {
      taps.push_back(tap);
    } else {
      collect_taps(window, ranges, axis + 1, tap, taps);
    }
  }
}

template <class T>
void copy_block(const T* source, int64_t source_stride, T* target, int64_t target_stride,
                int64_t rows, int64_t columns) {
  if constexpr (std::is_same_v<T, float>) {
    simd::table().copy_rows(source, source_stride, target, target_stride, rows, columns);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(source + row * source_stride, columns, target + row * target_stride);
    }
  }
}

}  // namespace

bool Window::is_pointwise() const {
  return kernel.count() == 1 && strides.count() == 1 && input == output &&
         pads_before == Shape::filled(rank(), 0);
}

Shape Window::output_shape(int64_t batch, int64_t channels) const {
  Shape shape = output;
  shape.insert(0, batch);
  shape.push_back(channels);
  return shape;
}

WindowOptions::WindowOptions(const Setup& setup)
    : auto_pad_(
          setup.text("auto_pad").empty()
              ? AutoPad::kNotSet
              : setup.choice<AutoPad>("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"})),
      kernel_shape_(setup.shape("kernel_shape")),
      strides_(setup.shape("strides")),
      dilations_(setup.shape("dilations")),
      pads_(setup.integers("pads")),
      ceil_mode_(setup.flag("ceil_mode")) {}

Window WindowOptions::unplaced(const Shape& x, const Shape& kernel) const {
  const int rank = x.rank() - 2;
  require(rank >= 1, "the input needs a batch, a channel and a spatial axis, but has rank ",
          x.rank());
  require(kernel.rank() == rank, "a kernel of ", kernel, " does not fit ", rank, " spatial axes");
  require(kernel_shape_.rank() == 0 || kernel_shape_ == kernel, "kernel_shape is ", kernel_shape_,
          " but the weights have ", kernel);
  require(pads_.empty() || std::ssize(pads_) == 2 * rank, "pads must have ", 2 * rank, " entries");
  const bool explicit_pads = auto_pad_ == AutoPad::kNotSet && !pads_.empty();
  const auto pads_from = [&](int first) {
    const Shape given = explicit_pads ? Shape(std::span(pads_).subspan(first, rank)) : Shape();
    return per_axis(given, rank, 0, "pads");
  };
  kernel.count();
  return {.input = x.slice(1, rank + 1),
          .kernel = per_axis(kernel, rank, 1, "the kernel"),
          .output = x.slice(1, rank + 1),
          .strides = per_axis(strides_, rank, 1, "strides"),
          .dilations = per_axis(dilations_, rank, 1, "dilations"),
          .pads_before = pads_from(0),
          .pads_after = pads_from(rank)};
}

void WindowOptions::split_padding(Window& window, int axis, int64_t total) const {
  const int64_t half = total >> 1;  // Rounds down, also below zero.
  window.pads_before[axis] = auto_pad_ == AutoPad::kSameUpper ? half : total - half;
  window.pads_after[axis] = total - window.pads_before[axis];
}

Window WindowOptions::slide(const Shape& x, const Shape& kernel, ShortAxis short_axis) const {
  Window window = unplaced(x, kernel);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t size = window.input[axis];
    const int64_t stride = window.strides[axis];
    int64_t& output = window.output[axis];
    if (auto_pad_ == AutoPad::kSameUpper || auto_pad_ == AutoPad::kSameLower) {
      output = ceil_div(size, stride);
      const int64_t missing = (output - 1) * stride + reach(window, axis) - size;
      split_padding(window, axis, std::max<int64_t>(missing, 0));
      continue;
    }
    const int64_t padded = size + window.pads_before[axis] + window.pads_after[axis];
    const int64_t slack = padded - reach(window, axis);
    const bool may_overhang = short_axis == ShortAxis::kAllowed && size > 0;
    require(slack >= 0 || (may_overhang && slack > -2 * stride), "a window that spans ",
            reach(window, axis), " does not fit an axis of ", padded, " with its padding");
    if (slack < 0) {
      output = slack > -stride ? 1 : 0;
      continue;
    }
    const bool round_up = ceil_mode_ && auto_pad_ == AutoPad::kNotSet;
    output = (round_up ? ceil_div(slack, stride) : slack / stride) + 1;
    // Rounding up adds no window that would start beyond the input.
    if (round_up && (output - 1) * stride >= size + window.pads_before[axis]) {
      --output;
    }
  }
  return window;
}

Window WindowOptions::unslide(const Shape& x, const Shape& kernel, const Shape& output_padding,
                              const Shape& output_size) const {
  Window window = unplaced(x, kernel);
  const Shape extra = per_axis(output_padding, window.rank(), 0, "output_padding");
  const Shape wanted = per_axis(output_size, window.rank(), 0, "output_shape");
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t stretched = checked_mul(window.output[axis], window.strides[axis]);
    const int64_t full =
        checked_add(stretched - window.strides[axis], reach(window, axis) + extra[axis]);
    int64_t& size = window.input[axis];
    if (output_size.rank() > 0) {
      size = wanted[axis];
    } else if (auto_pad_ == AutoPad::kSameUpper || auto_pad_ == AutoPad::kSameLower) {
      size = stretched;
    } else {
      size = full - window.pads_before[axis] - window.pads_after[axis];
      require(size >= 0, "pads are larger than the output");
      continue;
    }
    split_padding(window, axis, std::max<int64_t>(full - size, 0));
  }
  return window;
}

void for_each_stretch(const Window& window, int64_t begin, int64_t end,
                      FunctionRef<void(const Stretch&)> visit) {
  if (begin >= end) {
    return;
  }
  const int last = window.rank() - 1;
  // The last position whose window ends inside the input.
  const int64_t last_whole =
      (window.input[last] + window.pads_before[last] - reach(window, last)) / window.strides[last];
  Stretch stretch{.first = begin, .count = 0, .position = window.output, .taps = {}};
  Shape& position = stretch.position;
  int64_t image = begin;
  for (int axis = last; axis >= 0; --axis) {
    position[axis] = image % window.output[axis];
    image /= window.output[axis];
  }
  TapRange ranges[kMaxRank];
  for (; stretch.first < end; stretch.first += stretch.count) {
    for (int axis = 0; axis <= last; ++axis) {
      ranges[axis] = taps_inside(window, axis, position[axis]);
    }
    const bool whole = ranges[last].first == 0 && ranges[last].end == window.kernel[last];
    const int64_t stop = std::min(last_whole + 1, window.output[last]);
    stretch.count = whole ? std::min(stop - position[last], end - stretch.first) : 1;
    stretch.taps.clear();
    if (std::all_of(ranges, ranges + last + 1,
                    [](auto range) { return range.first < range.end; })) {
      collect_taps(window, ranges, 0, {0, image}, stretch.taps);
    }
    visit(stretch);

    position[last] += stretch.count;
    for (int axis = last; axis >= 0 && position[axis] == window.output[axis]; --axis) {
      position[axis] = 0;
      ++(axis > 0 ? position[axis - 1] : image);
    }
  }
}

template <class T>
void Patches<T>::gather(int64_t row, int64_t rows, int64_t k, int64_t depth, T* target,
                        int64_t target_stride) const {
  const int64_t source_stride = window.strides.back() * pixel_stride;
  for_each_stretch(window, row, row + rows, [&](const Stretch& stretch) {
    T* const block = target + (stretch.first - row) * target_stride;
    int64_t filled = k;
    const auto pad_to = [&](int64_t column) {
      for (int64_t pixel = 0; filled < column && pixel < stretch.count; ++pixel) {
        std::fill_n(block + pixel * target_stride + (filled - k), column - filled, padding);
      }
    };
    for (auto tap = stretch.taps.begin(); tap != stretch.taps.end();) {
      // Taps that are neighbours both in the input and in the row are copied as one.
      const Tap first = *tap;
      int64_t joined = 1;
      while (++tap != stretch.taps.end() && channels == pixel_stride &&
             tap->index == first.index + joined && tap->pixel == first.pixel + joined) {
        ++joined;
      }
      const int64_t from = std::max(first.index * channels, k);
      const int64_t to = std::min((first.index + joined) * channels, k + depth);
      if (from < to) {
        pad_to(from);
        copy_block(x + first.pixel * pixel_stride + (from - first.index * channels), source_stride,
                   block + (from - k), target_stride, stretch.count, to - from);
        filled = to;
      }
    }
    pad_to(k + depth);
  });
}

template struct Patches<float>;
template struct Patches<double>;
template struct Patches<uint8_t>;

}  // namespace epkit
