// MatMulNBits: floats times weights of 2, 4 or 8 bits, which stay that small in memory. Products
// of the same input can be merged, and an embedding can read the weights that it is tied to.
#include "kernels/primitives/activation.h"
#include "kernels/primitives/epilogue.h"
#include "kernels/quantized/low_bit_product.h"

namespace epkit {
namespace {

LowBitLayout read_layout(const Setup& setup, int64_t columns) {
  return {setup.integer("K"), columns, setup.integer("bits"), setup.integer("block_size")};
}

InputPrecision read_precision(const Setup& setup) {
  constexpr int64_t kInt8Accuracy = 4;
  return setup.integer("accuracy_level") == kInt8Accuracy ? InputPrecision::kInt8
                                                          : InputPrecision::kFloat;
}

// Packs the constant inputs at these positions, and consumes them.
LowBitWeights take_weights(Setup& setup, const LowBitLayout& layout, int b, int scales, int zeros) {
  require(setup.constant(b) && setup.constant(scales), "the weights must be constant");
  LowBitWeights weights(layout, *setup.constant(b), *setup.constant(scales), setup.constant(zeros));
  for (const int input : {b, scales, zeros}) {
    if (setup.constant(input)) {
      setup.consume(input);
    }
  }
  return weights;
}

Shape product_shape(const Tensor& a, const LowBitLayout& layout) {
  require(a.rank() > 0 && a.dim(-1) == layout.depth, "cannot multiply ", a.shape(), " by ",
          Shape{layout.depth, layout.columns});
  Shape shape = a.shape();
  shape.back() = layout.columns;
  return shape;
}

int64_t rows_of(const Tensor& a) {
  return a.shape().count(0, a.rank() - 1);
}

// Inputs as for MatMul, then the weights' scales and zero points.
class LowBitMatMul final : public Kernel {
 public:
  explicit LowBitMatMul(Setup& setup)
      : layout_(read_layout(setup, setup.integer("N"))),
        precision_(read_precision(setup)),
        epilogue_(setup, kResidual) {
    const Tensor* b = setup.constant(kB);
    if (!setup.flag("variable_zeros") && b && !b->empty() && setup.constant(kScales)) {
      weights_ = take_weights(setup, layout_, kB, kScales, kZeros);
    }
  }

  void run(Call& call) const override {
    const Tensor& a = call.input(kA);
    const Shape shape = product_shape(a, layout_);
    const int64_t rows = rows_of(a);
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
      const LowBitProduct product{fresh ? &*fresh : &*weights_, out};
      multiply_low_bit(call.run, a.data<float>(), rows, precision_, {&product, 1});
    });
  }

 private:
  enum Input { kA, kB, kBias, kResidual, kScales, kZeros };

  LowBitLayout layout_;
  InputPrecision precision_;
  Epilogue epilogue_;
  std::optional<LowBitWeights> weights_;
};

// Several products of input 0. Each has four more inputs: constant weights, scales and zero points,
// and a bias.
class SiblingProducts : public Kernel {
 protected:
  explicit SiblingProducts(Setup& setup) : precision_(read_precision(setup)) {
    for (const int64_t columns : setup.integers("N")) {
      const int first = first_input(weights_.size());
      weights_.push_back(
          take_weights(setup, read_layout(setup, columns), first, first + 1, first + 2));
    }
    require(weights_.size() > 1, "there must be several products");
  }

  const float* bias(const Call& call, int product) const {
    return per_channel<float>(call.optional_input(first_input(product) + 3),
                              weights_[product].layout().columns, "bias");
  }

  // Creates an output for the product.
  LowBitProduct begin_product(Call& call, int product) const {
    const LowBitWeights& weights = weights_[product];
    const Shape shape = product_shape(call.input(0), weights.layout());
    float* const y = call.output(product, DType::kFloat, shape).data<float>();
    return {&weights, {y, shape.back(), bias(call, product)}};
  }

  void multiply(Call& call, std::span<const LowBitProduct> products) const {
    const Tensor& a = call.input(0);
    multiply_low_bit(call.run, a.data<float>(), rows_of(a), precision_, products);
  }

  std::vector<LowBitWeights> weights_;

 private:
  static int first_input(int product) { return 1 + 4 * product; }

  InputPrecision precision_;
};

// An output for each product, such as the queries, keys and values of a layer.
class MergedLowBitMatMul final : public SiblingProducts {
 public:
  explicit MergedLowBitMatMul(Setup& setup) : SiblingProducts(setup) {}

  void run(Call& call) const override {
    std::vector<LowBitProduct> products;
    for (int product = 0; product < std::ssize(weights_); ++product) {
      products.push_back(begin_product(call, product));
    }
    multiply(call, products);
  }
};

// activation(first product) * second product
class GatedLowBitMatMul final : public SiblingProducts {
 public:
  explicit GatedLowBitMatMul(Setup& setup)
      : SiblingProducts(setup), activation_(read_activation(setup)) {
    require(weights_.size() == 2 && weights_[0].layout().columns == weights_[1].layout().columns,
            "a gate needs two products of one size");
  }

  void run(Call& call) const override {
    LowBitProduct product = begin_product(call, 0);
    product.out.activation = activation_;
    product.up = &weights_[1];
    product.up_bias = bias(call, 1);
    multiply(call, {&product, 1});
  }

 private:
  simd::Activation activation_;
};

// GatherBlockQuantized from a table that is also a LowBitMatMul's weights. It packs them alike, so
// that the two can share one copy. Inputs: the indices, weights, scales and zero points.
class GatherLowBitColumns final : public Kernel {
 public:
  explicit GatherLowBitColumns(Setup& setup)
      : weights_(take_weights(setup, read_layout(setup, setup.integer("N")), 1, 2, 3)) {}

  void run(Call& call) const override {
    const int64_t depth = weights_.layout().depth, columns = weights_.layout().columns;
    const std::vector<int64_t> chosen = call.input(0).to_integers();
    Shape shape = call.input(0).shape();
    shape.push_back(depth);
    float* const y = call.output(0, DType::kFloat, shape).data<float>();
    call.run.parallel_ranges(chosen.size(), 4.0 * depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (const int64_t index = chosen[row]; index >= -columns && index < columns) {
          weights_.read_column((index + columns) % columns, y + row * depth);
        } else {  // The operator asks for zeros, not for an error.
          std::fill_n(y + row * depth, depth, 0.0f);
        }
      }
    });
  }

 private:
  LowBitWeights weights_;
};

EPKIT_KERNEL(LowBitMatMul, "LowBitMatMul");
EPKIT_KERNEL(MergedLowBitMatMul, "MergedLowBitMatMul");
EPKIT_KERNEL(GatedLowBitMatMul, "GatedLowBitMatMul");
EPKIT_KERNEL(GatherLowBitColumns, "GatherLowBitColumns");

}  // namespace
}  // namespace epkit
