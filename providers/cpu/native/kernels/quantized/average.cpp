// The global average of quantized images, summed as integers so that they need no copy in floats.
#include "kernels/quantized/bytes.h"
#include "runtime/kernel.h"

namespace epkit {
namespace {

// Channels are summed this many at a time, so that their sums stay in the first-level cache.
constexpr int64_t kChannelsPerTask = 256;

// Inputs: channels-last bytes, their scale and their zero point. The result is float.
void average_bytes(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() >= 3, "expected images with at least 3 axes, got the shape ", x.shape());
  const simd::ByteSource source =
      byte_source(x, static_cast<float>(call.input(1).to_real()), call.optional_input(2));
  const int64_t images = x.dim(0), channels = x.dim(-1);
  const int64_t pixels = x.shape().count(1, x.rank() - 1);
  Shape shape = Shape::filled(x.rank(), 1);
  shape[0] = images;
  shape.back() = channels;
  float* const y = call.output(0, DType::kFloat, shape).raw<float>();

  const int64_t bands = ceil_div(channels, kChannelsPerTask);
  const int threads = call.run.threads_for(x.count() / 2.0);
  call.run.parallel(images * bands, threads, [&](int64_t task, Worker&) {
    const int64_t image = task / bands, first = task % bands * kChannelsPerTask;
    const int64_t width = std::min(kChannelsPerTask, channels - first);
    int64_t sums[kChannelsPerTask] = {};
    for (int64_t pixel = image * pixels; pixel < (image + 1) * pixels; ++pixel) {
      const uint8_t* codes = source.data + pixel * channels + first;
      for (int64_t i = 0; i < width; ++i) {
        sums[i] += codes[i] ^ source.flip;
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      const double steps = static_cast<double>(sums[i]) / pixels - source.zero;
      y[image * channels + first + i] = static_cast<float>(steps * source.scale);
    }
  });
}

EPKIT_FUNCTION(average_bytes, "AverageBytes");

}  // namespace
}  // namespace epkit
