// One linear layer of all the experts, in floats or in integers of 2, 4 or 8 bits.
#pragma once

#include "kernels/quantized/low_bit_product.h"
#include "runtime/kernel.h"

namespace epkit {

struct LayerFormat {
  std::optional<int64_t> bits;  // Floats, if there are none.
  int64_t block_size;           // Zero if the scales' shape is to tell it.
  bool variable_zeros;          // If so, the weights cannot be packed ahead.
  InputPrecision precision;
};

// A kernel has kInputs consecutive inputs for each layer. Weights are [expert, column, depth].
// Constant ones are packed once; others whenever an expert is used.
class ExpertLayer {
 public:
  enum Input { kWeights, kBias, kScales, kZeros, kInputs };

  struct Sizes {
    int64_t experts, columns, depth;

    Shape shape() const { return {experts, columns, depth}; }
  };

  ExpertLayer(Setup& setup, int first_input, const LayerFormat& format);

  // Fails unless the layer's inputs fit each other. Call it before `multiply`.
  Sizes sizes(const Call& call) const;

  // y = activation(x * weights' + bias), for dense rows.
  void multiply(Call& call, int64_t expert, const float* x, int64_t rows, float* y,
                const simd::Activation& activation = {}) const;

 private:
  Sizes sizes_of(const Tensor& weights) const;
  LowBitWeights pack_integers(const Tensor& weights, const Tensor& scales, const Tensor* zeros,
                              int64_t expert) const;

  int first_input_;
  LayerFormat format_;
  Precision precision_;
  std::optional<Sizes> packed_sizes_;
  std::vector<PackedWeights> floats_;
  std::vector<LowBitWeights> integers_;
};

}  // namespace epkit
