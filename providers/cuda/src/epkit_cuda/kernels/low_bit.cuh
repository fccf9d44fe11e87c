// Weights of 2, 4 or 8 bits, as MatMulNBits has them: each column is a run of blocks, and the codes
// of a block share a scale and a zero point.

#pragma once

#include "common.cuh"

namespace epkit {

// Neighbouring weights of one block, as they were loaded. Decoding them is a step of its own, so
// that other work can hide the wait for memory.
template <typename T, int kCount>
struct Codes {
  static constexpr int kPerWord = 4;  // As many of the widest codes as a word holds.
  static constexpr int kWords = (kCount + kPerWord - 1) / kPerWord;

  u32 words[kWords];
  T scale;
  u32 zero_points;
  u32 first;  // The index in the column.
  u32 block;

  __device__ f32 weight(int i, int bits) const {
    const u32 mask = (1 << bits) - 1;
    const u32 word = words[i / kPerWord] >> (first + i / kPerWord * kPerWord) * bits % 32;
    const i32 code = word >> i % kPerWord * bits & mask;
    const i32 zero = zero_points >> block * bits % 8 & mask;
    return (code - zero) * widen(scale);
  }
};

template <typename T>
struct LowBitWeights {
  const u32* codes;
  const T* scales;
  const u8* zero_points;  // Packed as the codes are, or null for the middle of their range.
  i64 blocks;
  i64 block_size_log2;
  i64 words_per_column;
  i64 zero_bytes_per_column;

  // `first` is a multiple of kCount.
  template <int kCount>
  __device__ Codes<T, kCount> load(i32 column, u32 first, int bits) const {
    using Loaded = Codes<T, kCount>;
    const int bits_log2 = bits / 4 + 1;
    Loaded loaded;
    loaded.first = first;
    loaded.block = first >> static_cast<int>(block_size_log2);
    const u32* own = codes + column * static_cast<i32>(words_per_column);
#pragma unroll
    for (int i = 0; i < Loaded::kWords; ++i) {
      loaded.words[i] = own[(first + i * Loaded::kPerWord) >> (5 - bits_log2)];
    }
    loaded.scale = scales[column * static_cast<i32>(blocks) + loaded.block];
    loaded.zero_points = bits == 2 ? 0xaa : bits == 4 ? 0x88 : 0x80;
    if (zero_points) {
      const i32 start = column * static_cast<i32>(zero_bytes_per_column);
      loaded.zero_points = zero_points[start + (loaded.block >> (3 - bits_log2))];
    }
    return loaded;
  }
};

}  // namespace epkit
