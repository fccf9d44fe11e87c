// Winograd's F(4x4, 3x3) in integers: a quarter of the products, in words, and exactly the same
// sums.
//
// The usual transform of the weights has fractions. Here each of its rows is scaled to whole
// numbers and the transform of the outputs makes up for that, which leaves every sum 24 * 24 times
// too large. Points of inputs are at most 100 * 255 and those of weights 49 * 255, so both fit in
// words. Sums may wrap around, since all is linear: the factor of 9 has an inverse modulo 2^32, and
// the factor of 64 costs the top six bits.
//
// Points take eight times the memory of their weights, so they are made anew for each block.
#pragma once

#include "simd/dot_products.h"
#include "simd/integer_tile.h"

namespace epkit::simd {
namespace {

// Arm's dot product of bytes is eight times as fast as its products of words.
#if !EPKIT_DOTS || !defined(__aarch64__)
constexpr int kSide = kWinogradInputSide;
constexpr int kTaps = 9;
// So many channels keep their weights, and a line of their points, in the first-level cache.
constexpr int kChunk = kLanes > 8 ? kMaxWinogradChunk / 2 : kMaxWinogradChunk;
constexpr int kWordLanes = 2 * kLanes;
constexpr int kPointVectors = 2;
constexpr int kPointColumns = kPointVectors * kLanes;

EPKIT_INLINE void transform_inputs(WordVec (&x)[kSide]) {
  const WordVec outer = x[4] - x[2], inner = x[3] - x[1];
  const WordVec even = x[4] - (x[2] << 2), odd = x[3] - (x[1] << 2);
  x[0] = outer + ((x[0] - x[2]) << 2);
  x[5] = x[5] - x[3] - (inner << 2);
  x[1] = even + odd;
  x[2] = even - odd;
  x[3] = outer + inner + inner;
  x[4] = outer - inner - inner;
}

// Three weights are a polynomial, and their points are its values at 0, 1, -1, 2, -2 and infinity.
// w(index, shift) is a weight times 2^shift.
template <class Weight>
EPKIT_INLINE WordVec point_of_weights(int point, Weight w) {
  if (point == 0 || point == kSide - 1) {
    return w(point == 0 ? 0 : 2, 0);
  }
  const int shift = point > 2;
  const WordVec even = w(0, 0) + w(2, 2 * shift), odd = w(1, shift);
  return point % 2 ? even + odd : even - odd;
}

// The even or the odd int8 of `bytes`, times 2^shift. Here the multipliers have nothing else to do.
EPKIT_INLINE WordVec scaled_bytes(WordVec bytes, bool odd, int shift) {
  const auto factor = static_cast<int16_t>(1 << (8 * odd + shift));
  [[maybe_unused]] const WordVec factors = WordVec{} + factor;
#if defined(__AVX512F__)
  return WordVec(_mm512_maddubs_epi16(__m512i(factors), __m512i(bytes)));
#elif defined(__AVX2__)
  return WordVec(_mm256_maddubs_epi16(__m256i(factors), __m256i(bytes)));
#else
  return widen_bytes(bytes, odd) << shift;
#endif
}

// Gives 24 times the outputs.
EPKIT_INLINE void transform_products(const UintVec (&m)[kSide], UintVec (&y)[kWinogradOutputSide]) {
  const UintVec even_ones = (m[1] + m[2]) << 2, odd_ones = (m[1] - m[2]) << 2;
  const UintVec even_twos = m[3] + m[4], odd_twos = m[3] - m[4];
  y[0] = 6 * m[0] + even_twos - even_ones;
  y[1] = 2 * odd_twos - odd_ones;
  y[2] = 4 * even_twos - even_ones;
  y[3] = 8 * (odd_twos + 3 * m[5]) - odd_ones;
}

// A product pairs the even bytes of a group of weights, and then the odd ones. kDots has its depths
// in order, so there the inputs change places.
EPKIT_INLINE WordVec in_order_of_weights(WordVec x) {
#if EPKIT_DOTS
  // Each 16 bytes are two groups, whose words 0 2 1 3 are these bytes.
  const IntVec order =
      0x05040100 + (lane_numbers() & 1) * 0x02020202 + (lane_numbers() & 2) * 0x04040404;
#if defined(__AVX512F__)
  return WordVec(_mm512_shuffle_epi8(__m512i(x), __m512i(order)));
#else
  return WordVec(_mm256_shuffle_epi8(__m256i(x), __m256i(order)));
#endif
#else
  return x;
#endif
}

// One vector of channels. place(index) points at their bytes.
template <class Place>
EPKIT_INLINE void transform_tile(Place place, int16_t flip, int16_t zero, int16_t* points,
                                 int64_t stride) {
  WordVec lines[kSide][kSide];
  for (int line = 0; line < kSide; ++line) {
    WordVec x[kSide];
    EPKIT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      x[i] = in_order_of_weights((load_words(place(line * kSide + i)) ^ flip) - zero);
    }
    transform_inputs(x);
    EPKIT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      lines[i][line] = x[i];
    }
  }
  for (int column = 0; column < kSide; ++column) {
    transform_inputs(lines[column]);
    EPKIT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      store_as(points + (i * kSide + column) * stride, lines[column][i]);
    }
  }
}

void winograd_input(const uint8_t* const* places, uint8_t flip, uint8_t zero,
                    const WinogradInputs& inputs, int64_t tile) {
  const int64_t stride = inputs.pitch * kChunk;
  for (int64_t at = 0; at < inputs.channels; at += kWordLanes) {
    int16_t* const points =
        inputs.points + at / kChunk * kWinogradPoints * stride + tile * kChunk + at % kChunk;
    if (at + kWordLanes <= inputs.channels) {
      transform_tile([&](int index) { return places[index] + at; }, flip, zero, points, stride);
      continue;
    }
    uint8_t rest[kWinogradPoints][kWordLanes] = {};
    for (int index = 0; index < kWinogradPoints; ++index) {
      __builtin_memcpy(rest[index], places[index] + at, inputs.channels - at);
    }
    transform_tile([&](int index) { return rest[index]; }, flip, zero, points, stride);
  }
}

// The weights of a chunk of channels and of kPointColumns columns. They are copied, because taps
// are often a power of two apart, and would evict each other from the first-level cache.
struct WeightChunk {
  EPKIT_INLINE void read(const int8_t* b, int64_t channels) {
    groups = channels / kGroupDepth;
    for (int tap = 0; tap < kTaps; ++tap, b += tap_stride) {
      for (int64_t group = 0; group < groups; ++group) {
        EPKIT_UNROLL
        for (int v = 0; v < kPointVectors; ++v) {
          bytes[group][v][tap] = load_as<WordVec>(b + group * kGroupBytes + v * kVectorBytes);
        }
      }
    }
  }

  WordVec bytes[kChunk / kGroupDepth][kPointVectors][kTaps];
  int64_t groups;
  int64_t tap_stride;
  const int16_t* zeros;
  const int8_t* upcoming;  // The next chunk.
};

// The weights of one line of points are [pair of channels][point][vector].
constexpr int kPairStride = kSide * kPointVectors;

template <int Line>
[[gnu::noinline]] void transform_weights(const WeightChunk& chunk, WordVec* __restrict points) {
  for (int64_t group = 0; group < chunk.groups; ++group) {
    _Pragma("GCC unroll 1") for (int v = 0; v < kPointVectors; ++v) {
      // The six lines share the prefetching of the nine taps.
      EPKIT_UNROLL
      for (int tap = Line; tap < kTaps; tap += kSide) {
        __builtin_prefetch(
            chunk.upcoming + tap * chunk.tap_stride + group * kGroupBytes + v * kVectorBytes, 0, 2);
      }
      const WordVec zero = load_as<WordVec>(chunk.zeros + v * kWordLanes);
      const WordVec zero_point =
          point_of_weights(Line, [&](int, int shift) { return zero << shift; });
      WordVec across[2][3];
      EPKIT_UNROLL
      for (int column = 0; column < 3; ++column) {
        EPKIT_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const auto tap = [&](int line, int shift) EPKIT_INLINE_LAMBDA {
            return scaled_bytes(chunk.bytes[group][v][3 * line + column], odd, shift);
          };
          across[odd][column] = point_of_weights(Line, tap) - zero_point;
        }
      }
      EPKIT_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const auto weight = [&](int column, int shift) { return across[odd][column] << shift; };
        EPKIT_UNROLL
        for (int point = 0; point < kSide; ++point) {
          points[(2 * group + odd) * kPairStride + point * kPointVectors + v] =
              point_of_weights(point, weight);
        }
      }
    }
  }
}

// products[tile] = a[tile] * b, at one point. It adds to them if it `accumulates`.
template <int Rows>
[[gnu::noinline]] void point_tile(const int16_t* a, const WordVec* b, int64_t groups,
                                  bool accumulates, int32_t* products) {
  IntVec sums[Rows][kPointVectors];
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    EPKIT_UNROLL
    for (int v = 0; v < kPointVectors; ++v) {
      sums[row][v] = accumulates ? load_as(products + row * kPointColumns + v * kLanes) : IntVec{};
    }
  }
  const int16_t* const end = a + groups * kGroupDepth;
  const int16_t* next_tile = a + Rows * kChunk;
  do {
    __builtin_prefetch(next_tile);
    next_tile += Rows * kGroupDepth;
    EPKIT_UNROLL
    for (int pair = 0; pair < 2; ++pair, a += 2, b += kPairStride) {
      const WordVec weights[] = {b[0], b[1]};
      add_word_step(sums, [&](int row) { return a + row * kChunk; }, weights);
    }
  } while (a < end);
  EPKIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    EPKIT_UNROLL
    for (int v = 0; v < kPointVectors; ++v) {
      store_as(products + row * kPointColumns + v * kLanes, sums[row][v]);
    }
  }
}

void multiply_chunk(const WinogradBlock& block, const WeightChunk& chunk, int64_t first_channel) {
  constexpr decltype(&transform_weights<0>) kLines[] = {transform_weights<0>, transform_weights<1>,
                                                        transform_weights<2>, transform_weights<3>,
                                                        transform_weights<4>, transform_weights<5>};
  const int64_t pitch = block.inputs.pitch;
  const int16_t* a = block.inputs.points + first_channel * kWinogradPoints * pitch;
  int32_t* products = block.products;
  WordVec weights[kChunk / 2 * kPairStride];
  for (const auto transform_line : kLines) {
    transform_line(chunk, weights);
    for (const WordVec* b = weights; b < weights + kPairStride; b += kPointVectors) {
      for_each_tile(block.inputs.tiles, [&]<int Rows>(int64_t tile) {
        point_tile<Rows>(a + tile * kChunk, b, chunk.groups, first_channel > 0,
                         products + tile * kPointColumns);
      });
      a += pitch * kChunk;
      products += pitch * kPointColumns;
    }
  }
}

// One tile's sums, for one vector of columns.
EPKIT_INLINE void write_tile(const int32_t* products, int64_t point_stride, int32_t* sums,
                             int64_t line_stride) {
  constexpr uint32_t kOneNinth = 0x38e38e39;
  static_assert(kOneNinth * 9 == 1);
  UintVec lines[kWinogradOutputSide][kSide];
  for (int column = 0; column < kSide; ++column) {
    UintVec points[kSide], y[kWinogradOutputSide];
    EPKIT_UNROLL
    for (int i = 0; i < kSide; ++i) {
      points[i] = load_as<UintVec>(products + (i * kSide + column) * point_stride);
    }
    transform_products(points, y);
    EPKIT_UNROLL
    for (int line = 0; line < kWinogradOutputSide; ++line) {
      lines[line][column] = y[line];
    }
  }
  for (int line = 0; line < kWinogradOutputSide; ++line) {
    UintVec y[kWinogradOutputSide];
    transform_products(lines[line], y);
    EPKIT_UNROLL
    for (int i = 0; i < kWinogradOutputSide; ++i) {
      store_as(sums + line * line_stride + i * kStripColumns, IntVec(y[i] * kOneNinth) >> 6);
    }
  }
}

void winograd_gemm(const WinogradBlock& given) {
  const WinogradBlock block = given;  // A copy, which the stores cannot alias.
  const int64_t channels = block.inputs.channels;
  WeightChunk chunk;
  chunk.tap_stride = channels * kIntegerPanel;
  for (int64_t column = 0; column < block.columns; column += kPointColumns) {
    const int8_t* const b = block.b + column * kGroupDepth;
    const int8_t* const next_columns = column + kPointColumns < kIntegerPanel
                                           ? b + kPointColumns * kGroupDepth
                                           : block.b + kTaps * chunk.tap_stride;
    chunk.zeros = block.b_zeros + 2 * column;
    for (int64_t first = 0; first < channels; first += kChunk) {
      const int64_t end = least(channels, first + kChunk);
      chunk.read(b + first * kIntegerPanel, end - first);
      chunk.upcoming = end < channels ? b + end * kIntegerPanel : next_columns;
      multiply_chunk(block, chunk, first);
    }
    for (int64_t tile = 0; tile < block.inputs.tiles; ++tile) {
      int32_t* const sums = block.sums + tile * kWinogradOutputSide * kStripColumns + column;
      for (int lane = 0; lane < kPointColumns; lane += kLanes) {
        write_tile(block.products + tile * kPointColumns + lane, block.inputs.pitch * kPointColumns,
                   sums + lane, block.line_stride);
      }
    }
  }
}
#else
constexpr auto winograd_input = nullptr;
constexpr auto winograd_gemm = nullptr;
#endif

}  // namespace
}  // namespace epkit::simd
