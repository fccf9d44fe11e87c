#pragma once

#include <cmath>
#include <cstdint>
#include <utility>

namespace epkit::vitisai {

// A DPU cannot divide. It averages a window by taking sum * m / 2^s; this gives {m, s}.
inline std::pair<int, int> average_scale(int height, int width) {
  constexpr int kSquares[][3] = {{3, 7, 6}, {5, 10, 8}, {6, 7, 8}, {7, 21, 10}, {14, 21, 12}};
  for (const auto& [side, multiplier, shift] : kSquares) {
    if (height == side && width == side) return {multiplier, shift};
  }
  const double area = static_cast<double>(height) * width;
  std::pair<int, int> best{0, 0};
  double least_error = 2;
  for (int shift = 0; std::ldexp(1.0, shift) < 128 * area; ++shift) {
    const double multiplier = std::round(std::ldexp(1.0, shift) / area);
    const double error = std::abs(std::ldexp(multiplier, -shift) - 1 / area);
    if (error < least_error) {
      least_error = error;
      best = {static_cast<int>(multiplier), shift};
    }
  }
  return best;
}

}  // namespace epkit::vitisai
