#include "kernels/quantized/integer_weights.h"

#include <algorithm>
#include <cstring>

#include "runtime/shape.h"

namespace epkit {
namespace {

constexpr int64_t kWordDepth = simd::kGroupDepth;
constexpr int64_t kByteDepth = 2 * simd::kGroupDepth;
// The byte form beats the word form only with at most one extra step for this many ordinary ones.
constexpr int64_t kStepsPerExtraStep = 6;

int64_t panel_width() {
  return simd::quantized_table().integer_panel_width;
}

// The XOR mask that makes weights and zero points int8. It leaves their difference unchanged.
uint8_t flip_to_signed(const IntegerMatrix& source) {
  return source.is_signed ? 0 : simd::kSignFlip;
}

// These two fill a group with its depths in order, from a matrix whose rows or whose columns are
// contiguous.
void interleave_rows(const uint8_t* __restrict rows, int64_t stride, uint8_t flip, int64_t columns,
                     int8_t* __restrict group) {
  for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 4
    for (int k = 0; k < kWordDepth; ++k) {
      group[column * kWordDepth + k] = rows[k * stride + column] ^ flip;
    }
  }
}

void gather_columns(const uint8_t* first, int64_t stride, uint8_t flip, int64_t columns,
                    int8_t* __restrict group) {
  for (int64_t column = 0; column < columns; ++column) {
    uint32_t four;
    std::memcpy(&four, first + column * stride, sizeof four);
    four ^= flip * 0x01010101u;
    std::memcpy(group + column * kWordDepth, &four, sizeof four);
  }
}

// From groups with their depths in order to the general form.
void arrange_groups(int8_t* groups, int64_t bytes) {
  const simd::QuantizedTable& table = simd::quantized_table();
  const bool swaps = table.general_form == simd::IntegerForm::kWords;
  const uint32_t lift = table.weight_lift * 0x01010101u;
  for (int64_t at = 0; at < bytes / kWordDepth && (swaps || lift); ++at) {
    uint32_t four;
    std::memcpy(&four, groups + at * kWordDepth, sizeof four);
    const uint32_t swapped = (four & 0xff0000ff) | (four >> 8 & 0xff00) | (four << 8 & 0xff0000);
    four = swaps ? swapped : four ^ lift;
    std::memcpy(groups + at * kWordDepth, &four, sizeof four);
  }
}

void add_group(const int8_t* __restrict group, int64_t columns, int32_t* __restrict sums) {
  for (int64_t column = 0; column < columns; ++column) {
    int32_t four;
    std::memcpy(&four, group + column * kWordDepth, sizeof four);
    sums[column] += (four << 24 >> 24) + (four << 16 >> 24) + (four << 8 >> 24) + (four >> 24);
  }
}

// Reads a matrix a panel at a time, into groups with their depths in order.
class PanelReader {
 public:
  explicit PanelReader(const IntegerMatrix& source)
      : source_(source), flip_(flip_to_signed(source)), zeros_(width_) {}

  int64_t panel_size() const {
    return source_.segments * round_up(source_.segment_length, kWordDepth) * width_;
  }

  // Of the panel that was read last. Beyond the last column, they and the weights are zero.
  const int16_t* zeros() const { return zeros_.data(); }

  // Also gives the sums of the panel's columns, less their zero points.
  void read(int64_t first_column, int8_t* panel, int32_t* sums) {
    const int64_t columns = std::min(width_, source_.columns - first_column);
    read_zeros(first_column, columns);
    if (columns < width_) {
      std::fill_n(panel, panel_size(), 0);
    }
    const int64_t length = source_.segment_length;
    for (int64_t column = 0; column < columns; ++column) {
      sums[column] = -zeros_[column] * (panel_size() / width_);
    }
    for (int64_t segment = 0; segment < source_.segments; ++segment) {
      for (int64_t k = 0; k < length; k += kWordDepth, panel += width_ * kWordDepth) {
        const uint8_t* const corner = source_.data + first_column * source_.column_stride +
                                      (segment * length + k) * source_.depth_stride;
        read_group(corner, std::min(kWordDepth, length - k), columns, panel);
        add_group(panel, columns, sums);
      }
    }
  }

 private:
  void read_zeros(int64_t first_column, int64_t columns) {
    std::ranges::fill(zeros_, 0);
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t at = (first_column + column) * source_.zero_step;
      zeros_[column] = static_cast<int8_t>((source_.zeros ? source_.zeros[at] : 0) ^ flip_);
    }
  }

  void read_group(const uint8_t* corner, int64_t depth, int64_t columns, int8_t* group) const {
    if (depth == kWordDepth && source_.column_stride == 1) {
      return interleave_rows(corner, source_.depth_stride, flip_, columns, group);
    }
    if (depth == kWordDepth && source_.depth_stride == 1) {
      return gather_columns(corner, source_.column_stride, flip_, columns, group);
    }
    // Past the end of a segment, a weight is set to its zero point, so that it adds nothing.
    for (int64_t column = 0; column < columns; ++column, corner += source_.column_stride) {
      for (int k = 0; k < kWordDepth; ++k) {
        *group++ = k < depth ? corner[k * source_.depth_stride] ^ flip_ : zeros_[column];
      }
    }
  }

  const IntegerMatrix source_;
  const int64_t width_ = panel_width();
  const uint8_t flip_;
  std::vector<int16_t> zeros_;
};

// A group as weights[depth][column], less their zero points.
void widen_group(const int8_t* __restrict group, const int16_t* __restrict zeros, int64_t width,
                 int16_t* __restrict weights) {
#pragma GCC ivdep
  for (int64_t column = 0; column < width; ++column) {
#pragma GCC unroll 4
    for (int k = 0; k < kWordDepth; ++k) {
      weights[k * width + column] = group[column * kWordDepth + k] - zeros[column];
    }
  }
}

// Moves as much of each weight ([depth][column]) into a step as a 16-bit sum can take. Returns
// whether a remainder is left. It is 16-bit and branch-free, so that it vectorises across columns.
bool fill_byte_step(int16_t* __restrict weights, int64_t width, int8_t* __restrict step) {
  int16_t left = 0;
#pragma GCC ivdep
  for (int64_t column = 0; column < width; ++column) {
    // How much positive and negative weight each of the two 16-bit sums can still take.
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
      pack_general(source);
    }
  };
  packing::pack_or_restore(pack, form_, symmetric_, bytes_, panels_, stretches_, zeros_,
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

void IntegerWeights::pack_general(const IntegerMatrix& source) {
  const int64_t width = panel_width();
  PanelReader reader(source);
  const int64_t panel_size = reader.panel_size();
  const int64_t panel_count = ceil_div(source.columns, width);
  form_ = simd::quantized_table().general_form;
  bytes_ = packing::Array<int8_t>(checked_mul(panel_count, panel_size));
  zeros_.resize(2 * panel_count * width);
  panels_.clear();
  stretches_.clear();
  add_stretches(source, kWordDepth);
  for (int64_t panel = 0; panel < panel_count; ++panel) {
    panels_.push_back({panel * panel_size, 0, std::ssize(stretches_)});
    reader.read(panel * width, bytes_.data() + panel * panel_size, &column_sums_[panel * width]);
    arrange_groups(bytes_.data() + panel * panel_size, panel_size);
    for (int64_t lane = 0; lane < width; ++lane) {
      std::fill_n(&zeros_[2 * (panel * width + lane)], 2, reader.zeros()[lane]);
    }
  }
  symmetric_ = std::ranges::all_of(zeros_, [](int16_t zero) { return zero == 0; });
}

// Packs for kSmallWeights. If a step's weights could overflow a 16-bit sum, the excess goes into
// extra steps that read the same elements of A again. Returns false if that takes too many.
bool IntegerWeights::pack_bytes(const IntegerMatrix& source) {
  const int64_t width = panel_width();
  const int64_t length = source.segment_length;
  const int64_t step_size = width * kByteDepth;
  const int64_t panel_steps = source.segments * ceil_div(length, kByteDepth);
  const int64_t panel_count = ceil_div(source.columns, width);
  // A byte step costs 1.5 word steps, and short segments leave much of it unused.
  if (3 * ceil_div(length, kByteDepth) > 2 * ceil_div(length, kWordDepth) || length == 0) {
    return false;
  }
  int64_t spare_steps = panel_count * panel_steps / kStepsPerExtraStep;
  bytes_ = packing::Array<int8_t>(checked_mul(panel_count * panel_steps + spare_steps, step_size));
  int8_t* next = bytes_.data();
  std::vector<int16_t> weights(step_size);  // All zero between steps.
  PanelReader reader(source);
  const HeapArray<int8_t> groups(reader.panel_size());
  for (int64_t first = 0; first < source.columns; first += width) {
    Panel panel = {next - bytes_.data(), std::ssize(stretches_), 0};
    int8_t* step = next;
    next += panel_steps * step_size;
    add_stretches(source, kByteDepth);
    reader.read(first, groups.data(), &column_sums_[first]);
    const int8_t* group = groups.data();
    for (int32_t segment = 0; segment < source.segments; ++segment) {
      for (int64_t start = 0; start < length; start += kByteDepth, step += step_size) {
        for (int64_t k = 0; k < std::min(kByteDepth, length - start); k += kWordDepth) {
          widen_group(group, reader.zeros(), width, &weights[k * width]);
          group += width * kWordDepth;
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

void IntegerWeights::select_panel(int64_t column, simd::IntegerBlock& block) const {
  const Panel& panel = panels_[column / panel_width()];
  block.columns = std::min(panel_width(), columns() - column);
  block.stretches = stretches_.data() + panel.first_stretch;
  block.stretch_count = panel.stretch_count;
  block.b = bytes_.data() + panel.first_byte;
  if (form_ != simd::IntegerForm::kSmallWeights) {
    block.b_zeros = zeros_.data() + 2 * column;
    block.symmetric = symmetric_;
  }
}

}  // namespace epkit
