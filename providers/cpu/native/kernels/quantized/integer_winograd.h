// Exact 3x3 convolutions of bytes by Winograd's method: tiling and threading around the SIMD loops.
#pragma once

#include "kernels/convolution/filter.h"
#include "kernels/quantized/integer_gemm.h"

namespace epkit {

// Whether the method may serve such weights, where there is no stride and no dilation. Their sums
// must also stay below simd::kMaxWinogradSum.
bool suits_winograd(const FilterShape& shape);

// Its time, relative to the direct method in kWords.
double winograd_cost(const Run& run, int64_t batch, const Window& window,
                     const IntegerWeights& weights);

// The weights are in the general form, with the channels of each tap in turn.
void winograd_convolve(Run& run, const Tensor& x, uint8_t zero, const Window& window,
                       const IntegerWeights& weights, IntegerResult& result);

}  // namespace epkit
