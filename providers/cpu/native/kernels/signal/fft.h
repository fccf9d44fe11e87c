// The fast Fourier transform, for any length.
#pragma once

#include <complex>
#include <memory>
#include <vector>

#include "runtime/run.h"

namespace epkit {

// Transforms a few signals at once, one to a vector lane, so that every radix vectorises. It works
// in double precision, which keeps bins that should be zero at zero in single precision.
class Fft {
 public:
  static constexpr int kSignals = 2;
  using Lanes = double __attribute__((vector_size(kSignals * sizeof(double))));
  struct Point {
    Lanes re, im;
  };

  Fft(Run& run, int64_t length);

  Scratch<Point> allocate_space(Worker& worker) const;
  // The signals are the first `length` points. The result is somewhere in the same space.
  Point* transform(Worker& worker, std::span<Point> space) const;

 private:
  using Complex = std::complex<double>;

  void prepare_convolution(Run& run);
  Point* convolve(Worker& worker, std::span<Point> points) const;
  template <int kRadix>
  void combine(int64_t radix, int64_t stride, const Point* x, Point* y) const;

  int64_t length_;
  std::vector<int64_t> radices_;
  // The roots of unity; or Bluestein's chirp, for a length with a large prime factor.
  Scratch<Complex> turns_;
  Scratch<Complex> chirp_spectrum_;
  std::unique_ptr<Fft> padded_;
};

}  // namespace epkit
