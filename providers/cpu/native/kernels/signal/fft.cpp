#include "kernels/signal/fft.h"

#include <bit>
#include <numbers>

namespace epkit {
namespace {

using Point = Fft::Point;

// A pass costs its radix per point. Past this, a convolution of a longer length is cheaper.
constexpr int64_t kMaxRadix = 31;

Point operator+(const Point& a, const Point& b) {
  return {a.re + b.re, a.im + b.im};
}

Point operator-(const Point& a, const Point& b) {
  return {a.re - b.re, a.im - b.im};
}

Point operator*(const Point& a, std::complex<double> b) {
  return {a.re * b.real() - a.im * b.imag(), a.re * b.imag() + a.im * b.real()};
}

Point conjugate(const Point& a) {
  return {a.re, -a.im};
}

// exp(-2 pi i * part / whole), exact at the quarter turns.
std::complex<double> turn(int64_t part, int64_t whole) {
  const double angle = std::numbers::pi / 2 * (4 * part % whole) / whole;
  const double c = std::cos(angle), s = std::sin(angle);
  const std::complex<double> quadrants[] = {{c, -s}, {-s, -c}, {-c, s}, {s, c}};
  return quadrants[4 * part / whole];
}

}  // namespace

Fft::Fft(Run& run, int64_t length) : length_(length), turns_(run.scratch<Complex>(length)) {
  int64_t rest = length;
  for (; rest % 4 == 0; rest /= 4) {
    radices_.push_back(4);
  }
  for (int64_t radix = 2; radix <= kMaxRadix; ++radix) {
    for (; rest % radix == 0; rest /= radix) {
      radices_.push_back(radix);
    }
  }
  if (rest > 1) {
    prepare_convolution(run);
    return;
  }
  run.parallel_ranges(length, 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      turns_[i] = turn(i, length);
    }
  });
}

void Fft::prepare_convolution(Run& run) {
  const int64_t size = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length_ - 1));
  padded_ = std::make_unique<Fft>(run, size);
  const Scratch<Point> chirp = padded_->allocate_space(run);
  std::fill_n(chirp.data(), size, Point{});
  for (int64_t i = 0, square = 0; i < length_; square = (square + 2 * i++ + 1) % (2 * length_)) {
    run.tick();
    turns_[i] = turn(square, 2 * length_);
    chirp[i] = chirp[(size - i) % size] = {Lanes{turns_[i].real()}, Lanes{-turns_[i].imag()}};
  }
  const Point* spectrum = padded_->transform(run, chirp.span());
  chirp_spectrum_ = run.scratch<Complex>(size);
  for (int64_t i = 0; i < size; ++i) {
    chirp_spectrum_[i] = {spectrum[i].re[0] / size, spectrum[i].im[0] / size};
  }
}

// The inverse transform is the forward one, between two conjugations.
Point* Fft::convolve(Worker& worker, std::span<Point> points) const {
  const int64_t size = padded_->length_;
  for (int64_t i = 0; i < size; ++i) {
    points[i] = i < length_ ? points[i] * turns_[i] : Point{};
  }
  const Point* spectrum = padded_->transform(worker, points);
  for (int64_t i = 0; i < size; ++i) {
    points[i] = conjugate(spectrum[i] * chirp_spectrum_[i]);
  }
  Point* result = padded_->transform(worker, points);
  for (int64_t i = 0; i < length_; ++i) {
    result[i] = conjugate(result[i]) * turns_[i];
  }
  return result;
}

// One pass of Stockham's algorithm, which needs no reordering. kRadix is 0 for an odd radix.
template <int kRadix>
void Fft::combine(int64_t radix, int64_t stride, const Point* x, Point* y) const {
  const int64_t gap = length_ / radix;
  for (int64_t first = 0; first < gap; first += stride) {
    for (int64_t i = 0; i < stride; ++i) {
      const Point* in = x + first + i;
      Point* out = y + first * radix + i;
      const auto put = [&](int64_t k, const Point& sum) {
        out[k * stride] = sum * turns_[k * first];
      };
      if constexpr (kRadix == 2) {
        out[0] = in[0] + in[gap];
        put(1, in[0] - in[gap]);
      } else if constexpr (kRadix == 4) {
        const Point even_sum = in[0] + in[2 * gap], even_gap = in[0] - in[2 * gap];
        const Point odd_sum = in[gap] + in[3 * gap], odd_gap = in[gap] - in[3 * gap];
        const Point turned{odd_gap.im, -odd_gap.re};
        out[0] = even_sum + odd_sum;
        put(1, even_gap + turned);
        put(2, even_sum - odd_sum);
        put(3, even_gap - turned);
      } else {
        // Inputs j and radix - j share their cosines and sines, as do those outputs.
        Point sums[kMaxRadix / 2 + 1], gaps[kMaxRadix / 2 + 1];
        out[0] = in[0];
        for (int64_t j = 1; 2 * j < radix; ++j) {
          sums[j] = in[j * gap] + in[(radix - j) * gap];
          gaps[j] = in[j * gap] - in[(radix - j) * gap];
          out[0] = out[0] + sums[j];
        }
        for (int64_t k = 1; 2 * k < radix; ++k) {
          Point cosines = in[0], sines{};
          for (int64_t j = 1, power = k; 2 * j < radix; ++j) {
            const Complex root = turns_[power * gap];
            cosines = cosines + Point{sums[j].re * root.real(), sums[j].im * root.real()};
            sines = sines + Point{-gaps[j].im * root.imag(), gaps[j].re * root.imag()};
            power += power + k < radix ? k : k - radix;
          }
          put(k, cosines + sines);
          put(radix - k, cosines - sines);
        }
      }
    }
  }
}

Scratch<Point> Fft::allocate_space(Worker& worker) const {
  return padded_ ? padded_->allocate_space(worker) : worker.scratch<Point>(2 * length_);
}

Point* Fft::transform(Worker& worker, std::span<Point> space) const {
  if (padded_) {
    return convolve(worker, space);
  }
  Point* points = space.data();
  Point* spare = points + length_;
  int64_t stride = 1;
  for (int64_t radix : radices_) {
    const auto pass = radix == 4   ? &Fft::combine<4>
                      : radix == 2 ? &Fft::combine<2>
                                   : &Fft::combine<0>;
    worker.poll();
    (this->*pass)(radix, stride, points, spare);
    std::swap(points, spare);
    stride *= radix;
  }
  return points;
}

}  // namespace epkit
