// Products of floats with weights of 2, 4 or 8 bits: choosing a method, blocking and threading.
#pragma once

#include <span>

#include "kernels/primitives/gemm.h"
#include "kernels/quantized/low_bit_weights.h"

namespace epkit {

// out = activation(A * weights + bias + residual). If there are `up` weights, of the same layout,
// that is a gate, and is multiplied by A * up + up_bias.
struct LowBitProduct {
  const LowBitWeights* weights;
  GemmOutput out;  // It cannot accumulate.
  const LowBitWeights* up = nullptr;
  const float* up_bias = nullptr;
};

enum class InputPrecision {
  kFloat,
  kInt8,  // A may be rounded block by block, which allows integer dot products.
};

// One or more products of the same A, which is dense, in one parallel job. Their weights may differ
// only in the number of columns.
void multiply_low_bit(Worker& worker, const float* a, int64_t rows, InputPrecision precision,
                      std::span<const LowBitProduct> products);

}  // namespace epkit
