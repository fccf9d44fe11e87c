// MatMulNBits: floats times weights of 2, 4 or 8 bits, which stay that small in memory.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "kernels/primitives/epilogue.h"
#include "kernels/primitives/gemm.h"
#include "kernels/quantized/low_bit_weights.h"

namespace epkit {
namespace {

enum Input { kA, kB, kBias, kResidual, kScales, kZeros };

// With more rows than this, turning a panel into floats once beats unpacking it for each row.
constexpr int64_t kMaxRowsUnexpanded = 3;

// Adds the bias and the residual to `sums` in place, and stores their activation. The sums have a
// buffer of their own because the output's memory may hold the residual.
void finish(float* sums, int64_t stride, int64_t rows, int64_t columns, const GemmOutput& out) {
  const simd::Table& table = simd::table();
  for (int64_t row = 0; row < rows; ++row, sums += stride) {
    const GemmOutput line = out.at(row, 0);
    for (const float* addend : {line.bias, line.residual}) {
      if (addend) {
        table.arithmetic(simd::Arithmetic::kAdd, sums, 1, addend, 1, sums, columns);
      }
    }
    table.activate(out.activation, sums, line.c, columns);
  }
}

// `multiply_packed` takes the zero points out of its sums afterwards. Where those sums overflow, as
// they do for an infinity, that would leave NaN.
bool can_multiply_packed(const float* a, int64_t rows, const LowBitLayout& layout) {
  if (rows > kMaxRowsUnexpanded) {
    return false;
  }
  float low = 0, high = 0;
  simd::quantized_table().extend_range(a, rows * layout.depth, &low, &high);
  return std::max(-low, high) < FLT_MAX / layout.block_size / (2 << layout.bits);
}

// Row by row, straight from the packed weights.
void multiply_packed(Run& run, const float* a, int64_t rows, const LowBitWeights& weights,
                     const GemmOutput& out) {
  const simd::Table& table = simd::table();
  const LowBitLayout& layout = weights.layout();
  const int64_t depth = layout.depth, padded = layout.padded_depth();
  const int64_t pitch = padded + layout.blocks;
  const Scratch<float> prepared = run.scratch<float>(rows * pitch);
  float factors[16];
  for (int k = 0; k < 16; ++k) {
    factors[k] = 1.0f / (1 << (k * layout.bits % 16));
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* const x = prepared.data() + row * pitch;
    std::fill(std::copy_n(a + row * depth, depth, x), x + padded, 0.0f);
    for (int64_t block = 0; block < layout.blocks; ++block) {
      x[padded + block] = table.sum(x + block * layout.block_size, layout.block_size);
    }
    for (int64_t start = 0; start < padded; start += 16) {
      std::transform(factors, factors + 16, x + start, x + start, std::multiplies());
    }
  }

  const int64_t width = low_bit_panel_width();
  const double work = rows * depth * (width / 4.0);
  run.parallel_ranges(ceil_div(layout.columns, width), work, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t columns = std::min(width, layout.columns - panel * width);
      for (int64_t row = 0; row < rows; ++row) {
        float sums[simd::kMaxLowBitPanelWidth];
        const float* const x = prepared.data() + row * pitch;
        table.quantized->low_bit_gemv(weights.part(panel, 0, padded), x, x + padded, sums);
        finish(sums, width, 1, columns, out.at(row, panel * width));
      }
    }
  });
}

// Expands the weights to floats, one cache-sized block at a time, for the float product.
void multiply_expanded(Run& run, const float* a, int64_t rows, const LowBitWeights& weights,
                       const GemmOutput& out) {
  constexpr int64_t kDepth = 256, kRows = 192, kColumns = 128;
  const simd::Table& table = simd::table();
  const LowBitLayout& layout = weights.layout();
  const int64_t width = table.panel_width;
  const int64_t strips = ceil_div(layout.columns, kColumns);
  const int64_t row_blocks = ceil_div(rows, kRows);
  const int threads = run.threads_for((rows / 8.0 + 1) * layout.depth * layout.columns);
  run.parallel(row_blocks * strips, threads, [&](int64_t task, Worker& worker) {
    const int64_t row = rows * (task / strips) / row_blocks;
    const int64_t first = task % strips * kColumns;
    const int64_t end = std::min(first + kColumns, layout.columns);
    simd::GemmBlock block = {};
    block.rows = rows * (task / strips + 1) / row_blocks - row;
    const Scratch<float> expanded = worker.scratch<float>(kDepth * width);
    const Scratch<float> inputs = worker.scratch<float>(block.rows * kDepth);
    const Scratch<float> sums = worker.scratch<float>(block.rows * kColumns);
    block.a = inputs.data();
    block.a_stride = kDepth;
    block.b = expanded.data();
    block.c_stride = kColumns;
    for (int64_t k = 0; k < layout.depth; k += kDepth) {
      const int64_t padded = std::min(kDepth, layout.padded_depth() - k);
      block.depth = std::min(kDepth, layout.depth - k);
      block.accumulate = k > 0;
      table.copy_rows(a + row * layout.depth + k, layout.depth, inputs.data(), kDepth, block.rows,
                      block.depth);
      for (int64_t column = first; column < end; column += width) {
        block.columns = std::min(width, end - column);
        block.c = &sums[column - first];
        table.quantized->low_bit_expand(weights.part(column / low_bit_panel_width(), k, padded),
                                        column % low_bit_panel_width(),
                                        round_up(block.columns, table.lanes), expanded.data());
        table.gemm(block);
      }
    }
    finish(sums.data(), kColumns, block.rows, end - first, out.at(row, first));
  });
}

// Rounds a block to int8, with a scale that makes its largest magnitude 127.
void quantize_block(const float* x, int64_t count, simd::NibbleStep* steps, int64_t step_count) {
  constexpr int kDepth = simd::NibbleStep::kDepth;
  const simd::QuantizedTable& table = simd::quantized_table();
  float low = 0, high = 0;
  table.extend_range(x, count, &low, &high);
  // Rounding to int8 would lose a NaN, so detect one through the sum and make the scale NaN.
  const float scale =
      std::isnan(simd::table().sum(x, count)) ? NAN : std::max(-low, high) / INT8_MAX;
  for (int64_t index = 0; index < step_count; ++index) {
    int8_t bytes[kDepth] = {};
    if (const int64_t start = index * kDepth; start < count && scale > 0) {
      table.quantize(x + start, scale, {0, -INT8_MAX, INT8_MAX}, reinterpret_cast<uint8_t*>(bytes),
                     std::min<int64_t>(kDepth, count - start));
    }
    simd::NibbleStep& step = steps[index];
    for (int k = 0; k < kDepth; k += 8) {
      for (int i = 0; i < 4; ++i) {
        step.inputs[k + i] = bytes[k + 2 * i];
        step.inputs[k + 4 + i] = bytes[k + 2 * i + 1];
      }
    }
    step.scale = scale;
    step.sum = scale * std::accumulate(bytes, bytes + kDepth, 0);
  }
}

// With A rounded to int8, block by block.
void multiply_bytes(Run& run, const float* a, int64_t rows, const LowBitWeights& weights,
                    const GemmOutput& out) {
  constexpr int64_t kRows = 32;
  const LowBitLayout& layout = weights.layout();
  const int64_t block_steps = layout.block_size / simd::NibbleStep::kDepth;
  const int64_t row_steps = layout.blocks * block_steps;
  const auto steps = run.scratch<simd::NibbleStep>(checked_mul(rows, row_steps));
  run.parallel_ranges(rows * layout.blocks, 4.0 * layout.block_size,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t block = begin; block < end; ++block) {
                          const int64_t k = block % layout.blocks * layout.block_size;
                          quantize_block(a + block / layout.blocks * layout.depth + k,
                                         std::min(layout.block_size, layout.depth - k),
                                         &steps[block * block_steps], block_steps);
                        }
                      });

  const int64_t width = low_bit_panel_width();
  const int64_t panels = ceil_div(layout.columns, width);
  const double work = (std::min(rows, kRows) + 1) * layout.depth * (width / 16.0);
  run.parallel_ranges(ceil_div(rows, kRows) * panels, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / panels * kRows, panel = task % panels;
      const int64_t height = std::min(kRows, rows - row);
      alignas(kAlignment) float sums[kRows * simd::kMaxLowBitPanelWidth];
      simd::quantized_table().nibble_gemm(weights.part(panel, 0, layout.padded_depth()),
                                          &steps[row * row_steps], height, sums);
      finish(sums, width, height, std::min(width, layout.columns - panel * width),
             out.at(row, panel * width));
    }
  });
}

// Inputs as for MatMul, then the weights' scales and zero points.
class LowBitMatMul final : public Kernel {
 public:
  explicit LowBitMatMul(Setup& setup) : layout_(setup), epilogue_(setup, kResidual) {
    constexpr int64_t kInt8Accuracy = 4;
    in_bytes_ = setup.integer("accuracy_level") == kInt8Accuracy && layout_.bits == 4 &&
                layout_.block_size >= simd::NibbleStep::kDepth &&
                simd::quantized_table().nibble_gemm;
    const Tensor* b = setup.constant(kB);
    const Tensor* scales = setup.constant(kScales);
    if (!setup.flag("variable_zeros") && b && !b->empty() && scales) {
      weights_.emplace(layout_, *b, *scales, setup.constant(kZeros));
      for (const int input : {kB, kScales, kZeros}) {
        if (setup.constant(input)) {
          setup.consume(input);
        }
      }
    }
  }

  void run(Call& call) const override {
    const Tensor& a = call.input(kA);
    require(a.rank() > 0 && a.dim(-1) == layout_.depth, "cannot multiply ", a.shape(), " by ",
            Shape{layout_.depth, layout_.columns});
    const int64_t rows = a.shape().count(0, a.rank() - 1);
    Shape shape = a.shape();
    shape.back() = layout_.columns;
    const float* bias = per_channel<float>(call.optional_input(kBias), layout_.columns, "bias");
    epilogue_.produce(call, shape, [&](float* y, const float* residual, const auto& activation) {
      const GemmOutput out{y, layout_.columns, bias, residual, activation};
      // Empty weights stand for a projection that is left out.
      if (!weights_ && call.input(kB).empty()) {
        return gemm(call.run, MatrixRows({y, rows, 0, 0}), rows,
                    {{y, size_t{0}}, 0, layout_.columns}, out);
      }
      std::optional<LowBitWeights> fresh;
      if (!weights_) {
        fresh.emplace(layout_, call.input(kB), call.input(kScales), call.optional_input(kZeros));
      }
      const float* const x = a.data<float>();
      const auto multiply = in_bytes_                               ? multiply_bytes
                            : can_multiply_packed(x, rows, layout_) ? multiply_packed
                                                                    : multiply_expanded;
      multiply(call.run, x, rows, fresh ? *fresh : *weights_, out);
    });
  }

 private:
  LowBitLayout layout_;
  Epilogue epilogue_;
  bool in_bytes_;
  std::optional<LowBitWeights> weights_;
};

EPKIT_KERNEL(LowBitMatMul, "LowBitMatMul");

}  // namespace
}  // namespace epkit
