#include "kernels/quantized/low_bit_product.h"

#include <cfloat>

namespace epkit {
namespace {

constexpr int64_t kMaxTileColumns = 128;
// Not a power of two, at which the rows of a tile would fall into few cache sets.
constexpr int64_t kSumsStride = kMaxTileColumns + 16;

// A part of one product's result. Its columns start at a panel.
struct Tile {
  int64_t row, rows;
  int64_t column, columns;
};

// The three methods below each prepare A once, and then give the sums of any tile.

// Row by row, straight from the packed weights.
class FewRows {
 public:
  // With more, turning a panel into floats once beats unpacking it for each row.
  static constexpr int64_t kMaxTileRows = 3;
  static double work_per_weight(int64_t rows) { return rows / 4.0; }

  // The zero points are taken out of the sums afterwards. Where those sums overflow, as they do for
  // an infinity, that would leave NaN.
  static bool suits(const float* a, int64_t rows, const LowBitLayout& layout) {
    if (rows > kMaxTileRows) {
      return false;
    }
    float low = 0, high = 0;
    simd::quantized_table().extend_range(a, rows * layout.depth, &low, &high);
    return std::max(-low, high) < FLT_MAX / layout.block_size / (2 << layout.bits);
  }

  FewRows(Worker& worker, const float* a, int64_t rows, const LowBitLayout& layout)
      : padded_(layout.padded_depth()),
        pitch_(padded_ + layout.blocks),
        prepared_(worker.scratch<float>(rows * pitch_)) {
    float factors[16];
    for (int k = 0; k < 16; ++k) {
      factors[k] = 1.0f / (1 << (k * layout.bits % 16));
    }
    for (int64_t row = 0; row < rows; ++row) {
      float* const x = prepared_.data() + row * pitch_;
      std::fill(std::copy_n(a + row * layout.depth, layout.depth, x), x + padded_, 0.0f);
      for (int64_t block = 0; block < layout.blocks; ++block) {
        x[padded_ + block] = simd::table().sum(x + block * layout.block_size, layout.block_size);
      }
      for (int64_t start = 0; start < padded_; start += 16) {
        std::transform(factors, factors + 16, x + start, x + start, std::multiplies());
      }
    }
  }

  void sum(Worker&, const LowBitWeights& weights, const Tile& tile, float* sums) const {
    const int64_t width = low_bit_panel_width();
    for (int64_t column = 0; column < tile.columns; column += width) {
      const simd::LowBitPanel panel = weights.part((tile.column + column) / width, 0, padded_);
      for (int64_t row = 0; row < tile.rows; ++row) {
        const float* const x = prepared_.data() + (tile.row + row) * pitch_;
        simd::quantized_table().low_bit_gemv(panel, x, x + padded_,
                                             sums + row * kSumsStride + column);
      }
    }
  }

 private:
  int64_t padded_, pitch_;
  Scratch<float> prepared_;
};

// Expands the weights to floats, one cache-sized block at a time, for the float product.
class ManyRows {
 public:
  static constexpr int64_t kMaxTileRows = 192;
  static double work_per_weight(int64_t rows) { return rows / 8.0 + 1; }

  explicit ManyRows(const float* a) : a_(a) {}

  void sum(Worker& worker, const LowBitWeights& weights, const Tile& tile, float* sums) const {
    constexpr int64_t kDepth = 256;
    const simd::Table& table = simd::table();
    const LowBitLayout& layout = weights.layout();
    const Scratch<float> expanded = worker.scratch<float>(kDepth * table.panel_width);
    const Scratch<float> inputs = worker.scratch<float>(tile.rows * kDepth);
    simd::GemmBlock block = {};
    block.rows = tile.rows;
    block.a = inputs.data();
    block.a_stride = kDepth;
    block.b = expanded.data();
    block.c_stride = kSumsStride;
    for (int64_t k = 0; k < layout.depth; k += kDepth) {
      const int64_t padded = std::min(kDepth, layout.padded_depth() - k);
      block.depth = std::min(kDepth, layout.depth - k);
      block.accumulate = k > 0;
      table.copy_rows(a_ + tile.row * layout.depth + k, layout.depth, inputs.data(), kDepth,
                      tile.rows, block.depth);
      for (int64_t done = 0; done < tile.columns; done += table.panel_width) {
        const int64_t column = tile.column + done;
        block.columns = std::min(table.panel_width, tile.columns - done);
        block.c = sums + done;
        table.quantized->low_bit_expand(weights.part(column / low_bit_panel_width(), k, padded),
                                        column % low_bit_panel_width(),
                                        round_up(block.columns, table.lanes), expanded.data());
        table.gemm(block);
      }
    }
  }

 private:
  const float* a_;
};

// Tiles of about equal height. A multiple of twelve rows suits the loops of every method.
int64_t tile_rows_for(int64_t rows, int64_t most) {
  return std::min(most, round_up(ceil_div(rows, ceil_div(rows, most)), 12));
}

// Integer dot products, with A rounded to int8.
class RoundedRows {
 public:
  static constexpr int64_t kMaxTileRows = 72;
  static double work_per_weight(int64_t rows) { return (rows + 1) / 16.0; }

  static bool suits(const LowBitLayout& layout) {
    return layout.bits >= 4 && layout.block_size >= simd::RoundedStep::kDepth &&
           simd::quantized_table().rounded_gemm;
  }

  // The rows of each tile are stored together, as [step][row].
  RoundedRows(Worker& worker, const float* a, int64_t rows, const LowBitLayout& layout)
      : row_steps_(layout.padded_depth() / simd::RoundedStep::kDepth),
        steps_(worker.scratch<simd::RoundedStep>(checked_mul(rows, row_steps_))) {
    const int64_t tile_rows = tile_rows_for(rows, kMaxTileRows);
    worker.parallel_ranges(rows, layout.depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t first = row / tile_rows * tile_rows;
        simd::quantized_table().round_row(a + row * layout.depth, layout.depth, layout.block_size,
                                          layout.bits, &steps_[first * row_steps_ + row - first],
                                          std::min(tile_rows, rows - first));
      }
    });
  }

  void sum(Worker&, const LowBitWeights& weights, const Tile& tile, float* sums) const {
    const int64_t width = low_bit_panel_width();
    for (int64_t column = 0; column < tile.columns; column += width) {
      simd::quantized_table().rounded_gemm(
          weights.part((tile.column + column) / width, 0, weights.layout().padded_depth()),
          &steps_[tile.row * row_steps_], tile.rows, sums + column, kSumsStride);
    }
  }

 private:
  int64_t row_steps_;
  Scratch<simd::RoundedStep> steps_;
};

// The sums have buffers of their own, because the output's memory may hold the residual.
void finish(const LowBitProduct& product, const Tile& tile, float* sums, float* up_sums) {
  const simd::Table& table = simd::table();
  const auto add = [&](float* target, const float* addend) {
    if (addend) {
      table.arithmetic(simd::Arithmetic::kAdd, target, 1, addend, 1, target, tile.columns);
    }
  };
  for (int64_t row = 0; row < tile.rows; ++row) {
    const GemmOutput out = product.out.at(tile.row + row, tile.column);
    float* const line = sums + row * kSumsStride;
    add(line, out.bias);
    add(line, out.residual);
    table.activate(out.activation, line, product.up ? line : out.c, tile.columns);
    if (product.up) {
      float* const up = up_sums + row * kSumsStride;
      add(up, product.up_bias ? product.up_bias + tile.column : nullptr);
      table.arithmetic(simd::Arithmetic::kMul, line, 1, up, 1, out.c, tile.columns);
    }
  }
}

// The tiles of all the products, numbered along their columns and then down their rows.
class Tiles {
 public:
  Tiles(std::span<const LowBitProduct> products, int64_t rows, int64_t most_rows)
      : products_(products), rows_(rows), height_(std::min(rows, tile_rows_for(rows, most_rows))) {
    // With few rows a product is short, and only narrow tiles share it out evenly.
    width_ = rows <= 8 ? low_bit_panel_width() : kMaxTileColumns;
    for (const LowBitProduct& product : products) {
      across_ += strips_of(product);
    }
  }

  int64_t count() const { return across_ * ceil_div(rows_, height_); }
  int64_t height() const { return height_; }

  std::pair<const LowBitProduct&, Tile> at(int64_t index) const {
    const LowBitProduct* product = products_.data();
    int64_t strip = index % across_;
    for (; strip >= strips_of(*product); ++product) {
      strip -= strips_of(*product);
    }
    const int64_t row = index / across_ * height_, column = strip * width_;
    const int64_t columns = std::min(width_, product->weights->layout().columns - column);
    return {*product, {row, std::min(height_, rows_ - row), column, columns}};
  }

 private:
  int64_t strips_of(const LowBitProduct& product) const {
    return ceil_div(product.weights->layout().columns, width_);
  }

  std::span<const LowBitProduct> products_;
  int64_t rows_, height_, width_;
  int64_t across_ = 0;
};

template <class Method>
void multiply_tiles(Worker& worker, const Method& method, int64_t rows,
                    std::span<const LowBitProduct> products) {
  constexpr double kWorkPerTask = 64 << 10;
  constexpr int kMinTasksPerThread = 8;
  double work = 0;
  for (const LowBitProduct& product : products) {
    const LowBitLayout& layout = product.weights->layout();
    work += Method::work_per_weight(rows) * layout.depth * layout.columns * (product.up ? 2 : 1);
  }
  const Tiles tiles(products, rows, Method::kMaxTileRows);
  const int threads = worker.threads_for(work);
  const int64_t tasks = std::min<double>(
      tiles.count(), std::max<double>(kMinTasksPerThread * threads, work / kWorkPerTask));
  worker.parallel(tasks, threads, [&](int64_t task, Worker& helper) {
    const Scratch<float> sums = helper.scratch<float>(2 * tiles.height() * kSumsStride);
    float* const up_sums = sums.data() + sums.size() / 2;
    const int64_t end = tiles.count() * (task + 1) / tasks;
    for (int64_t index = tiles.count() * task / tasks; index < end; ++index) {
      const auto [product, tile] = tiles.at(index);
      method.sum(helper, *product.weights, tile, sums.data());
      if (product.up) {
        method.sum(helper, *product.up, tile, up_sums);
      }
      finish(product, tile, sums.data(), up_sums);
    }
  });
}

}  // namespace

void multiply_low_bit(Worker& worker, const float* a, int64_t rows, InputPrecision precision,
                      std::span<const LowBitProduct> products) {
  if (rows == 0) {
    return;
  }
  const LowBitLayout& layout = products.front().weights->layout();
  require(layout.depth > 0, "K must be positive");
  if (precision == InputPrecision::kInt8 && RoundedRows::suits(layout)) {
    multiply_tiles(worker, RoundedRows(worker, a, rows, layout), rows, products);
  } else if (FewRows::suits(a, rows, layout)) {
    multiply_tiles(worker, FewRows(worker, a, rows, layout), rows, products);
  } else {
    multiply_tiles(worker, ManyRows(a), rows, products);
  }
}

}  // namespace epkit
