// The transforms of Winograd's F(m, 3) and F(m x m, 3 x 3),  vectorised across channels.
//
// F(2, 3) interpolates at 0, 1, -1 and infinity. F(4, 3) uses 0, +-a, +-b and infinity, with a and
// b closer together than the usual 1 and 2, which rounds less.
#pragma once

#include "simd/elementwise.h"
#include "simd/folds.h"

namespace epkit::simd {
namespace {

template <int M>
struct Winograd;

template <>
struct Winograd<2> {
  EPKIT_INLINE static void weights(const Vec (&g)[3], Vec (&u)[4]) {
    u[0] = g[0];
    u[1] = (g[0] + g[2] + g[1]) * 0.5f;
    u[2] = (g[0] + g[2] - g[1]) * 0.5f;
    u[3] = g[2];
  }

  EPKIT_INLINE static void input(const Vec (&d)[4], Vec (&v)[4]) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }

  EPKIT_INLINE static void output(const Vec (&m)[4], Vec (&y)[2]) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] + m[3];
  }
};

template <>
struct Winograd<4> {
  static constexpr float a = 0.625f, b = 1.5f;
  static constexpr float aa = a * a, bb = b * b;

  EPKIT_INLINE static void weights(const Vec (&g)[3], Vec (&u)[6]) {
    const Vec even_a = g[0] + aa * g[2];
    const Vec even_b = g[0] + bb * g[2];
    u[0] = g[0] * (1 / (aa * bb));
    u[1] = (even_a + a * g[1]) * (1 / (2 * aa * (aa - bb)));
    u[2] = (even_a - a * g[1]) * (1 / (2 * aa * (aa - bb)));
    u[3] = (even_b + b * g[1]) * (1 / (2 * bb * (bb - aa)));
    u[4] = (even_b - b * g[1]) * (1 / (2 * bb * (bb - aa)));
    u[5] = g[2];
  }

  EPKIT_INLINE static void input(const Vec (&d)[6], Vec (&v)[6]) {
    const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    v[0] = aa * bb * d[0] + (d[4] - (aa + bb) * d[2]);
    v[1] = even_a + a * odd_a;
    v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b;
    v[4] = even_b - b * odd_b;
    v[5] = aa * bb * d[1] + (d[5] - (aa + bb) * d[3]);
  }

  EPKIT_INLINE static void output(const Vec (&m)[6], Vec (&y)[4]) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Vec even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = aa * a * odd_a + (bb * b * odd_b + m[5]);
  }
};

template <int In, int Out>
using Transform = void (*)(const Vec (&)[In], Vec (&)[Out]);

template <int In, int Out, class Read, class Write>
EPKIT_INLINE void transform_line(Transform<In, Out> transform, Read read, Write write) {
  Vec line[In], result[Out];
  EPKIT_UNROLL
  for (int place = 0; place < In; ++place) {
    line[place] = read(place);
  }
  transform(line, result);
  EPKIT_UNROLL
  for (int place = 0; place < Out; ++place) {
    write(place, result[place]);
  }
}

// Applies `transform` to a line, or down the columns of a square and then along its rows. Places
// count row by row.
template <int Axes, int In, int Out, class Read, class Write>
EPKIT_INLINE void transform_tile(Transform<In, Out> transform, Read read, Write write) {
  if constexpr (Axes == 1) {
    return transform_line(transform, read, write);
  }
  Vec halfway[In][Out];
  for (int column = 0; column < In; ++column) {
    transform_line(
        transform, [&](int row) EPKIT_INLINE_LAMBDA { return read(row * In + column); },
        [&](int row, Vec value) EPKIT_INLINE_LAMBDA { halfway[column][row] = value; });
  }
  for (int row = 0; row < Out; ++row) {
    transform_line(
        transform, [&](int column) EPKIT_INLINE_LAMBDA { return halfway[column][row]; },
        [&](int column, Vec value) EPKIT_INLINE_LAMBDA { write(row * Out + column, value); });
  }
}

template <int Axes, int In, int Out, Transform<In, Out> transform>
float winograd_forward(const float* const* places, int64_t channels, float* points,
                       int64_t stride) {
  Vec largest = {};
  for_each_vector(channels, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    const auto read = [&](int place) EPKIT_INLINE_LAMBDA {
      const Vec value = load(places[place] + at, lanes);
      largest = larger_magnitude(largest, value);
      return value;
    };
    const auto write = [=](int point, Vec value) {
      store(points + point * stride + at, value, lanes);
    };
    transform_tile<Axes, In, Out>(transform, read, write);
  });
  return fold_lanes(largest, larger_magnitude);
}

template <int Axes, int M>
void winograd_output(const WinogradOutput& tile) {
  const Finish finish(tile.activation);
  const WinogradOutput t = tile;
  for_each_vector(t.channels, [&](int64_t at, int64_t lanes) EPKIT_INLINE_LAMBDA {
    const Vec bias = t.bias ? load(t.bias + at, lanes) : Vec{};
    const auto read = [&](int point) { return load(t.points + point * t.stride + at, lanes); };
    const auto write = [&](int place, Vec value) {
      if (const int64_t offset = t.offsets[place]; offset >= 0) {
        value += t.residual ? bias + load(t.residual + offset + at, lanes) : bias;
        store(t.y + offset + at, finish.clips ? clip(value, finish.low, finish.high) : value,
              lanes);
      }
    };
    transform_tile<Axes, M + 2, M>(Winograd<M>::output, read, write);
  });
  for (int place = 0; finish.needs_pass && place < (Axes == 1 ? M : M * M); ++place) {
    if (const int64_t offset = t.offsets[place]; offset >= 0) {
      activate(t.activation, t.y + offset, t.y + offset, t.channels);
    }
  }
}

template <int M, int Axes = 2>
constexpr WinogradTransforms kWinograd = {
    .weights = winograd_forward<Axes, 3, M + 2, Winograd<M>::weights>,
    .input = winograd_forward<Axes, M + 2, M + 2, Winograd<M>::input>,
    .output = winograd_output<Axes, M>,
};

}  // namespace
}  // namespace epkit::simd
