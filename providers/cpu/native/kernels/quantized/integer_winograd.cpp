#include "kernels/quantized/integer_winograd.h"

#include <numeric>

#include "kernels/quantized/bytes.h"

namespace epkit {
namespace {

constexpr int64_t kTaps = 9;
constexpr int64_t kSide = simd::kWinogradOutputSide;
constexpr int64_t kPoints = simd::kWinogradPoints;

// The output's tiles, numbered along lines and then through the batch, and their share in tasks. A
// task has a block of tiles and a part of the strips of columns.
struct Tiling {
  Tiling(const Run& run, int64_t batch, const Window& window, const IntegerWeights& weights)
      : down(ceil_div(window.output[0], kSide)),
        across(ceil_div(window.output[1], kSide)),
        tiles(batch * down * across),
        channels(weights.depth() / kTaps),
        strips(ceil_div(weights.columns(), kStripColumns)),
        threads(run.threads_for(1.0 * tiles * kPoints * channels * weights.columns() / 16)) {
    // A block's points should stay in the second-level cache. But each block transforms the weights
    // anew, so it should not be small either.
    constexpr int64_t kBlockBytes = 256 << 10, kMinTiles = 18, kMaxTiles = 36;
    const int64_t tile_bytes = kPoints * channels * sizeof(int16_t);
    blocks = ceil_div(tiles, std::clamp(kBlockBytes / tile_bytes, kMinTiles, kMaxTiles));
    // Until the threads have equal shares, the columns are split, and then the tiles again.
    parts = std::min<int64_t>(strips, threads / std::gcd(blocks, threads));
    blocks = std::min(tiles, round_up(blocks, ceil_div(threads, parts)));
  }

  int64_t down, across, tiles;
  int64_t channels, strips;
  int threads;
  int64_t blocks, parts;
};

class TileBlock {
 public:
  TileBlock(Worker& worker, const Tiling& tiling, const Window& window, int64_t index)
      : tiling_(tiling),
        window_(window),
        first_(tiling.tiles * index / tiling.blocks),
        count_(tiling.tiles * (index + 1) / tiling.blocks - first_),
        // Odd, so that the points of a tile fall into different sets of the cache.
        pitch_(count_ | 1),
        line_stride_(count_ * kSide * kStripColumns),
        points_(worker.scratch<int16_t>(round_up(tiling.channels, simd::kMaxWinogradChunk) *
                                        kPoints * pitch_)),
        products_(worker.scratch<int32_t>(kPoints * pitch_ * table_.integer_panel_width)),
        sums_(worker.scratch<int32_t>(kSide * line_stride_)) {}

  // `padding` is a pixel of zero points.
  void read(const Tensor& x, uint8_t zero, const uint8_t* padding) {
    const int64_t height = window_.input[0], width = window_.input[1];
    for (int64_t tile = 0; tile < count_; ++tile) {
      const auto [image, top, left] = corner_of(tile);
      const uint8_t* places[kPoints];
      for (int64_t place = 0; place < kPoints; ++place) {
        const int64_t line = top + place / simd::kWinogradInputSide - window_.pads_before[0];
        const int64_t at = left + place % simd::kWinogradInputSide - window_.pads_before[1];
        const bool inside = line >= 0 && line < height && at >= 0 && at < width;
        places[place] =
            inside ? x.raw<uint8_t>() + ((image * height + line) * width + at) * tiling_.channels
                   : padding;
      }
      table_.winograd_input(places, flip_of(x), zero, inputs(), tile);
    }
  }

  // The strip that starts at `column`.
  void multiply(const IntegerWeights& weights, int64_t column, const IntegerResult& result) {
    const int64_t columns = std::min(kStripColumns, weights.columns() - column);
    for (int64_t at = 0; at < columns; at += table_.integer_panel_width) {
      simd::IntegerBlock panel = {};
      weights.select_panel(column + at, panel);
      table_.winograd_gemm({.inputs = inputs(),
                            .columns = panel.columns,
                            .b = panel.b,
                            .b_zeros = panel.b_zeros,
                            .products = products_.data(),
                            .sums = &sums_[at],
                            .line_stride = line_stride_});
    }
    write(result, column, columns);
  }

 private:
  struct Corner {
    int64_t image, top, left;
  };

  Corner corner_of(int64_t tile) const {
    const int64_t line = (first_ + tile) / tiling_.across;
    return {line / tiling_.down, line % tiling_.down * kSide,
            (first_ + tile) % tiling_.across * kSide};
  }

  simd::WinogradInputs inputs() const { return {points_.data(), tiling_.channels, count_, pitch_}; }

  // Tiles that are side by side have their pixels in a row.
  void write(const IntegerResult& result, int64_t column, int64_t columns) const {
    const int64_t height = window_.output[0], width = window_.output[1];
    for (int64_t tile = 0; tile < count_;) {
      const auto [image, top, left] = corner_of(tile);
      const int64_t pixels = std::min(width - left, (count_ - tile) * kSide);
      for (int64_t line = 0; line < std::min(kSide, height - top); ++line) {
        result.write(&sums_[line * line_stride_ + tile * kSide * kStripColumns], kStripColumns,
                     (image * height + top + line) * width + left, pixels, column, columns);
      }
      tile += ceil_div(pixels, kSide);
    }
  }

  const simd::QuantizedTable& table_ = simd::quantized_table();
  const Tiling& tiling_;
  const Window& window_;
  const int64_t first_, count_, pitch_, line_stride_;
  const Scratch<int16_t> points_;
  const Scratch<int32_t> products_, sums_;
};

}  // namespace

bool suits_winograd(const FilterShape& shape) {
  constexpr int64_t kMinChannels = 16, kMaxChannels = 2048;
  return simd::quantized_table().winograd_gemm && shape.groups == 1 &&
         shape.kernel == Shape{3, 3} && shape.group_inputs >= kMinChannels &&
         shape.group_inputs <= kMaxChannels && shape.group_inputs % simd::kGroupDepth == 0;
}

double winograd_cost(const Run& run, int64_t batch, const Window& window,
                     const IntegerWeights& weights) {
  // What the transforms cost, in products: for a point of inputs, of weights and of outputs.
  constexpr double kInputCost = 4, kWeightCost = 3, kOutputCost = 8;
  const Tiling tiling(run, batch, window, weights);
  const double columns = weights.columns(), lanes = simd::table().lanes;
  // The method takes two vectors of columns, even where the direct one would take one.
  const double waste = 2 * std::ceil(columns / (2 * lanes)) / std::ceil(columns / lanes);
  const double tile = 1 + kInputCost * tiling.parts / columns + kOutputCost / tiling.channels;
  const double products = kPoints * waste * (tiling.tiles * tile + tiling.blocks * kWeightCost);
  return products / (kTaps * batch * window.output.count());
}

void winograd_convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                       const IntegerWeights& weights, IntegerResult& result) {
  const Tiling tiling(run, x.dim(0), window, weights);
  const Scratch<uint8_t> padding = run.scratch<uint8_t>(tiling.channels);
  std::ranges::fill(padding.span(), zero ^ flip_of(x));
  // The transform of the inputs subtracts their zero point.
  result.set_zero_point(0, weights.column_sums(), 0, weights.columns());
  run.parallel(tiling.blocks * tiling.parts, tiling.threads, [&](int64_t task, Worker& worker) {
    TileBlock block(worker, tiling, window, task / tiling.parts);
    block.read(x, zero, padding.data());
    const int64_t part = task % tiling.parts;
    const int64_t end = tiling.strips * (part + 1) / tiling.parts;
    for (int64_t strip = tiling.strips * part / tiling.parts; strip < end; ++strip) {
      worker.poll();
      block.multiply(weights, strip * kStripColumns, result);
    }
  });
}

}  // namespace epkit
