// A depthwise convolution together with the dense one before it, the pointwise one after it, or
// both, as in MobileNet's blocks. The wide tensors between them are made and used a few rows at a
// time, and never leave the cache of the core that made them.
#include "kernels/convolution/conv.h"
#include "runtime/program.h"

namespace epkit {
namespace {

enum Input { kX, kResidual };

// With this many rows, a product's arithmetic outweighs the time to read its weights.
constexpr int64_t kMinBandPixels = 48;
// Neighbouring tasks both compute the rows that their windows share, so each needs enough rows.
constexpr int64_t kMinTaskRows = 6;
// Without a pointwise stage, a wide tensor that fits a core's cache is not worth those shared rows.
constexpr int64_t kCachedFloats = 96 << 10;

struct Stages {
  const Conv* expand;  // Optional.
  const Conv* depthwise;
  const Conv* project;  // Optional.

  const Conv& last() const { return project ? *project : *depthwise; }
};

// The block laid over one input. A row is one position along the first spatial axis, and rows are
// numbered across the batch.
class Bands {
 public:
  Bands(const Stages& stages, const Tensor& x)
      : stages_(stages), x_(x.data<float>()), batch_(x.dim(0)) {
    Shape shape = x.shape();
    if (stages.expand) {
      expand_ = stages.expand->window(shape);
      shape = expand_.output_shape(batch_, channels());
    }
    window_ = stages.depthwise->window(shape);
    if (stages.project) {
      project_ = stages.project->window(window_.output_shape(batch_, channels()));
    }
    wide_row_ = window_.input.count(1, window_.rank());
    row_ = window_.output.count(1, window_.rank());
  }

  Shape output_shape() const {
    return (stages_.project ? project_ : window_).output_shape(batch_, outputs());
  }
  int64_t rows() const { return batch_ * window_.output[0]; }
  bool suits(int threads) const {
    const double wide_floats = 1.0 * batch_ * window_.input.count() * channels();
    const bool pays =
        stages_.project ? project_.is_pointwise() : wide_floats > threads * kCachedFloats;
    return pays && window_.rank() > 1 && row_ > 0 && wide_row_ > 0 &&
           rows() >= threads * kMinTaskRows;
  }

  double work() const {
    const int64_t narrow = stages_.project ? outputs() : stages_.expand->shape().inputs();
    return 1.0 * rows() * row_ * channels() * (narrow / 8.0 + 2);
  }

  void compute(Worker& worker, int64_t first, int64_t end, const GemmOutput& out) const {
    const Scratch<float> ring =
        worker.scratch<float>(stages_.expand ? ring_rows() * wide_row_ * channels() : 0);
    const Scratch<float> band =
        worker.scratch<float>(stages_.project ? band_rows() * row_ * channels() : 0);
    const int64_t height = window_.output[0];
    int64_t expanded = 0;  // The wide rows before this one are in the ring, or no longer needed.
    while (first < end) {
      // Bands are evened out, and none crosses into the next image.
      const int64_t left = std::min(end - first, height - first % height);
      const int64_t rows = ceil_div(left, ceil_div(left, band_rows()));
      const GemmOutput result = out.at(first * row_, 0);
      Convolution depthwise{window_, batch_, x_,
                            stages_.project ? output_of(*stages_.depthwise, band.span()) : result};
      if (stages_.expand) {
        const int64_t needed = wide_row_at(first + rows - 1, reach());
        expand(worker, std::max(expanded, wide_row_at(first, 0)), needed, ring.span());
        expanded = needed;
        depthwise.x = ring.data();
        depthwise.ring_pixels = ring_rows() * wide_row_;
      }
      stages_.depthwise->filter().convolve_part(worker, depthwise, first * row_, rows * row_);
      if (stages_.project) {
        stages_.project->filter().convolve_part(worker, {project_, batch_, band.data(), result}, 0,
                                                rows * row_);
      }
      first += rows;
    }
  }

 private:
  int64_t channels() const { return stages_.depthwise->shape().outputs(); }
  int64_t outputs() const { return stages_.last().shape().outputs(); }
  int64_t reach() const { return (window_.kernel[0] - 1) * window_.dilations[0] + 1; }
  int64_t band_rows() const { return ceil_div(kMinBandPixels, row_); }
  int64_t ring_rows() const {
    return std::min((band_rows() - 1) * window_.strides[0] + reach(), window_.input[0]);
  }

  // The wide row that lies `offset` into the window of an output row, kept within its image.
  int64_t wide_row_at(int64_t row, int64_t offset) const {
    const int64_t height = window_.output[0];
    const int64_t within = row % height * window_.strides[0] - window_.pads_before[0] + offset;
    return row / height * window_.input[0] + std::clamp<int64_t>(within, 0, window_.input[0]);
  }

  void expand(Worker& worker, int64_t first, int64_t end, std::span<float> ring) const {
    while (first < end) {
      const int64_t slot = first % ring_rows();
      const int64_t rows = std::min(end - first, ring_rows() - slot);
      const GemmOutput out = output_of(*stages_.expand, ring).at(slot * wide_row_, 0);
      stages_.expand->filter().convolve_part(worker, {expand_, batch_, x_, out}, first * wide_row_,
                                             rows * wide_row_);
      first += rows;
    }
  }

  GemmOutput output_of(const Conv& stage, std::span<float> target) const {
    return {target.data(), channels(), stage.bias(), nullptr, stage.epilogue().activation()};
  }

  Stages stages_;
  const float* x_;
  int64_t batch_;
  Window expand_, window_, project_;
  int64_t wide_row_, row_;  // Pixels per row, before and after the depthwise stage.
};

// `stages` is the program of the two or three convolutions. It takes this kernel's inputs, and is
// run unfused where working in bands of rows would not be faster.
class SeparableBlock final : public Kernel {
 public:
  explicit SeparableBlock(const Setup& setup) : program_(setup.program("stages")) {
    const auto stage = [&](int index) {
      return &dynamic_cast<const Conv&>(program_->kernel(index));
    };
    const int depthwise = setup.flag("expands") ? 1 : 0;
    const bool projects = depthwise + 1 < program_->step_count();
    stages_ = {depthwise ? stage(0) : nullptr, stage(depthwise),
               projects ? stage(depthwise + 1) : nullptr};
  }

  void run(Call& call) const override {
    const Bands bands(stages_, call.input(kX));
    const int threads = call.run.threads_for(bands.work());
    if (!bands.suits(threads)) {
      return run_stages(call);
    }
    const Conv& last = stages_.last();
    const auto compute = [&](float* y, const float* residual, const simd::Activation& activation) {
      const GemmOutput out{y, last.shape().outputs(), last.bias(), residual, activation};
      const int64_t rows = bands.rows();
      const int64_t tasks = threads * std::max<int64_t>(rows / (threads * 4 * kMinTaskRows), 1);
      call.run.parallel(tasks, threads, [&](int64_t task, Worker& worker) {
        bands.compute(worker, rows * task / tasks, rows * (task + 1) / tasks, out);
      });
    };
    Epilogue(last.epilogue().activation(), kResidual).produce(call, bands.output_shape(), compute);
  }

 private:
  void run_stages(Call& call) const {
    std::vector<Value> inputs;
    for (int index = 0; index < call.input_count(); ++index) {
      inputs.push_back(call.take(index));
    }
    // A profile shows the block as one step either way, so its time counts once.
    Recording* recording = call.run.exchange_recording(nullptr);
    call.set_output(0, std::move(program_->execute(call.run, std::move(inputs)).at(0)));
    call.run.exchange_recording(recording);
  }

  std::shared_ptr<const Program> program_;
  Stages stages_;
};

EPKIT_KERNEL(SeparableBlock, "SeparableBlock");

}  // namespace
}  // namespace epkit
