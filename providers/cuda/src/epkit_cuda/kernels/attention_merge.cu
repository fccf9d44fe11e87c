// Merges what the slices of the keys have found for each query. Needs ELEMENT.

#include "attention.cuh"

extern "C" __global__ void attention_merge(const __grid_constant__ Results<ELEMENT> results,
                                           u32 count) {
  if (global_thread() >= count) return;
  const u32 depth = results.value_depth;
  const u32 queries = results.queries;
  const u32 heads = results.heads;
  const u32 d = global_thread() % depth;
  const u32 query = global_thread() / depth;
  const Softmax whole = merged(results.slices, [&](int slice) {
    const f32* partial = results.partial(query, slice);
    return Softmax{partial[d], partial[depth], partial[depth + 1]};
  });
  results.output.token(query / queries / heads, query / queries % heads, query % queries)[d] =
      results.normalized(whole.sum, whole.total);
}
