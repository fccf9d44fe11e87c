// What the attention operators share: tensors seen head by head, caches, masks and rotation.
#pragma once

#include <cmath>

#include "kernels/primitives/attention.h"
#include "runtime/kernel.h"

namespace epkit {

// A view of a float tensor, with its sizes.
struct HeadTensor {
  Heads view;
  int64_t batch, heads, rows, size;

  // From [batch, head, row, element].
  static HeadTensor of(const Tensor& tensor);
  // From [batch, row, head * element]: all of its last axis, or `width` elements from `first` on.
  static HeadTensor split(const Tensor& tensor, int64_t heads);
  static HeadTensor split(const Tensor& tensor, int64_t heads, int64_t first, int64_t width);

  Shape shape() const { return {batch, heads, rows, size}; }
};

// A new output of the shape [batch, row, head * element] if `joined`, else of rank 4.
HeadTensor output_heads(Call& call, int index, const Shape& shape, bool joined);

// The tensor to write a cache to: the output, or a temporary if the node lacks that output.
Tensor cache_output(Call& call, int index, const Shape& shape, DType dtype = DType::kFloat);

// The output for a state that is updated. It starts as the past state, or else as zeros.
Tensor carry_state(Call& call, int past, int present, const Shape& shape);

// Where each sequence starts among tokens that follow each other, and where the last one ends.
std::span<const int32_t> sequence_offsets(const Tensor& offsets, int64_t tokens);

// Copies `rows` into `cache`, from its row `first` on. Fails if they do not fit.
void write_rows(Run& run, const HeadTensor& cache, int64_t first, const HeadTensor& rows);

// All of `past`, if there is one, and then `fresh`.
void concatenate(Run& run, const HeadTensor& cache, const HeadTensor* past,
                 const HeadTensor& fresh);

// Fails unless the four fit together. The scale is 1 / sqrt(head size) by default.
AttentionProblem attention_problem(const HeadTensor& q, const HeadTensor& k, const HeadTensor& v,
                                   const HeadTensor& output, std::optional<float> scale);

// An additive mask whose leading axes broadcast to the problem's. Its rows may be of any length.
Heads mask_view(const Tensor& mask, const AttentionProblem& problem);

// The scores, which attend() never holds at once, as they stand after one of its stages. From
// kMasked on, those of keys that are not visible are `hidden`.
enum class ScoreStage { kScaled, kCapped, kMasked, kWeights };
void write_scores(Run& run, const AttentionProblem& problem, ScoreStage stage, const Tensor& scores,
                  float hidden = -INFINITY);

// Each row times the `factor` for its mean square, and times `weights` if there are any.
Tensor scale_heads(Run& run, const HeadTensor& x, const float* weights,
                   FunctionRef<float(float mean_square)> factor);

// Rotary position embedding. The caches have a row of angles for each position.
struct Rotation {
  const Tensor& cosines;
  const Tensor& sines;
  bool interleaved;  // Pairs are neighbours, not half the rotated width apart.
  FunctionRef<int64_t(int64_t batch, int64_t row)> position;
};
// Elements past twice the caches' width are copied.
void rotate(Run& run, const HeadTensor& x, const Rotation& rotation, const Heads& y);

}  // namespace epkit
