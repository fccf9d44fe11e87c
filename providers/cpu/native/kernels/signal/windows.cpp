// Windows and filter banks, in double precision.
#include <cmath>
#include <numbers>

#include "runtime/kernel.h"

namespace epkit {
namespace {

// The sum of terms[k] * cos(k * angle), where the angle goes from 0 to 2 pi.
class CosineWindow final : public Kernel {
 public:
  explicit CosineWindow(const Setup& setup)
      : terms_(setup.reals("terms")), periodic_(setup.flag("periodic")) {}

  void run(Call& call) const override {
    const int64_t size = call.input(0).to_integer();
    double* y = call.output(0, DType::kDouble, {size}).raw<double>();
    const double step = 2 * std::numbers::pi / std::max<int64_t>(periodic_ ? size : size - 1, 1);
    call.run.parallel_ranges(size, 64, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        y[i] = 0;
        for (int k = 0; k < std::ssize(terms_); ++k) {
          y[i] += terms_[k] * std::cos(k * i * step);
        }
      }
    });
  }

 private:
  std::vector<double> terms_;
  bool periodic_;
};

EPKIT_KERNEL(CosineWindow, "CosineWindow");

double to_mel(double hertz) {
  return 2595 * std::log10(1 + hertz / 700);
}

double to_hertz(double mel) {
  return 700 * (std::pow(10, mel / 2595) - 1);
}

void mel_filters(Call& call) {
  const int64_t filters = call.input(0).to_integer(), length = call.input(1).to_integer();
  const int64_t rate = call.input(2).to_integer();
  const double lowest = call.input(3).to_real(), highest = call.input(4).to_real();
  require(length >= 0 && rate > 0, "the DFT length ", length, " or the sample rate ", rate,
          " is not positive");
  require(lowest >= 0 && lowest <= highest, "the edges ", lowest, " and ", highest,
          " Hz are negative or out of order");
  const int64_t bins = length / 2 + 1;
  const Tensor& y = call.output(0, DType::kDouble, {bins, filters});
  y.fill_zero();
  const double step = (to_mel(highest) - to_mel(lowest)) / (filters + 2.0);
  const auto bin_of = [&](int64_t edge) {
    const double hertz = edge == 0 ? lowest : to_hertz(to_mel(lowest) + edge * step);
    const double bin = std::floor((length + 1.0) * hertz / rate);
    require(bin < bins, "the upper edge of ", highest, " Hz is past half the sample rate ", rate);
    return static_cast<int64_t>(std::max(bin, 0.0));
  };
  for (int64_t filter = 0; filter < filters; ++filter) {
    call.run.poll();
    const int64_t low = bin_of(filter), peak = bin_of(filter + 1), high = bin_of(filter + 2);
    double* column = y.raw<double>() + filter;
    for (int64_t bin = low; bin < high; ++bin) {
      column[bin * filters] =
          bin < peak ? 1.0 * (bin - low) / (peak - low) : 1.0 * (high - bin) / (high - peak);
    }
    column[peak * filters] = 1;
  }
}

EPKIT_FUNCTION(mel_filters, "MelFilters");

}  // namespace
}  // namespace epkit
