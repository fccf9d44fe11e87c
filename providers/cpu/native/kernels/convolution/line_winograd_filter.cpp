// Winograd's method along one axis, for dense kernels of any size and dilation.
//
// Each line of the kernel is cut into segments of 3 taps. A segment takes 6 products for a tile of
// 4 outputs where the direct method takes 12, and the segments' products are summed before they are
// transformed back. As for squares, a tile whose pixels differ too much uses the direct method.
#include "kernels/convolution/window_lines.h"
#include "kernels/convolution/winograd.h"

namespace epkit::winograd {
namespace {

constexpr int kTaps = 3, kOutputs = 4, kPoints = 6;
// Segments are transformed and multiplied in batches of about this many channels.
constexpr int64_t kBatchDepth = 384;
constexpr int64_t kMaxBlockTiles = 96;

// Its outputs are one dilation apart, so that their windows overlap.
struct Tile {
  WindowLines::Place place;
  int64_t row, column;  // Of the first output. Rows are numbered across the batch.
  float largest = 0;    // Of the pixels that have been transformed.
};

struct Segment {
  int64_t line, first_tap, taps;
};

struct Batch {
  std::vector<Segment> segments;
  // The last point is the product with a segment's third tap. Those without one come last.
  int64_t whole_segments = 0;
  PackedWeights weights[kPoints];
};

class LineWinogradFilter final : public Filter {
 public:
  LineWinogradFilter(const FilterShape& shape, const float* weights, const float* scale)
      : inputs_(shape.inputs()),
        outputs_(shape.outputs()),
        width_(shape.kernel.back()),
        taps_(shape.kernel.count()),
        zeros_(std::max(inputs_, outputs_)),
        direct_(make_gemm_filter(shape, weights, scale)) {
    const int64_t per_batch = std::max<int64_t>(kBatchDepth / inputs_, 1);
    for (int64_t tap = 0; tap < width_; tap += kTaps) {
      for (int64_t line = 0; line < taps_ / width_; ++line) {
        if (batches_.empty() || std::ssize(batches_.back().segments) == per_batch) {
          batches_.emplace_back();
        }
        batches_.back().segments.push_back({line, tap, std::min<int64_t>(kTaps, width_ - tap)});
        batches_.back().whole_segments += tap + kTaps <= width_;
      }
    }
    const HeapArray<float> by_tap(taps_ * inputs_ * outputs_);  // [input, tap, output]
    const auto measure = [&] {
      simd::table().transpose(weights, inputs_ * taps_, by_tap.data(), outputs_, outputs_,
                              inputs_ * taps_);
      for (int64_t row = 0; scale && row < inputs_ * taps_; ++row) {
        float* const taps = by_tap.data() + row * outputs_;
        std::transform(taps, taps + outputs_, scale, taps, std::multiplies());
      }
      gain_ = simd::table().largest_magnitude(by_tap.data(), taps_ * inputs_ * outputs_) * inputs_ *
              taps_;
    };
    packing::pack_or_restore(measure, gain_);
    for (Batch& batch : batches_) {
      transform_weights(by_tap.data(), batch);
    }
  }

  void convolve(Run& run, const Convolution& c) const override {
    const int64_t width = c.window.output.back(), step = c.window.dilations.back();
    // A span of 4 dilations holds as many tiles as a dilation has pixels.
    const int64_t span = kOutputs * step;
    const int64_t across = width / span * step + std::min(width % span, step);
    const int64_t count = c.pixels() / width * across;
    const bool tiles_are_full = 3 * kOutputs * across <= 4 * width;
    if (count < kMinBlockTiles || !tiles_are_full || c.window.input.count() == 0) {
      return direct_->convolve(run, c);
    }
    const double work = c.pixels() * taps_ * (inputs_ * outputs_ / 16.0);
    const int threads = std::min<int64_t>(run.threads_for(work), 2 * count / kMinBlockTiles);
    const int64_t fitting = kBlockFloats / (2 * kPoints * (depth_of(batches_[0]) + outputs_));
    const int64_t block_tiles = std::clamp(fitting, kMinBlockTiles, kMaxBlockTiles);
    const int64_t blocks = round_up(ceil_div(count, block_tiles), threads);
    const WindowLines lines(c.window);
    run.parallel(blocks, threads, [&](int64_t block, Worker& worker) {
      const int64_t first = count * block / blocks;
      const Scratch<Tile> tiles = worker.scratch<Tile>(count * (block + 1) / blocks - first);
      for (int64_t i = 0; i < tiles.size(); ++i) {
        const int64_t row = (first + i) / across, along = (first + i) % across;
        tiles[i] = {lines.place(row), row, along / step * span + along % step};
      }
      convolve_block(worker, c, lines, tiles.span());
    });
  }

 private:
  int64_t depth_of(const Batch& batch) const { return std::ssize(batch.segments) * inputs_; }

  int64_t depth_of(const Batch& batch, int point) const {
    return point + 1 < kPoints ? depth_of(batch) : batch.whole_segments * inputs_;
  }

  void transform_weights(const float* by_tap, Batch& batch) const {
    const int64_t size = depth_of(batch) * outputs_;
    const HeapArray<float> points(kPoints * size);
    for (int64_t row = 0; row < depth_of(batch) && !packing::replaying(); ++row) {
      const Segment& segment = batch.segments[row / inputs_];
      const int64_t first = row % inputs_ * taps_ + segment.line * width_ + segment.first_tap;
      const float* places[kTaps];
      for (int tap = 0; tap < kTaps; ++tap) {
        places[tap] = tap < segment.taps ? by_tap + (first + tap) * outputs_ : zeros_.data();
      }
      simd::table().winograd_line.weights(places, outputs_, points.data() + row * outputs_, size);
    }
    for (int point = 0; point < kPoints; ++point) {
      batch.weights[point] =
          PackedWeights({points.data() + point * size, depth_of(batch, point), outputs_, outputs_});
    }
  }

  void convolve_block(Worker& worker, const Convolution& c, const WindowLines& lines,
                      std::span<Tile> tiles) const {
    const int64_t count = std::ssize(tiles);
    const Points y(worker, kPoints, count, outputs_);
    for (const Batch& batch : batches_) {
      const Points x(worker, kPoints, count, depth_of(batch));
      for (int64_t i = 0; i < count; ++i) {
        transform_input(c, lines, batch, tiles[i], x.at(0, i), x.stride);
      }
      for (int point = 0; point < kPoints; ++point) {
        const MatrixRows rows({x.at(point, 0), count, depth_of(batch, point), x.channels});
        gemm(worker, rows, count, batch.weights[point],
             {.c = y.at(point, 0), .stride = outputs_, .accumulate = &batch != &batches_[0]});
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      write_tile(worker, c, lines, tiles[i], y.at(0, i), y.stride);
    }
  }

  // The channels of the pixel under a tap of a tile's first window, or zeros for padding.
  const float* pixel_at(const Convolution& c, const Tile& tile, int64_t row_start,
                        int64_t tap) const {
    const int64_t column =
        tile.column - c.window.pads_before.back() + tap * c.window.dilations.back();
    const bool inside = row_start >= 0 && column >= 0 && column < c.window.input.back();
    return inside ? c.x + (row_start + column) * inputs_ : zeros_.data();
  }

  void transform_input(const Convolution& c, const WindowLines& lines, const Batch& batch,
                       Tile& tile, float* points, int64_t stride) const {
    for (const Segment& segment : batch.segments) {
      const int64_t row_start = lines.first_pixel(tile.place, segment.line);
      const float* places[kPoints];
      for (int place = 0; place < kPoints; ++place) {
        const bool is_read = place < segment.taps + kOutputs - 1;
        places[place] =
            is_read ? pixel_at(c, tile, row_start, segment.first_tap + place) : zeros_.data();
      }
      const float largest = simd::table().winograd_line.input(places, inputs_, points, stride);
      tile.largest = greater_of(tile.largest, largest);
      points += inputs_;
    }
  }

  // A lower bound on the largest magnitude in each of a tile's `count` windows. In any line, every
  // window holds the centre of the second or of the third. In a short tile the last stands in.
  float least_of_centre(const Convolution& c, const WindowLines& lines, const Tile& tile,
                        int64_t count) const {
    int64_t row_start = lines.first_pixel(tile.place, lines.count / 2);
    for (int64_t line = 0; line < lines.count && row_start < 0; ++line) {
      row_start = lines.first_pixel(tile.place, line);
    }
    const auto centre_of = [&](int64_t window) {
      const int64_t tap = width_ / 2 + std::min(window, count - 1);
      return simd::table().largest_magnitude(pixel_at(c, tile, row_start, tap), inputs_);
    };
    return std::min(centre_of(1), centre_of(2));
  }

  void write_tile(Worker& worker, const Convolution& c, const WindowLines& lines, const Tile& tile,
                  const float* points, int64_t stride) const {
    const int64_t width = c.window.output.back(), step = c.window.dilations.back();
    const int64_t first = tile.row * width + tile.column;
    const int64_t count = std::min<int64_t>(kOutputs, ceil_div(width - tile.column, step));
    if (is_uneven(tile.largest, least_of_centre(c, lines, tile, count), gain_)) {
      const int64_t together = step == 1 ? count : 1;
      for (int64_t pixel = first; pixel < first + count * step; pixel += together * step) {
        direct_->convolve_part(worker, {c.window, c.batch, c.x, c.out.at(pixel, 0)}, pixel,
                               together);
      }
      return;
    }
    int64_t offsets[kOutputs];
    for (int place = 0; place < kOutputs; ++place) {
      offsets[place] = place < count ? (first + place * step) * outputs_ : -1;
    }
    simd::table().winograd_line.output({.points = points,
                                        .stride = stride,
                                        .channels = outputs_,
                                        .offsets = offsets,
                                        .y = c.out.c,
                                        .bias = c.out.bias,
                                        .residual = c.out.residual,
                                        .activation = c.out.activation});
  }

  int64_t inputs_, outputs_, width_, taps_;
  std::vector<float> zeros_;
  std::unique_ptr<Filter> direct_;
  std::vector<Batch> batches_;
  float gain_ = 0;
};

// For a kernel of one column, which is how TensorFlow exports a convolution over time. The image is
// taken as a single line, in which the pixel below another is one width further on.
class ColumnFilter final : public Filter {
 public:
  ColumnFilter(const FilterShape& shape, const float* weights, const float* scale)
      : line_(FilterShape({shape.outputs(), shape.inputs(), shape.kernel[0]}, 1), weights, scale) {}

  void convolve(Run& run, const Convolution& c) const override {
    const Window& image = c.window;
    if (image.strides != Shape{1, 1} || image.input[1] != image.output[1]) {
      throw std::logic_error("a kernel of one column has a stride, or padding at the sides");
    }
    const auto in_pixels = [&](const Shape& rows) {
      return Shape{checked_mul(rows[0], image.input[1])};
    };
    const Window line = {.input = in_pixels(image.input),
                         .kernel = {image.kernel[0]},
                         .output = in_pixels(image.output),
                         .strides = {1},
                         .dilations = in_pixels(image.dilations),
                         .pads_before = in_pixels(image.pads_before),
                         .pads_after = in_pixels(image.pads_after)};
    line_.convolve(run, {line, c.batch, c.x, c.out});
  }

 private:
  LineWinogradFilter line_;
};

}  // namespace

std::unique_ptr<Filter> make_line_winograd_filter(const FilterShape& shape, const float* weights,
                                                  const float* scale) {
  const bool is_column = shape.kernel.rank() == 2 && shape.kernel[1] == 1;
  const int64_t length = is_column ? shape.kernel[0] : shape.kernel.back();
  if (shape.groups != 1 || shape.kernel.rank() > 2 || length < kTaps) {
    throw std::logic_error("Winograd's method was chosen for a filter that it does not fit");
  }
  if (is_column) {
    return std::make_unique<ColumnFilter>(shape, weights, scale);
  }
  return std::make_unique<LineWinogradFilter>(shape, weights, scale);
}

}  // namespace epkit::winograd
