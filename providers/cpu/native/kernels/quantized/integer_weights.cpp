#include "kernels/quantized/integer_weights.h"

#include <algorithm>

#include "runtime/shape.h"

namespace epkit {
namespace {

constexpr int64_t kWordDepth = 2;
constexpr int64_t kByteDepth = 8;
// With more extra steps than one in so many, the byte form is no faster than the word form.
constexpr int64_t kStepsPerExtraStep = 6;

int64_t panel_width() {
  return simd::quantized_table().integer_panel_width;
}

// Both as int8, which keeps their difference.
int weight_at(const IntegerMatrix& source, int64_t k, int64_t column) {
  const uint8_t byte = source.data[k * source.depth_stride + column * source.column_stride];
  return static_cast<int8_t>(source.is_signed ? byte : byte ^ simd::kSignFlip);
}

int zero_at(const IntegerMatrix& source, int64_t column) {
  const uint8_t byte = source.zeros ? source.zeros[column * source.zero_step] : 0;
  return static_cast<int8_t>(source.is_signed ? byte : byte ^ simd::kSignFlip);
}

// Moves as much of the weights, which are [column][depth], into a step as cannot overflow its
// quads. Tells whether any is left.
bool fill_byte_step(int16_t* weights, int64_t width, int8_t* step) {
  bool left = false;
  for (int64_t column = 0; column < width; ++column) {
    for (int quad = 0; quad < 2; ++quad) {
      int above = simd::kMaxQuadWeight;
      int below = simd::kMaxQuadWeight;
      for (const int k : {2 * quad, 2 * quad + 1, 2 * quad + 4, 2 * quad + 5}) {
        int16_t& weight = weights[column * kByteDepth + k];
        const int taken = std::clamp<int>(weight, -below, std::min(above, INT8_MAX));
        above -= std::max(taken, 0);
        below += std::min(taken, 0);
        weight -= taken;
        left |= weight != 0;
        step[(k / 4 * width + column) * 4 + k % 4] = static_cast<int8_t>(taken);
      }
    }
  }
  return left;
}

}  // namespace

IntegerWeights::IntegerWeights(const IntegerMatrix& source, bool reused) : depth_(source.depth()) {
  require(depth_ <= INT32_MAX, "an integer product is at most ", INT32_MAX, " deep, not ", depth_);
  check_allocation(checked_mul(source.columns, 4 * sizeof(int32_t)));
  column_sums_.resize(source.columns);
  if (!reused || !simd::quantized_table().has_byte_form || !pack_bytes(source)) {
    pack_words(source);
  }
}

void IntegerWeights::pack_words(const IntegerMatrix& source) {
  const int64_t width = panel_width();
  const int64_t length = source.segment_length;
  const int64_t padded_length = round_up(length, kWordDepth);
  const int64_t panel_count = ceil_div(source.columns, width);
  form_ = simd::IntegerForm::kWords;
  widened_size_ = source.segments * padded_length * width;
  bytes_ = HeapArray<int8_t>(checked_mul(panel_count, widened_size_));
  zeros_.resize(panel_count * width * kWordDepth);
  panels_.clear();
  stretches_.clear();
  for (int32_t segment = 0; segment < source.segments && length > 0; ++segment) {
    stretches_.push_back({segment, 0, static_cast<int32_t>(padded_length / kWordDepth)});
  }
  for (int64_t panel = 0; panel < panel_count; ++panel) {
    panels_.push_back({panel * widened_size_, 0, std::ssize(stretches_)});
    int8_t* const bytes = bytes_.data() + panel * widened_size_;
    if ((panel + 1) * width > source.columns) {
      std::fill_n(bytes, widened_size_, 0);
    }
    for (int64_t lane = 0; lane < std::min(width, source.columns - panel * width); ++lane) {
      const int64_t column = panel * width + lane;
      const int zero = zero_at(source, column);
      std::fill_n(&zeros_[column * kWordDepth], kWordDepth, zero);
      int8_t* pair = bytes + lane * kWordDepth;
      int32_t sum = 0;
      for (int64_t start = 0; start < depth_; start += length) {
        for (int64_t k = start; k < start + length; k += kWordDepth, pair += width * kWordDepth) {
          const int first = weight_at(source, k, column);
          const int second = k + 1 < start + length ? weight_at(source, k + 1, column) : zero;
          pair[0] = static_cast<int8_t>(first);
          pair[1] = static_cast<int8_t>(second);
          sum += first + second - 2 * zero;
        }
      }
      column_sums_[column] = sum;
    }
  }
}

// Where a step's weights are too large, what is over goes into extra steps that read the same
// elements of A again. Gives up if there are many.
bool IntegerWeights::pack_bytes(const IntegerMatrix& source) {
  const int64_t width = panel_width();
  const int64_t length = source.segment_length;
  const int64_t step_size = width * kByteDepth;
  const int64_t panel_steps = source.segments * ceil_div(length, kByteDepth);
  const int64_t panel_count = ceil_div(source.columns, width);
  // Short segments waste most of a step. Three steps of words cost as much as one of bytes.
  if (3 * ceil_div(length, kByteDepth) > ceil_div(length, kWordDepth) || length == 0) {
    return false;
  }
  int64_t spare_steps = panel_count * panel_steps / kStepsPerExtraStep;
  bytes_ = HeapArray<int8_t>(checked_mul(panel_count * panel_steps + spare_steps, step_size));
  int8_t* next = bytes_.data();
  std::vector<int16_t> weights(step_size);  // All zero between steps.
  for (int64_t first = 0; first < source.columns; first += width) {
    Panel panel = {next - bytes_.data(), std::ssize(stretches_), 0};
    int8_t* step = next;
    next += panel_steps * step_size;
    for (int32_t segment = 0; segment < source.segments; ++segment) {
      stretches_.push_back({segment, 0, static_cast<int32_t>(ceil_div(length, kByteDepth))});
    }
    for (int32_t segment = 0; segment < source.segments; ++segment) {
      for (int64_t start = 0; start < length; start += kByteDepth, step += step_size) {
        for (int64_t column = first; column < std::min(first + width, source.columns); ++column) {
          const int zero = zero_at(source, column);
          for (int64_t k = 0; k < std::min(kByteDepth, length - start); ++k) {
            const int weight = weight_at(source, segment * length + start + k, column) - zero;
            weights[(column - first) * kByteDepth + k] = static_cast<int16_t>(weight);
            column_sums_[column] += weight;
          }
        }
        for (bool left = fill_byte_step(weights.data(), width, step); left; next += step_size) {
          if (--spare_steps < 0) {
            return false;
          }
          stretches_.push_back({segment, static_cast<int32_t>(start), 1});
          left = fill_byte_step(weights.data(), width, next);
        }
      }
    }
    panel.stretch_count = std::ssize(stretches_) - panel.first_stretch;
    panels_.push_back(panel);
  }
  return true;
}

void IntegerWeights::select_panel(int64_t index, simd::IntegerBlock& block) const {
  const Panel& panel = panels_[index];
  block.form = form_;
  block.stretches = stretches_.data() + panel.first_stretch;
  block.stretch_count = panel.stretch_count;
  block.b = bytes_.data() + panel.first_byte;
  if (form_ == simd::IntegerForm::kWords) {
    block.b_zeros = zeros_.data() + index * panel_width() * kWordDepth;
  }
}

}  // namespace epkit
