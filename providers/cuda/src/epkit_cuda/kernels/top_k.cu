// One pass of a merge sort that keeps only the first k elements of each sorted run.
//
// Each thread finds its element's place by searching the runs that are merged with its own. Equal
// elements keep their order, and NaN counts as the largest number. Needs ELEMENT and FAN_IN.

#include "common.cuh"

using T = ELEMENT;

// Each line has `count` runs. A run has the first `kept` of `span` consecutive elements, or of
// those that are left at the end of the line.
struct Runs {
  T* values;
  i64* indices;  // Null before the first pass, when each element is a run.
  i64 count;
  i64 kept;
  i64 span;

  __device__ i32 start(i32 line, i32 run) const { return (line * count + run) * kept; }
  __device__ i32 filled(i32 run, i32 length) const { return minimum(kept, length - run * span); }
};

__device__ bool precedes(Wide<T> a, Wide<T> b, bool largest) {
  return largest ? exceeds(a, b) : exceeds(b, a);
}

extern "C" __global__ void top_k(Runs source, Runs target, u32 lines, i32 length, i32 largest) {
  const u32 kept = source.kept;
  const u32 count = source.count;
  const i32 place = global_thread() % kept;
  const i32 run = global_thread() / kept % count;
  const u32 line = global_thread() / kept / count;
  if (line >= lines || place >= source.filled(run, length)) return;

  const T own = source.values[global_thread()];
  const i32 first_run = run / FAN_IN * FAN_IN;
  const i32 end_run = minimum<i32>(first_run + FAN_IN, count);
  i32 rank = place;
  for (i32 other = first_run; other < end_run && rank < target.kept; ++other) {
    const T* values = source.values + source.start(line, other);
    i32 low = 0;
    i32 high = other == run ? 0 : source.filled(other, length);
    while (low < high) {
      const i32 middle = low + (high - low) / 2;
      const auto theirs = widen(values[middle]);
      if (other < run ? !precedes(widen(own), theirs, largest)
                      : precedes(theirs, widen(own), largest)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    rank += low;
  }
  if (rank >= target.kept) return;
  const i32 offset = target.start(line, run / FAN_IN) + rank;
  target.values[offset] = own;
  target.indices[offset] = source.indices ? source.indices[global_thread()] : run;
}
