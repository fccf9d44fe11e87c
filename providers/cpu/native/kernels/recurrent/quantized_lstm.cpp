// com.microsoft.DynamicQuantizeLSTM: 8-bit weights, and activations quantized before each product.
#include "kernels/quantized/bytes.h"
#include "kernels/quantized/integer_gemm.h"
#include "kernels/recurrent/layer.h"
#include "runtime/packing.h"

namespace epkit {
namespace {

enum Input { kW = 1, kR, kWScale = 8, kWZero, kRScale, kRZero };

class IntegerProjection final : public Projection<float> {
 public:
  // `weights` is [directions, inputs, outputs], with parameters per direction or per output too.
  IntegerProjection(const Tensor& weights, const Tensor& scales, const Tensor& zeros, int direction)
      : weights_(matrix_of(weights, zeros, direction), true), scales_(weights.dim(2)) {
    const int64_t step = parameter_step(weights, scales);
    const float* first = scales.data<float>() + direction * (step ? weights.dim(2) : 1);
    for (int64_t output = 0; output < weights.dim(2); ++output) {
      scales_[output] = first[output * step];
    }
  }

  void add_to(Worker& worker, const Rows& rows) const override {
    static constexpr int64_t kOneSegment = 0;
    const double work =
        std::max<double>(rows.count, 4) * weights_.columns() * weights_.depth() / 16;
    const Quantized x = quantize(worker, rows);
    const IntegerRows a = {x.data.data(), rows.count, x.row_offsets.data(), &kOneSegment,
                           weights_.form()};
    const Scratch<int32_t> row_sums = row_sums_for(worker, a, weights_);
    const int64_t strips = ceil_div(weights_.columns(), kStripColumns);
    const int64_t tasks = ceil_div(rows.count, kBlockRows) * strips;
    worker.parallel(tasks, worker.threads_for(work), [&](int64_t task, Worker& helper) {
      const int64_t row = task / strips * kBlockRows, column = task % strips * kStripColumns;
      const int64_t count = std::min(kBlockRows, rows.count - row);
      const Scratch<int32_t> sums = helper.scratch<int32_t>(count * kStripColumns);
      multiply_strip(a, row_sums, row, count, weights_, column, sums.data());
      for (int64_t i = 0; i < count; ++i) {
        add_sums(&sums[i * kStripColumns], x, rows, row + i, column);
      }
    });
  }

 private:
  static constexpr int64_t kBlockRows = 96;

  // Rows in the form that the weights ask for.
  struct Quantized {
    Scratch<uint8_t> data;
    Scratch<int64_t> row_offsets;
    float scale;
    int32_t zero;
  };

  static int64_t parameter_step(const Tensor& weights, const Tensor& parameter) {
    const bool per_output = parameter.shape() == Shape{weights.dim(0), weights.dim(2)};
    require(per_output || parameter.shape() == Shape{weights.dim(0)},
            "scales or zero points of shape ", parameter.shape(), " do not fit the weights ",
            weights.shape());
    return per_output;
  }

  static IntegerMatrix matrix_of(const Tensor& weights, const Tensor& zeros, int direction) {
    check_zero_point(weights, &zeros);
    const int64_t inputs = weights.dim(1), outputs = weights.dim(2);
    const int64_t step = parameter_step(weights, zeros);
    return {.data = weights.raw<uint8_t>() + direction * inputs * outputs,
            .is_signed = flip_of(weights) != 0,
            .columns = outputs,
            .segments = 1,
            .segment_length = inputs,
            .column_stride = 1,
            .depth_stride = outputs,
            .zeros = zeros.raw<uint8_t>() + direction * (step ? outputs : 1),
            .zero_step = step};
  }

  // As DynamicQuantizeLinear does, with one range for all the rows.
  Quantized quantize(Worker& worker, const Rows& rows) const {
    const simd::QuantizedTable& table = simd::quantized_table();
    const int64_t depth = weights_.depth();
    float low = 0, high = 0;
    table.extend_range(rows.x, rows.count * depth, &low, &high);
    const float scale = high == low ? 1 : (high - low) / UINT8_MAX;
    const auto zero =
        static_cast<int32_t>(std::rint(std::fmin(std::fmax(-low / scale, 0), UINT8_MAX)));
    const simd::IntegerForm form = weights_.form();
    const int64_t pitch = cache_friendly_pitch(depth * element_bytes(form));
    const Quantized x{worker.scratch<uint8_t>(checked_mul(rows.count, pitch) + kOperandSlack),
                      worker.scratch<int64_t>(rows.count), scale, zero};
    const Scratch<uint8_t> bytes = worker.scratch<uint8_t>(depth);
    for (int64_t row = 0; row < rows.count; ++row) {
      x.row_offsets[row] = row * pitch;
      table.quantize(rows.x + row * depth, scale, byte_rounding(DType::kUint8, zero), bytes.data(),
                     depth);
      table.integer_operand(form, bytes.data(), 0, &x.data[row * pitch], depth);
    }
    return x;
  }

  // One row's sums, of the strip that starts at the column `first`.
  void add_sums(const int32_t* sums, const Quantized& x, const Rows& rows, int64_t row,
                int64_t first) const {
    const int64_t columns = std::min(kStripColumns, weights_.columns() - first);
    const int32_t* column_sums = weights_.column_sums() + first;
    const float* scales = scales_.data() + first;
    float* __restrict y = rows.y + row * rows.y_stride + first;
    if (rows.bias) {
      std::copy_n(rows.bias + first, columns, y);
    }
    for (int64_t i = 0; i < columns; ++i) {
      y[i] += static_cast<float>(sums[i] - x.zero * column_sums[i]) * (x.scale * scales[i]);
    }
  }

  IntegerWeights weights_;
  std::vector<float> scales_;
};

class DynamicQuantizeLstm final : public Kernel {
 public:
  explicit DynamicQuantizeLstm(Setup& setup) : layer_(setup, Cell::kLstm) {
    constexpr int kWeights[] = {kW, kR, kWScale, kWZero, kRScale, kRZero};
    if (std::ranges::all_of(kWeights, [&](int input) { return setup.constant(input); })) {
      packed_ = pack([&](int input) -> const Tensor& { return *setup.constant(input); });
      packing::replaces(setup.constant(kW)->raw());
      packing::replaces(setup.constant(kR)->raw());
      std::ranges::for_each(kWeights, [&](int input) { setup.consume(input); });
    }
  }

  void run(Call& call) const override {
    if (packed_) {
      layer_.run(call, *packed_);
    } else {
      layer_.run(call, pack([&](int input) -> const Tensor& { return call.input(input); }));
    }
  }

 private:
  RecurrentWeights<float> pack(FunctionRef<const Tensor&(int)> input) const {
    const auto as_in_onnx = [](const Tensor& weights) {
      return Shape{weights.dim(0), weights.dim(2), weights.dim(1)};
    };
    const Tensor &w = input(kW), &r = input(kR);
    require(w.rank() == 3 && r.rank() == 3, "the weights are not of rank 3");
    layer_.check_weights(as_in_onnx(w), as_in_onnx(r));
    RecurrentWeights<float> weights{w.dim(1), r.dim(1), {}};
    for (int direction = 0; direction < layer_.directions; ++direction) {
      auto& packed = weights.directions[direction];
      packed.input =
          std::make_unique<IntegerProjection>(w, input(kWScale), input(kWZero), direction);
      packed.state =
          std::make_unique<IntegerProjection>(r, input(kRScale), input(kRZero), direction);
    }
    return weights;
  }

  RecurrentLayer layer_;
  std::optional<RecurrentWeights<float>> packed_;
};

EPKIT_KERNEL(DynamicQuantizeLstm, "DynamicQuantizeLSTM");

}  // namespace
}  // namespace epkit
