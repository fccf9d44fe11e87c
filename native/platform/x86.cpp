// An x86-64 processor tells its features itself, on any system.
#include <cpuid.h>

#include "platform/platform.h"

namespace epkit::platform {
namespace {

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
};

// All zeros if the processor has no such leaf.
Leaf read_leaf(unsigned number, unsigned subleaf = 0) {
  Leaf leaf;
  __get_cpuid_count(number, subleaf, &leaf.a, &leaf.b, &leaf.c, &leaf.d);
  return leaf;
}

bool has_all(unsigned word, unsigned bits) {
  return (word & bits) == bits;
}

// The low half of XCR0: which registers the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

}  // namespace

ProcessorFeatures processor_features() {
  constexpr unsigned kYmmRegisters = 0x06, kZmmAndMaskRegisters = 0xE0;
  const Leaf basic = read_leaf(1);
  const Leaf extended = read_leaf(7);
  const Leaf newer = extended.a >= 1 ? read_leaf(7, 1) : Leaf{};
  const unsigned saved = has_all(basic.c, bit_OSXSAVE) ? saved_registers() : 0;

  ProcessorFeatures features;
  features.avx2 = has_all(saved, kYmmRegisters) && has_all(basic.c, bit_AVX | bit_FMA | bit_F16C) &&
                  has_all(extended.b, bit_AVX2 | bit_BMI2);
  features.avx_vnni = features.avx2 && has_all(newer.a, bit_AVXVNNI);
  features.avx512 = features.avx2 && has_all(saved, kZmmAndMaskRegisters) &&
                    has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  features.avx512_vnni = features.avx512 && has_all(extended.c, bit_AVX512VNNI);
  features.avx512_bf16 = features.avx512 && has_all(newer.a, bit_AVX512BF16);
  features.by_intel = read_leaf(0).b == signature_INTEL_ebx;
  return features;
}

}  // namespace epkit::platform
