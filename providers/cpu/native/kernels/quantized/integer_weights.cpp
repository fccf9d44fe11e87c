#include "kernels/quantized/integer_weights.h"

#include <algorithm>
#include <array>

#include "runtime/shape.h"

namespace epkit {
namespace {

constexpr int64_t kWordDepth = simd::kGroupDepth;
constexpr int64_t kByteDepth = 2 * simd::kGroupDepth;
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

// Writes a column's place in each group of kWords, and gives its sum.
int32_t pack_column(IntegerMatrix source, int64_t column, int8_t* group, int64_t width) {
  const int zero = zero_at(source, column);
  int32_t sum = 0;
  for (int64_t start = 0; start < source.depth(); start += source.segment_length) {
    const int64_t end = start + source.segment_length;
    for (int64_t k = start; k < end; k += kWordDepth, group += width * kWordDepth) {
      const auto take = [&](int64_t depth) {
        const int weight = depth < end ? weight_at(source, depth, column) : zero;
        sum += weight - zero;
        return static_cast<int8_t>(weight);
      };
      std::ranges::copy(std::array{take(k), take(k + 2), take(k + 1), take(k + 3)}, group);
    }
  }
  return sum;
}

// Moves as much of the weights, which are [depth][column], into a step as cannot overflow.
// Tells whether any is left. All in 16 bits and without branches, so that columns go in vectors.
bool fill_byte_step(int16_t* __restrict weights, int64_t width, int8_t* __restrict step) {
  int16_t left = 0;
#pragma GCC ivdep
  for (int64_t column = 0; column < width; ++column) {
    // Each quad of weights that is summed in 16 bits has room for so much above and below zero.
    int16_t above[] = {simd::kMaxWeightSum, simd::kMaxWeightSum};
    int16_t below[] = {-simd::kMaxWeightSum, -simd::kMaxWeightSum};
#pragma GCC unroll 8
    for (int k = 0; k < kByteDepth; ++k) {
      const int quad = k / 2 % 2;
      const int16_t weight = weights[k * width + column];
      const int16_t most = std::min<int16_t>(above[quad], INT8_MAX);
      const int16_t taken = std::min(std::max(weight, below[quad]), most);
      above[quad] -= std::max<int16_t>(taken, 0);
      below[quad] -= std::min<int16_t>(taken, 0);
      weights[k * width + column] = weight - taken;
      left |= weight - taken;
      step[(k / 4 * width + column) * 4 + k % 4] = static_cast<int8_t>(taken);
    }
  }
  return left != 0;
}

}  // namespace

IntegerWeights::IntegerWeights(const IntegerMatrix& source, bool reused) : depth_(source.depth()) {
  require(depth_ <= INT32_MAX, "an integer product is at most ", INT32_MAX, " deep, not ", depth_);
  check_allocation(checked_mul(source.columns, 4 * sizeof(int32_t)));
  const auto pack = [&] {
    column_sums_.resize(source.columns);
    if (!reused || !simd::quantized_table().has_byte_forms || !pack_bytes(source)) {
      pack_words(source);
    }
  };
  packing::pack_or_restore(pack, form_, suits_small_inputs_, bytes_, panels_, stretches_, zeros_,
                           column_sums_);
}

void IntegerWeights::add_stretches(const IntegerMatrix& source, int64_t step_depth) {
  const int64_t length = round_up(source.segment_length, step_depth);
  for (int32_t segment = 0; segment < source.segments; ++segment) {
    for (int64_t start = 0; start < length; start += simd::kMaxStretchDepth) {
      const int64_t depth = std::min<int64_t>(simd::kMaxStretchDepth, length - start);
      stretches_.push_back({segment, static_cast<int32_t>(start), static_cast<int32_t>(depth)});
    }
  }
}

void IntegerWeights::pack_words(const IntegerMatrix& source) {
  const int64_t width = panel_width();
  const int64_t length = source.segment_length;
  const int64_t panel_size = source.segments * round_up(length, kWordDepth) * width;
  const int64_t panel_count = ceil_div(source.columns, width);
  form_ = simd::IntegerForm::kWords;
  suits_small_inputs_ = simd::quantized_table().has_byte_forms;
  bytes_ = packing::Array<int8_t>(checked_mul(panel_count, panel_size));
  zeros_.resize(2 * panel_count * width);
  panels_.clear();
  stretches_.clear();
  add_stretches(source, kWordDepth);
  for (int64_t panel = 0; panel < panel_count; ++panel) {
    panels_.push_back({panel * panel_size, 0, std::ssize(stretches_)});
    int8_t* const bytes = bytes_.data() + panel * panel_size;
    if ((panel + 1) * width > source.columns) {
      std::fill_n(bytes, panel_size, 0);
    }
    for (int64_t lane = 0; lane < std::min(width, source.columns - panel * width); ++lane) {
      const int64_t column = panel * width + lane;
      const int zero = zero_at(source, column);
      std::fill_n(&zeros_[2 * column], 2, zero);
      suits_small_inputs_ &= zero == 0;
      column_sums_[column] = pack_column(source, column, bytes + lane * kWordDepth, width);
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
  // Short segments waste much of a step, which costs as much as one and a half of words.
  if (3 * ceil_div(length, kByteDepth) > 2 * ceil_div(length, kWordDepth) || length == 0) {
    return false;
  }
  int64_t spare_steps = panel_count * panel_steps / kStepsPerExtraStep;
  bytes_ = packing::Array<int8_t>(checked_mul(panel_count * panel_steps + spare_steps, step_size));
  int8_t* next = bytes_.data();
  std::vector<int16_t> weights(step_size);  // All zero between steps.
  for (int64_t first = 0; first < source.columns; first += width) {
    Panel panel = {next - bytes_.data(), std::ssize(stretches_), 0};
    int8_t* step = next;
    next += panel_steps * step_size;
    add_stretches(source, kByteDepth);
    for (int32_t segment = 0; segment < source.segments; ++segment) {
      for (int64_t start = 0; start < length; start += kByteDepth, step += step_size) {
        for (int64_t column = first; column < std::min(first + width, source.columns); ++column) {
          const int zero = zero_at(source, column);
          for (int64_t k = 0; k < std::min(kByteDepth, length - start); ++k) {
            const int weight = weight_at(source, segment * length + start + k, column) - zero;
            weights[k * width + column - first] = static_cast<int16_t>(weight);
            column_sums_[column] += weight;
          }
        }
        for (bool left = fill_byte_step(weights.data(), width, step); left; next += step_size) {
          if (--spare_steps < 0) {
            return false;
          }
          stretches_.push_back({segment, static_cast<int32_t>(start), kByteDepth});
          left = fill_byte_step(weights.data(), width, next);
        }
      }
    }
    panel.stretch_count = std::ssize(stretches_) - panel.first_stretch;
    panels_.push_back(panel);
  }
  bytes_.shorten(next - bytes_.data());
  return true;
}

void IntegerWeights::select_panel(int64_t index, simd::IntegerBlock& block) const {
  const Panel& panel = panels_[index];
  block.form = form_;
  block.stretches = stretches_.data() + panel.first_stretch;
  block.stretch_count = panel.stretch_count;
  block.b = bytes_.data() + panel.first_byte;
  if (form_ == simd::IntegerForm::kWords) {
    block.b_zeros = zeros_.data() + 2 * index * panel_width();
  }
}

}  // namespace epkit
