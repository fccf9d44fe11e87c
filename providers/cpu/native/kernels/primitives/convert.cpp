// Each type is read into a pivot type that holds it exactly, a block at a time, and written from
// there. So a conversion rounds once, and there is no loop for each pair of types.
#include "kernels/primitives/convert.h"

#include "kernels/primitives/number_text.h"
#include "kernels/primitives/scalar.h"
#include "simd/table.h"

namespace epkit {
namespace {

using Pivots = Types<int32_t, int64_t, uint64_t, float, double>;

constexpr int64_t kBlock = 512;

DType pivot_of(DType dtype) {
  switch (dtype) {
    case DType::kUint32:
      return DType::kInt64;
    case DType::kInt64:
    case DType::kUint64:
    case DType::kFloat:
    case DType::kDouble:
      return dtype;
    default:
      return float_format(dtype) || dtype == DType::kFloat8E8M0 ? DType::kFloat : DType::kInt32;
  }
}

template <class From, class To, class Function>
void map(const void* source, void* target, int64_t count, Function function) {
  const From* x = static_cast<const From*>(source);
  To* y = static_cast<To*>(target);
  EPKIT_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    y[i] = static_cast<To>(function(x[i]));
  }
}

constexpr auto unchanged = [](auto value) { return value; };

// Into the pivot type, from any type that is not its own pivot.
void read(DType dtype, const void* x, void* y, int64_t count) {
  if (dtype == DType::kFloat16) {
    simd::table().from_float16(static_cast<const uint16_t*>(x), static_cast<float*>(y), count);
  } else if (dtype == DType::kBfloat16) {
    map<uint16_t, uint32_t>(x, y, count, [](uint32_t code) { return code << 16; });
  } else if (dtype == DType::kBool) {
    map<Truth, int32_t>(x, y, count, [](Truth truth) { return truth != 0; });
  } else if (dtype == DType::kUint32) {
    map<uint32_t, int64_t>(x, y, count, unchanged);
  } else if (const float* values = byte_float_values(dtype)) {
    map<uint8_t, float>(x, y, count, [=](uint8_t code) { return values[code]; });
  } else if (const auto format = integer_format(dtype)) {
    map<uint8_t, int32_t>(x, y, count, [=](uint8_t code) { return format->decode(code); });
  } else {
    dispatch(Types<int8_t, uint8_t, int16_t, uint16_t>{}, dtype,
             [&]<class T>() { map<T, int32_t>(x, y, count, unchanged); });
  }
}

template <class Pivot>
void write_narrow_floats(const Pivot* x, DType dtype, void* y, int64_t count,
                         const Rounding& rounding) {
  const auto format = float_format(dtype);
  if (!format) {
    map<Pivot, uint8_t>(x, y, count, [&](double value) {
      return encode_e8m0(value, rounding.saturate, rounding.mode);
    });
  } else if (size_of(dtype) == 2) {
    map<Pivot, uint16_t>(x, y, count, [&](double value) { return format->encode(value, false); });
  } else {
    const bool spares_infinity =
        rounding.infinity_is_nan && format->specials == FloatFormat::Specials::kUnsignedZero;
    map<Pivot, uint8_t>(x, y, count, [&](double value) {
      return format->encode(value, rounding.saturate && !(spares_infinity && std::isinf(value)));
    });
  }
}

// What is out of range wraps around. ONNX leaves that case open for floats, which saturate at 32 or
// 64 bits first; except that in 4 and 2 bits they become zero, as in ml_dtypes.
template <class Pivot>
void write_integers(const Pivot* x, DType dtype, void* y, int64_t count) {
  const auto whole = []<class Integer>(Integer) {
    if constexpr (std::is_floating_point_v<Pivot>) {
      return [](Pivot value) { return truncate_to<Integer>(value); };
    } else {
      return unchanged;
    }
  };
  if (const auto format = integer_format(dtype)) {
    map<Pivot, uint8_t>(x, y, count, [&](Pivot value) { return format->encode(whole(0)(value)); });
  } else if (size_of(dtype) == 1) {
    map<Pivot, uint8_t>(x, y, count, whole(0));
  } else if (size_of(dtype) == 2) {
    map<Pivot, uint16_t>(x, y, count, whole(0));
  } else {
    dispatch(Types<int32_t, uint32_t, int64_t, uint64_t>{}, dtype,
             [&]<class T>() { map<Pivot, T>(x, y, count, whole(T{})); });
  }
}

// The usual case of the above, which needs no saturation. False if it does not apply.
template <class Pivot>
bool write_small_integers(const Pivot* x, DType dtype, void* y, int64_t count) {
  if constexpr (std::is_same_v<Pivot, float>) {
    int32_t large = 0;
    for (int64_t i = 0; i < count; ++i) {
      large |= -!(std::fabs(x[i]) < 0x1p31f);
    }
    if (!large && (dtype == DType::kUint8 || dtype == DType::kInt8)) {
      map<float, uint8_t>(x, y, count, [](float value) { return static_cast<int32_t>(value); });
      return true;
    }
    if (!large && (dtype == DType::kInt32 || dtype == DType::kInt64)) {
      dispatch(Types<int32_t, int64_t>{}, dtype, [&]<class T>() {
        map<float, T>(x, y, count, [](float value) { return static_cast<int32_t>(value); });
      });
      return true;
    }
  }
  return false;
}

template <class Pivot>
void write(const Pivot* x, DType dtype, void* y, int64_t count, const Rounding& rounding) {
  if constexpr (std::is_same_v<Pivot, float>) {
    if (dtype == DType::kFloat16) {
      return simd::table().to_float16(x, static_cast<uint16_t*>(y), count);
    }
    if (dtype == DType::kBfloat16) {
      return map<float, uint16_t>(x, y, count, [](float value) { return to_bfloat16(value); });
    }
  }
  if (dtype == DType::kFloat) {
    map<Pivot, float>(x, y, count, unchanged);
  } else if (dtype == DType::kDouble) {
    map<Pivot, double>(x, y, count, unchanged);
  } else if (dtype == DType::kBool) {
    map<Pivot, Truth>(x, y, count, [](Pivot value) { return value != 0; });
  } else if (pivot_of(dtype) == DType::kFloat) {
    write_narrow_floats(x, dtype, y, count, rounding);
  } else if (!write_small_integers(x, dtype, y, count)) {
    write_integers(x, dtype, y, count);
  }
}

void convert_block(DType from, const void* x, DType to, void* y, int64_t count,
                   const Rounding& rounding) {
  const DType pivot = pivot_of(from);
  if (pivot == to) {
    return read(from, x, y, count);
  }
  alignas(kAlignment) std::byte staged[kBlock * sizeof(double)];
  if (pivot != from) {
    read(from, x, staged, count);
    x = staged;
  }
  dispatch(Pivots{}, pivot,
           [&]<class T>() { write(static_cast<const T*>(x), to, y, count, rounding); });
}

void print_numbers(Run& run, const Tensor& source, const Tensor& target) {
  const Tensor numbers = converted(run, source, pivot_of(source.dtype()));
  dispatch(Pivots{}, numbers.dtype(), [&]<class T>() {
    for (int64_t i = 0; i < numbers.count(); ++i) {
      run.poll();
      target.raw<String>()[i] = run.strings().add(print_number(numbers.raw<T>()[i]));
    }
  });
}

void parse_numbers(Run& run, const Tensor& source, const Tensor& target, const Rounding& rounding) {
  const DType pivot = pivot_of(target.dtype());
  const bool real =
      pivot == DType::kFloat || pivot == DType::kDouble || target.dtype() == DType::kBool;
  const Tensor numbers = run.temporary(real ? DType::kDouble : DType::kInt64, source.shape());
  for (int64_t i = 0; i < source.count(); ++i) {
    const std::string_view text = source.raw<String>()[i].view();
    if (real) {
      numbers.raw<double>()[i] = parse_real(text);
    } else {
      numbers.raw<int64_t>()[i] = parse_integer(text);
    }
  }
  convert(run, numbers, target, rounding);
}

bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

}  // namespace

void convert(Run& run, const Tensor& source, const Tensor& target, const Rounding& rounding) {
  const DType from = source.dtype();
  const DType to = target.dtype();
  if (from == to) {
    return target.copy_from(source);
  }
  require(!is_complex(from) && !is_complex(to), "cannot cast ", from, " to ", to);
  require(source.count() == target.count(), "cannot cast ", source.shape(), " to ", target.shape());
  if (to == DType::kString) {
    return print_numbers(run, source, target);
  }
  if (from == DType::kString) {
    return parse_numbers(run, source, target, rounding);
  }
  const int64_t from_size = size_of(from);
  const int64_t to_size = size_of(to);
  run.parallel_ranges(source.count(), 0.5, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kBlock) {
      convert_block(from, source.raw() + at * from_size, to, target.raw() + at * to_size,
                    std::min(kBlock, end - at), rounding);
    }
  });
}

Tensor converted(Run& run, const Tensor& source, DType dtype) {
  if (source.dtype() == dtype) {
    return source;
  }
  Tensor target = run.temporary(dtype, source.shape());
  convert(run, source, target);
  return target;
}

Tensor as_numbers(Run& run, const Tensor& source) {
  const DType dtype = source.dtype();
  require(dtype != DType::kString && !is_complex(dtype), "elements of type ", dtype,
          " are not supported here");
  if (contains(Numbers{}, dtype)) {
    return source;
  }
  // What is left is a narrow float, a bool, or an integer of less than a byte.
  return converted(run, source, pivot_of(dtype) == DType::kFloat ? DType::kFloat : DType::kInt8);
}

}  // namespace epkit
