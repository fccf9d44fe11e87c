// What the CUTLASS matrix product and convolution share: tile shapes, and storing a tile's sums.
//
// Needs ELEMENT, TENSOR_CORES, TILE, THREADS and SHARED_BYTES.

#pragma once

#include <cutlass/arch/arch.h>
#include <cutlass/arch/mma.h>
#include <cutlass/gemm/gemm.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include "epilogue.cuh"
#include "slices.cuh"

namespace epkit::tiles {

using cutlass::gemm::GemmShape;
using cutlass::platform::conditional_t;

constexpr bool kIsHalf = sizeof(ELEMENT) == 2;
using Element = conditional_t<kSame<ELEMENT, f16>, cutlass::half_t,
                              conditional_t<kIsHalf, cutlass::bfloat16_t, float>>;

#if TENSOR_CORES
constexpr int kDepth = kIsHalf ? 32 : 16;
constexpr int kAlignment = kFullPack<ELEMENT>;
constexpr int kStages = TILE == 128 ? 3 : 4;
using OperatorClass = cutlass::arch::OpClassTensorOp;
using WarpShape = GemmShape<TILE / 2, TILE / 2, kDepth>;
using InstructionShape = GemmShape<16, 8, kDepth / 2>;
#else
constexpr int kDepth = 8;
constexpr int kAlignment = 1;
constexpr int kStages = 4;
using OperatorClass = cutlass::arch::OpClassSimt;
using WarpShape = GemmShape<32, TILE / 2, kDepth>;
using InstructionShape = GemmShape<1, 1, 1>;
#endif

using BlockShape = GemmShape<TILE, TILE, kDepth>;

// Sums leave through shared memory, one row of warps at a time, so that stores are coalesced.
constexpr int kStagedStride = TILE + 8;

template <typename Mma>
union Storage {
  typename Mma::SharedStorage operands;
  f32 staged[WarpShape::kM * kStagedStride];
};

template <typename Shared>
__device__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// How many steps of the main loop it takes to sum along `depth` elements.
__device__ inline i32 count_steps(i32 depth) {
  return (depth + kDepth - 1) / kDepth;
}

// The part of the output that this block computes, and its slice of the summed axis.
struct Tile {
  i32 rows;
  i32 columns;
  Slices slices;
  i32 slice;
  i32 batch;
  i32 first_row;
  i32 first_column;

  __device__ Tile(i32 rows, i32 columns, Slices slices)
      : rows(rows), columns(columns), slices(slices) {
    const u32 across = (columns + TILE - 1) / TILE;
    const u32 down = (rows + TILE - 1) / TILE;
    const u32 deep = slices.count;
    first_column = blockIdx.x % across * TILE;
    first_row = blockIdx.x / across % down * TILE;
    slice = blockIdx.x / across / down % deep;
    batch = blockIdx.x / across / down / deep;
  }

  // The host makes no more slices than there are steps.
  __device__ Span share_of_steps(i32 steps) const { return share_of(steps, slice, slices.count); }

  __device__ Span share_of_depth(i32 depth) const {
    const Span steps = share_of_steps(count_steps(depth));
    return {steps.first * kDepth, min(steps.count * kDepth, depth - steps.first * kDepth)};
  }
};

// The shuffle tells the compiler that the whole warp has one value.
__device__ inline int warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

template <int kCount>
__device__ void store_staged(const f32* staged, const Tile& tile, i32 first_row,
                             const Epilogue<ELEMENT>& epilogue) {
  constexpr int kPacksPerRow = TILE / kCount;
  const int across = threadIdx.x % kPacksPerRow * kCount;
  const i32 column = tile.first_column + across;
  const int height = min(WarpShape::kM, tile.rows - first_row);
  if (column >= tile.columns) return;
#pragma unroll 1
  for (int down = threadIdx.x / kPacksPerRow; down < height; down += THREADS / kPacksPerRow) {
    const auto sums = load_pack<kCount>(staged + down * kStagedStride + across);
    const i32 row = tile.batch * tile.rows + first_row + down;
    const i32 offset = row * tile.columns + column;
    if (tile.slices.sums) {
      store_pack(tile.slices.at(tile.slice, offset), sums);
    } else {
      epilogue.finish<kCount>(sums.items, offset, column);
    }
  }
}

template <typename Mma>
__device__ void finish(const typename Mma::FragmentC& sums, Storage<Mma>& storage, const Tile& tile,
                       const Epilogue<ELEMENT>& epilogue) {
  static_assert(Mma::WarpCount::kCount * kWarpSize == THREADS);
  const int warp_row = warp_index() % Mma::WarpCount::kM;
  const int warp_column = warp_index() / Mma::WarpCount::kM;
#pragma unroll 1
  for (int pass = 0; pass < Mma::WarpCount::kM; ++pass) {
    __syncthreads();
    if (warp_row == pass) {
      f32* corner = storage.staged + warp_column * WarpShape::kN;
      typename Mma::Operator::IteratorC({corner, kStagedStride}, threadIdx.x % kWarpSize)
          .store(sums);
    }
    __syncthreads();
    const i32 first_row = tile.first_row + pass * WarpShape::kM;
    if (tile.columns % kFullPack<ELEMENT> == 0) {
      store_staged<kFullPack<ELEMENT>>(storage.staged, tile, first_row, epilogue);
    } else {
      store_staged<1>(storage.staged, tile, first_row, epilogue);
    }
  }
}

}  // namespace epkit::tiles
