#include "kernels/experts/layer.h"

namespace epkit {
namespace {

Matrix<float> matrix_of(const Tensor& weights, int64_t expert) {
  const int64_t columns = weights.dim(1), depth = weights.dim(2);
  return {weights.data<float>() + expert * columns * depth, depth, columns, 1, depth};
}

Tensor part_of(const Tensor& all, int64_t expert) {
  const Shape shape = all.shape().slice(1, all.rank());
  return all.window(expert * shape.count(), shape);
}

// The products need blocks. Weights without any get the longest that needs no padding, within
// reason.
int64_t block_size_for(int64_t depth) {
  return std::clamp<int64_t>(depth & -depth, 32, 256);
}

Tensor padded_to_blocks(const Tensor& codes, const LowBitLayout& layout) {
  const int64_t given = codes.dim(1), needed = layout.padded_depth() * layout.bits / 8;
  if (given == needed) {
    return codes;
  }
  const Tensor padded(nullptr, DType::kUint8, {layout.columns, needed});
  padded.fill_zero();
  for (int64_t column = 0; column < layout.columns; ++column) {
    std::copy_n(codes.data<uint8_t>() + column * given, given,
                padded.raw<uint8_t>() + column * needed);
  }
  return padded;
}

Tensor for_each_block(const LowBitLayout& layout, FunctionRef<float(int64_t column)> value) {
  const Tensor repeated(nullptr, DType::kFloat, {layout.columns, layout.blocks});
  for (int64_t column = 0; column < layout.columns; ++column) {
    std::fill_n(repeated.raw<float>() + column * layout.blocks, layout.blocks, value(column));
  }
  return repeated;
}

}  // namespace

ExpertLayer::ExpertLayer(Setup& setup, int first_input, const LayerFormat& format)
    : first_input_(first_input), format_(format), precision_(precision_of(setup)) {
  const int64_t bits = format.bits.value_or(8);
  require(bits == 2 || bits == 4 || bits == 8, "weights have 2, 4 or 8 bits, not ", bits);
  const Tensor* weights = setup.constant(first_input + kWeights);
  const Tensor* scales = setup.constant(first_input + kScales);
  if (!weights || (format.bits && (!scales || format.variable_zeros))) {
    return;
  }
  packed_sizes_ = sizes_of(*weights);
  for (int64_t expert = 0; expert < packed_sizes_->experts; ++expert) {
    if (format.bits) {
      integers_.push_back(
          pack_integers(*weights, *scales, setup.constant(first_input + kZeros), expert));
    } else {
      floats_.emplace_back(matrix_of(*weights, expert), nullptr, precision_);
    }
  }
  for (const int input : {kWeights, kScales, kZeros}) {
    if (const Tensor* constant = setup.constant(first_input + input)) {
      packing::replaces(constant->raw());
      setup.consume(first_input + input);
    }
  }
}

ExpertLayer::Sizes ExpertLayer::sizes_of(const Tensor& weights) const {
  require(weights.rank() == 3 && !weights.empty(),
          "expected weights of [expert, output, input], got ", weights.shape());
  return {weights.dim(0), weights.dim(1), weights.dim(2) * (format_.bits ? 8 / *format_.bits : 1)};
}

ExpertLayer::Sizes ExpertLayer::sizes(const Call& call) const {
  const Sizes sizes = packed_sizes_ ? *packed_sizes_ : sizes_of(call.input(first_input_));
  if (const Tensor* bias = call.optional_input(first_input_ + kBias)) {
    require(bias->shape() == Shape{sizes.experts, sizes.columns}, "a bias of ", bias->shape(),
            " does not fit weights of ", sizes.shape());
  }
  return sizes;
}

LowBitWeights ExpertLayer::pack_integers(const Tensor& weights, const Tensor& scales,
                                         const Tensor* zeros, int64_t expert) const {
  const auto [experts, columns, depth] = sizes_of(weights);
  const int64_t bits = *format_.bits;
  const bool has_blocks = scales.rank() == 3 && scales.dim(2) > 0;
  const int64_t block_size = !has_blocks              ? block_size_for(depth)
                             : format_.block_size > 0 ? format_.block_size
                                                      : depth / scales.dim(2);
  const LowBitLayout layout(depth, columns, bits, block_size);
  Shape expected = has_blocks ? Shape{experts, columns, layout.blocks} : Shape{experts, columns};
  require(scales.shape() == expected, "the scales have the shape ", scales.shape(), ", not ",
          expected);
  expected.back() = ceil_div(expected.back() * bits, 8);
  if (zeros) {
    require(zeros->shape() == expected, "the zero points have the shape ", zeros->shape(), ", not ",
            expected);
  }

  Tensor own_codes = part_of(weights, expert), own_scales = part_of(scales, expert);
  Tensor own_zeros = zeros ? part_of(*zeros, expert) : Tensor();
  if (!packing::replaying()) {
    own_codes = padded_to_blocks(own_codes, layout);
    if (!has_blocks) {
      own_scales =
          for_each_block(layout, [&](int64_t column) { return own_scales.data<float>()[column]; });
    }
    if (!has_blocks && zeros) {
      own_zeros = for_each_block(layout, [&](int64_t column) -> float {
        const int64_t bit = column * bits;
        return own_zeros.data<uint8_t>()[bit / 8] >> bit % 8 & ((1 << bits) - 1);
      });
    }
  }
  return {layout, own_codes, own_scales, zeros ? &own_zeros : nullptr};
}

void ExpertLayer::multiply(Call& call, int64_t expert, const float* x, int64_t rows, float* y,
                           const simd::Activation& activation) const {
  const Sizes sizes = this->sizes(call);
  const Tensor* bias = call.optional_input(first_input_ + kBias);
  const GemmOutput out = {.c = y,
                          .stride = sizes.columns,
                          .bias = bias ? bias->data<float>() + expert * sizes.columns : nullptr,
                          .activation = activation};
  const auto by_floats = [&](const PackedMatrix& weights) {
    gemm(call.run, MatrixRows({x, rows, sizes.depth, sizes.depth}), rows, weights, out);
  };
  const auto by_integers = [&](const LowBitWeights& weights) {
    const LowBitProduct product = {&weights, out};
    multiply_low_bit(call.run, x, rows, format_.precision, {&product, 1});
  };
  if (!floats_.empty()) {
    by_floats(floats_[expert]);
  } else if (!integers_.empty()) {
    by_integers(integers_[expert]);
  } else if (format_.bits) {
    by_integers(pack_integers(call.input(first_input_), call.input(first_input_ + kScales),
                              call.optional_input(first_input_ + kZeros), expert));
  } else {
    by_floats(PackedOperand(call.run, matrix_of(call.input(first_input_), expert),
                            precision_.at_depth(sizes.depth)));
  }
}

}  // namespace epkit
