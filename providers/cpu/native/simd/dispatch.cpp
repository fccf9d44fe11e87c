#include "simd/dispatch.h"

#include "platform/platform.h"
#include "simd/bfloat16_table.h"

namespace epkit::simd {

extern const Table baseline_table;
#ifdef __x86_64__
extern const Table avx2_table;
extern const Table avx512_table;
extern const Bfloat16Table avx512_bf16_table;
namespace avxvnni {
extern const QuantizedTable quantized_loops;
}
#elif defined(__aarch64__)
extern const Table neon_table;
extern const Bfloat16Table neon_bf16_table;
#endif

namespace {

platform::ProcessorFeatures usable_features() {
  platform::ProcessorFeatures has = platform::processor_features();
#ifdef EPKIT_EMULATE_AVX512
  has.avx_vnni = has.avx512 = has.avx512_vnni = has.avx512_bf16 = has.avx2;
#endif
  return has;
}

#ifdef __x86_64__
// AVX-VNNI adds only products of integers, so its other loops are AVX2's.
const Table avxvnni_table = [] {
  Table table = avx2_table;
  table.name = "avxvnni";
  table.quantized = &avxvnni::quantized_loops;
  return table;
}();
#endif

std::vector<const Table*> usable_tables() {
  [[maybe_unused]] const platform::ProcessorFeatures has = usable_features();
  std::vector<const Table*> tables;
#ifdef __x86_64__
  if (has.avx512_vnni) {
    tables.push_back(&avx512_table);
  }
  if (has.avx_vnni) {
    tables.push_back(&avxvnni_table);
  }
  if (has.avx2) {
    tables.push_back(&avx2_table);
  }
#elif defined(__aarch64__)
  if (has.arm_dot_product) {
    tables.push_back(&neon_table);
  }
#endif
  tables.push_back(&baseline_table);
  return tables;
}

const Table* selected = usable_tables().front();

}  // namespace

const Table& table() {
  return *selected;
}

const Bfloat16Table* bfloat16_table() {
  [[maybe_unused]] static const platform::ProcessorFeatures has = usable_features();
#ifdef __x86_64__
  return selected == &avx512_table && has.avx512_bf16 ? &avx512_bf16_table : nullptr;
#elif defined(__aarch64__)
  return selected == &neon_table && has.arm_bf16 ? &neon_bf16_table : nullptr;
#else
  return nullptr;
#endif
}

// Sapphire Rapids starts one VDPBF16PS in the time of four fused multiply-adds.
bool has_fast_bfloat16() {
  return bfloat16_table() && !usable_features().by_intel;
}

std::vector<std::string> usable_instruction_sets() {
  std::vector<std::string> names;
  for (const Table* usable : usable_tables()) {
    names.push_back(usable->name);
  }
  return names;
}

bool select_instruction_set(const std::string& name) {
  for (const Table* usable : usable_tables()) {
    if (name == usable->name) {
      selected = usable;
      return true;
    }
  }
  return false;
}

}  // namespace epkit::simd
