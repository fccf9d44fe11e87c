// What the generated elementwise kernels are made of.

#pragma once

#include "functions.cuh"
#include "sampling.cuh"

namespace epkit {

template <int kRank>
struct Sizes {
  i64 of[kRank];
};

template <int kRank>
struct Position {
  i32 along[kRank];
};

template <int kRank>
__device__ Position<kRank> locate(const Sizes<kRank>& sizes, u32 index) {
  Position<kRank> position;
#pragma unroll
  for (int axis = kRank - 1; axis > 0; --axis) {
    const u32 size = sizes.of[axis];
    position.along[axis] = index % size;
    index /= size;
  }
  position.along[0] = index;
  return position;
}

template <int kRank>
struct Strides {
  i64 of[kRank];

  // The offset of the element that is `step` places further along the last axis.
  __device__ i32 offset(const Position<kRank>& position, int step = 0) const {
    i32 sum = step * static_cast<i32>(of[kRank - 1]);
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      sum += position.along[axis] * static_cast<i32>(of[axis]);
    }
    return sum;
  }
};

template <typename T, int kRank>
struct Operand {
  T* data;
  Strides<kRank> strides;

  __device__ T* at(const Position<kRank>& position, int step = 0) const {
    return data + strides.offset(position, step);
  }
};

// Replaces an index out of range by a valid one, and writes `site` to `fault` for the host to
// report.
__device__ inline i32 checked_index(i64 index, i32 size, i32 site, i32* fault) {
  if (index < -size || index >= size) {
    *fault = site;
    return 0;
  }
  return static_cast<i32>(index < 0 ? index + size : index);
}

template <int kBytes>
struct Word;
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<8> {
  using Type = u64;
};

template <typename To, typename From>
__device__ To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

__device__ inline u16 compare_and_swap(u16* address, u16 expected, u16 desired) {
  u16 found;
  asm volatile("atom.cas.b16 %0, [%1], %2, %3;"
               : "=h"(found)
               : "l"(address), "h"(expected), "h"(desired)
               : "memory");
  return found;
}

template <typename Bits>
__device__ Bits compare_and_swap(Bits* address, Bits expected, Bits desired) {
  return atomicCAS(address, expected, desired);
}

// Replaces an element by a function of itself, while other threads may be doing the same.
template <typename T, typename Function>
__device__ void update_atomically(T* element, Function function) {
  using Bits = typename Word<sizeof(T)>::Type;
  Bits* address = reinterpret_cast<Bits*>(element);
  Bits found = *address;
  Bits expected;
  do {
    expected = found;
    const T updated = narrow<T>(function(widen(reinterpret<T>(expected))));
    found = compare_and_swap(address, expected, reinterpret<Bits>(updated));
  } while (found != expected);
}

}  // namespace epkit
