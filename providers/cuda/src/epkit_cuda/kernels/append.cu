// Puts new tokens into a cache of keys and one of values. Needs ELEMENT and WIDTH.
//
// It is one launch for both, because a run has to tell the driver of each launch whose sizes or
// addresses have changed, and those of a growing cache change with every token.

#include "elementwise.cuh"

// The axes are (batch, head, token, depth).
struct Cache {
  Operand<const ELEMENT, 4> past, added;
  Operand<ELEMENT, 4> present;
};

// If `capacity` exceeds `cached`, `sizes` are the present's, and all of it is written: the past,
// the added tokens and zeros. If not, they are those of the added tokens, and nothing else is
// written. `places` has the position of each added token. Those of one batch are consecutive.
extern "C" __global__ void append(const Cache keys, const Cache values, Sizes<4> sizes, u32 count,
                                  const i64* places, i32 tokens, i32 cached, i32 capacity, i32 site,
                                  i32* fault) {
  const u32 index = global_thread() * WIDTH;
  if (index >= count) return;
  Position<4> target = locate(sizes, index);
  Position<4> source = target;
  const i64 first = tokens ? places[target.along[0] * tokens] : 0;
  if (first + tokens > capacity) {
    *fault = site;
    return;
  }
  if (capacity > cached) {
    source.along[2] -= first;
  } else {
    target.along[2] += first;
  }
  const auto write = [&](const Cache& cache) {
    Pack<ELEMENT, WIDTH> pack = {};
    if (source.along[2] >= 0 && source.along[2] < tokens) {
      pack = load_pack<WIDTH>(cache.added.at(source));
    } else if (target.along[2] < cached) {
      pack = load_pack<WIDTH>(cache.past.at(target));
    }
    store_pack(cache.present.at(target), pack);
  };
  write(keys);
  write(values);
}
