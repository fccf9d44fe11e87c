// IntegerMatMul: behind MatMulInteger, QLinearMatMul and every fused form of them.
#include "kernels/quantized/bytes.h"
#include "kernels/quantized/integer_gemm.h"

namespace epkit {
namespace {

// A batch of matrices. A vector is one row of the left-hand side, or one column of the right.
struct Matrices {
  Shape batch;
  int64_t rows, columns;

  Matrices(const Shape& shape, bool on_left) {
    const int rank = shape.rank();
    require(rank > 0, "cannot multiply scalars as matrices");
    batch = shape.slice(0, std::max(rank - 2, 0));
    rows = rank > 1 ? shape[rank - 2] : on_left ? 1 : shape[0];
    columns = rank > 1 || on_left ? shape.back() : 1;
  }
};

// Zero points: one in all, one for each line (a row of A, a column of B), or one for each line of
// each matrix.
class LineZeros {
 public:
  LineZeros(const Tensor& x, const Tensor* zeros, const Shape& batch, int64_t lines, bool on_left) {
    check_zero_point(x, zeros);
    if (!zeros) {
      return;
    }
    data_ = zeros->raw<uint8_t>();
    if (zeros->rank() <= 1 || zeros->count() == 1) {
      step_ = channel_step(*zeros, lines, "zero point");
      return;
    }
    batch_ = batch;
    Shape whole = batch;
    whole.extend(on_left ? Shape{lines, 1} : Shape{1, lines});
    strides_ = broadcast_strides(zeros->shape(), whole);
    step_ = strides_[batch.rank() + (on_left ? 0 : 1)];
  }

  const uint8_t* of_matrix(int64_t index) const {
    return data_ ? data_ + offset_of(index, batch_, strides_) : nullptr;
  }
  int64_t step() const { return step_; }

 private:
  const uint8_t* data_ = nullptr;
  Shape batch_, strides_;
  int64_t step_ = 0;
};

// All the rows of A, in the elements that the weights' form reads.
class Operand {
 public:
  Operand(Run& run, const Tensor& a, int64_t rows, int64_t depth, simd::IntegerForm form)
      : form_(form), offsets_(run.scratch<int64_t>(rows)) {
    const uint8_t flip = flip_of(a);
    const uint8_t* const source = a.raw<uint8_t>();
    const int64_t pitch = cache_friendly_pitch(depth * element_bytes(form));
    if (readable_in_place(depth, flip, form)) {
      data_ = source;
      set_pitch(rows, depth);
      return;
    }
    storage_ = run.scratch<uint8_t>(checked_add(checked_mul(rows, pitch), kOperandSlack));
    data_ = storage_.data();
    set_pitch(rows, pitch);
    run.parallel_ranges(rows, depth / 4.0, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        simd::quantized_table().integer_operand(form, source + row * depth, flip,
                                                storage_.data() + row * pitch, depth);
      }
    });
  }

  IntegerRows rows(int64_t first, int64_t count) const {
    static constexpr int64_t kOneSegment = 0;
    return {data_, count, offsets_.data() + first, &kOneSegment, form_};
  }

 private:
  void set_pitch(int64_t rows, int64_t pitch) {
    for (int64_t row = 0; row < rows; ++row) {
      offsets_[row] = row * pitch;
    }
  }

  simd::IntegerForm form_;
  const uint8_t* data_;
  Scratch<uint8_t> storage_;
  Scratch<int64_t> offsets_;
};

// B is packed once if it is a constant matrix, unless `variable_zeros` says that its zero point is
// only known at run time.
class IntegerMatMul final : public Kernel {
 public:
  explicit IntegerMatMul(Setup& setup) : epilogue_(setup) {
    const Tensor* b = setup.constant(kB);
    if (!setup.flag("variable_zeros") && b && b->rank() == 2) {
      const LineZeros zeros(*b, setup.constant(kBZero), {}, b->dim(1), false);
      packed_.emplace(matrix_of(*b, 0, zeros, 0), true);
      packed_shape_ = b->shape();
      packing::replaces(b->raw());
      setup.consume(kB);
    }
  }

  void run(Call& call) const override {
    const Tensor& a = call.input(kA);
    const Shape& b_shape = packed_ ? packed_shape_ : call.input(kB).shape();
    const Matrices left(a.shape(), true), right(b_shape, false);
    require(left.columns == right.rows, "cannot multiply ", a.shape(), " by ", b_shape);
    const Shape batch = broadcast(left.batch, right.batch);
    Shape shape = batch;
    shape.extend(a.rank() > 1 ? Shape{left.rows} : Shape{});
    shape.extend(b_shape.rank() > 1 ? Shape{right.columns} : Shape{});
    epilogue_.produce(call, shape, right.columns,
                      [&](IntegerResult& result) { multiply(call, left, right, batch, result); });
  }

 private:
  void multiply(Call& call, const Matrices& left, const Matrices& right, const Shape& batch,
                IntegerResult& result) const {
    const Tensor& a = call.input(kA);
    const Tensor* a_zero = call.optional_input(kAZero);
    const LineZeros a_zeros(a, a_zero, batch, left.rows, true);
    const bool uniform = !a_zero || a_zero->count() == 1;
    const Operand operand(call.run, a, left.batch.count() * left.rows, left.columns,
                          packed_ ? packed_->form() : simd::quantized_table().general_form);
    const Shape a_strides = broadcast_strides(left.batch, batch);
    const Shape b_strides = broadcast_strides(right.batch, batch);
    // With a single B, the matrices of A are one tall matrix.
    const Tensor* b_zero = call.optional_input(kBZero);
    const bool tall = right.batch.count() == 1 && (!b_zero || b_zero->rank() <= 2);
    const int64_t matrices = tall ? batch.count() : 1;
    for (int64_t index = 0; index < batch.count(); index += matrices) {
      std::optional<IntegerWeights> just_packed;
      if (!packed_) {
        const LineZeros zeros(call.input(kB), b_zero, batch, right.columns, false);
        just_packed.emplace(
            matrix_of(call.input(kB), offset_of(index, batch, b_strides), zeros, index), false);
      }
      const IntegerWeights& b = packed_ ? *packed_ : *just_packed;
      const IntegerRows rows =
          operand.rows(offset_of(index, batch, a_strides) * left.rows, matrices * left.rows);
      result.set_zero_point(uniform ? unsigned_zero(a, a_zero) : 0, b.column_sums(), 0,
                            b.columns());
      integer_gemm(call.run, rows, b, result, index * left.rows, 0);
      for (int64_t matrix = index; matrix < index + matrices && !uniform; ++matrix) {
        subtract_row_zeros(a_zeros, flip_of(a), b, matrix, left.rows, result.integers());
      }
    }
  }

  static IntegerMatrix matrix_of(const Tensor& b, int64_t index, const LineZeros& zeros,
                                 int64_t zeros_index) {
    const Matrices right(b.shape(), false);
    return {.data = b.raw<uint8_t>() + index * right.rows * right.columns,
            .is_signed = flip_of(b) != 0,
            .columns = right.columns,
            .segments = 1,
            .segment_length = right.rows,
            .column_stride = 1,
            .depth_stride = right.columns,
            .zeros = zeros.of_matrix(zeros_index),
            .zero_step = zeros.step()};
  }

  static void subtract_row_zeros(const LineZeros& zeros, uint8_t flip, const IntegerWeights& b,
                                 int64_t matrix, int64_t rows, int32_t* y) {
    int32_t* sums = y + matrix * rows * b.columns();
    for (int64_t row = 0; row < rows; ++row, sums += b.columns()) {
      const int32_t zero = zeros.of_matrix(matrix)[row * zeros.step()] ^ flip;
      for (int64_t column = 0; column < b.columns(); ++column) {
        sums[column] -= zero * b.column_sums()[column];
      }
    }
  }

  IntegerEpilogue epilogue_;
  std::optional<IntegerWeights> packed_;
  Shape packed_shape_;
};

EPKIT_KERNEL(IntegerMatMul, "IntegerMatMul");

}  // namespace
}  // namespace epkit
