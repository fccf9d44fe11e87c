// Reductions and scans along one strided axis.
//
// Needs ELEMENT, RESULT and OPERATION, which is one of the structures below.

#include "common.cuh"

using Number = Wide<ELEMENT>;

struct Sum {
  using State = Number;
  __device__ static State start(Number x, i32) { return x; }
  __device__ static State merge(State a, State b) { return a + b; }
  __device__ static Number finish(State state, i32) { return state; }
};

struct Mean : Sum {
  __device__ static Number finish(State state, i32 length) {
    if constexpr (kIsFloat<Number>) return state / length;
    return static_cast<i64>(state) / length;
  }
};

struct Product : Sum {
  __device__ static State merge(State a, State b) { return a * b; }
};

struct Max : Sum {
  __device__ static State merge(State a, State b) { return maximum(a, b); }
};

struct Min : Sum {
  __device__ static State merge(State a, State b) { return minimum(a, b); }
};

template <bool kLargest, bool kLast>
struct Search {
  struct State {
    Number value;
    i32 index;
  };
  __device__ static State start(Number x, i32 index) { return {x, index}; }
  __device__ static State merge(State a, State b) {
    if (beats(a.value, b.value)) return a;
    if (beats(b.value, a.value)) return b;
    return (a.index > b.index) == kLast ? a : b;
  }
  __device__ static i32 finish(State state, i32) { return state.index; }
  __device__ static bool beats(Number a, Number b) {
    return (kLargest ? a > b : a < b) || (a != a && b == b);
  }
};

using FirstMax = Search<true, false>;
using LastMax = Search<true, true>;
using FirstMin = Search<false, false>;
using LastMin = Search<false, true>;

using State = OPERATION::State;
constexpr int kThreads = 256;

// Lines through a tensor, numbered along two axes.
template <typename T>
struct Lines {
  T* data;
  i64 inner_size;
  i64 outer_stride;
  i64 inner_stride;
  i64 step;

  __device__ T* start(u32 line) const {
    const u32 inner = inner_size;
    return data + line / inner * outer_stride + line % inner * inner_stride;
  }
};

// `team` threads share a line; it is a power of two, and at most `length`. If a line is contiguous,
// its threads are neighbours. Otherwise neighbouring threads take neighbouring lines.
extern "C" __global__ void reduce(Lines<const ELEMENT> input, RESULT* output, u32 lines, i32 length,
                                  u32 team) {
  __shared__ State states[kThreads];
  const u32 teams = kThreads / team;
  const bool adjacent = input.step == 1;
  const u32 member = adjacent ? threadIdx.x % team : threadIdx.x / teams;
  const u32 line = blockIdx.x * teams + (adjacent ? threadIdx.x / team : threadIdx.x % teams);

  State state{};
  if (line < lines) {
    const ELEMENT* start = input.start(line);
    state = OPERATION::start(widen(start[member * input.step]), member);
    for (i32 at = member + team; at < length; at += team) {
      state = OPERATION::merge(state, OPERATION::start(widen(start[at * input.step]), at));
    }
  }
  for (u32 half = team / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) states[threadIdx.x] = state;
    __syncthreads();
    if (member < half) {
      state = OPERATION::merge(state, states[threadIdx.x + half * (adjacent ? 1 : teams)]);
    }
  }
  if (member == 0 && line < lines) output[line] = narrow<RESULT>(OPERATION::finish(state, length));
}

// An inclusive scan of each line by one block, which goes along it in chunks of its own size.
extern "C" __global__ void scan(Lines<const ELEMENT> input, Lines<RESULT> output, i32 length) {
  __shared__ State states[kThreads];
  const ELEMENT* source = input.start(blockIdx.x);
  RESULT* target = output.start(blockIdx.x);

  State carried{};
  for (i32 first = 0; first < length; first += blockDim.x) {
    const i32 at = first + threadIdx.x;
    State state = at < length ? OPERATION::start(widen(source[at * input.step]), at) : State{};
    if (first > 0 && threadIdx.x == 0) state = OPERATION::merge(carried, state);
    for (u32 distance = 1; distance < blockDim.x; distance *= 2) {
      states[threadIdx.x] = state;
      __syncthreads();
      if (threadIdx.x >= distance) state = OPERATION::merge(states[threadIdx.x - distance], state);
      __syncthreads();
    }
    if (at < length) target[at * output.step] = narrow<RESULT>(OPERATION::finish(state, at + 1));
    states[threadIdx.x] = state;
    __syncthreads();
    carried = states[blockDim.x - 1];
    __syncthreads();
  }
}
