// What every kernel uses. It includes no vendor header, which keeps a compile to milliseconds.
//
// The host passes each argument, and each member of an argument, in eight bytes. So structures that
// are arguments hold only pointers, i64 and Real.

#pragma once

namespace epkit {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// Only stored: arithmetic is done in f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

struct alignas(8) Real {
  f32 value;
  __device__ operator f32() const { return value; }
};

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = 0xffffffff;

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <typename T>
constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;
template <typename T>
constexpr bool kIsSigned = T(-1) < T(0);

template <typename T>
__device__ T widen(T x) {
  return x;
}

__device__ inline f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

__device__ inline f32 widen(bf16 x) {
  return __uint_as_float(static_cast<u32>(x.bits) << 16);
}

// The type in which elements of type T are computed.
template <typename T>
using Wide = decltype(widen(T{}));

template <typename T, typename From>
__device__ T narrow(From x) {
  if constexpr (kSame<T, f16>) {
    f16 result;
    if constexpr (kSame<From, f64>) {
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(result.bits) : "d"(x));
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(static_cast<f32>(x)));
    }
    return result;
  } else if constexpr (kSame<T, bf16>) {
    bf16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(static_cast<f32>(x)));
    return result;
  } else {
    return static_cast<T>(x);
  }
}

// The host aligns nothing further. From sm_100 on, promising more would give wider accesses.
constexpr int kMaxAlignment = 16;

// Neighbouring elements that are moved by as few instructions as can be.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < kMaxAlignment ? sizeof(T) * kCount : kMaxAlignment) Pack {
  T items[kCount];
  __device__ T& operator[](int index) { return items[index]; }
  __device__ const T& operator[](int index) const { return items[index]; }
};

template <typename T>
constexpr int kFullPack = kMaxAlignment / sizeof(T);

template <int kCount, typename T>
__device__ Pack<T, kCount> load_pack(const T* address) {
  return *reinterpret_cast<const Pack<T, kCount>*>(address);
}

template <int kCount, typename T>
__device__ void store_pack(T* address, const Pack<T, kCount>& pack) {
  *reinterpret_cast<Pack<T, kCount>*>(address) = pack;
}

__device__ inline f32 infinity() {
  return __int_as_float(0x7f800000);
}

__device__ inline f32 not_a_number() {
  return __int_as_float(0x7fc00000);
}

// As in numpy, the result is NaN if either operand is.
template <typename T>
__device__ T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
__device__ T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

// An order in which NaN comes after every number.
template <typename T>
__device__ bool exceeds(T a, T b) {
  return a > b || (a != a && b == b);
}

__device__ inline u32 global_thread() {
  return blockIdx.x * blockDim.x + threadIdx.x;
}

// Reduces over each group of kLanes neighbouring lanes, all of which get the result.
template <int kLanes = kWarpSize>
__device__ f32 sum_lanes(f32 x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

template <int kLanes = kWarpSize>
__device__ f32 max_lanes(f32 x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

// Extends a reduction over the warp to all the threads along x: one warp, or else the whole block.
template <typename Reduce>
__device__ f32 across_block(f32 x, f32 neutral, Reduce reduce_lanes) {
  __shared__ f32 partials[kWarpSize];
  x = reduce_lanes(x);
  if (blockDim.x == kWarpSize) return x;
  const u32 lane = threadIdx.x % kWarpSize;
  __syncthreads();
  if (lane == 0) partials[threadIdx.x / kWarpSize] = x;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarpSize ? partials[lane] : neutral);
}

__device__ inline f32 sum_across_block(f32 x) {
  return across_block(x, 0.0f, [](f32 each) { return sum_lanes(each); });
}

// Consecutive steps of a loop.
struct Span {
  i32 first;
  i32 count;
};

// One of `parts` shares of `steps`, which differ by at most one step.
__device__ inline Span share_of(u32 steps, u32 part, u32 parts) {
  const u32 least = steps / parts;
  const u32 longer = steps % parts;
  return {static_cast<i32>(part * least + min(part, longer)),
          static_cast<i32>(least + (part < longer))};
}

}  // namespace epkit

using namespace epkit;
