// Merges what the slices of the keys have found for each query. Needs ELEMENT.

#include "attention.cuh"

extern "C" __global__ void attention_merge(const __grid_constant__ Attention<ELEMENT> problem,
                                           u32 count) {
  if (global_thread() >= count) return;
  const u32 depth = problem.value_depth;
  const u32 queries = problem.queries;
  const u32 heads = problem.heads;
  const u32 d = global_thread() % depth;
  const u32 query = global_thread() / depth;
  const Softmax whole = merged(problem.slices, [&](int slice) {
    const f32* partial = problem.partial(query, slice);
    return Softmax{partial[d], partial[depth], partial[depth + 1]};
  });
  problem.output.token(query / queries / heads, query / queries % heads, query % queries)[d] =
      problem.normalized(whole.sum, whole.total);
}
