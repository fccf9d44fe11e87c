// What the attention operators share: tensors seen head by head, caches, masks and rotation.
#pragma once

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
Tensor cache_output(Call& call, int index, const Shape& shape);

// Fills `cache` with the first kept(batch) rows of `past`, then `fresh`, then zeros. Rows of
// `fresh` that do not fit are dropped. Fails if the sizes do not agree. If `cache` is `past`
// itself, only the rows of `fresh` are written.
void fill_cache(Run& run, const HeadTensor& cache, const HeadTensor* past, const HeadTensor& fresh,
                FunctionRef<int64_t(int64_t)> kept);

// All of `past`, if there is one, and then `fresh`.
void concatenate(Run& run, const HeadTensor& cache, const HeadTensor* past,
                 const HeadTensor& fresh);

// Fails unless the four fit together. The scale is 1 / sqrt(head size) by default.
AttentionProblem attention_problem(const HeadTensor& q, const HeadTensor& k, const HeadTensor& v,
                                   const HeadTensor& output, std::optional<float> scale);

// An additive mask whose leading axes broadcast to the problem's. Its rows may be of any length.
Heads mask_view(const Tensor& mask, const AttentionProblem& problem);

// The scores, which attend() never holds at once, as they stand after one of its stages.
enum class ScoreStage { kScaled, kCapped, kMasked, kWeights };
void write_scores(Run& run, const AttentionProblem& problem, ScoreStage stage,
                  const Tensor& scores);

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
