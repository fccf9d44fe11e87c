#include "simd/dispatch.h"

#include "simd/table.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace epkit::simd {

extern const Table baseline_table;
#ifdef __x86_64__
extern const Table avx2_table;
extern const Table avx512_table;
#elif defined(__aarch64__)
extern const Table neon_table;
#endif

namespace {

std::vector<const Table*> usable_tables() {
  std::vector<const Table*> tables;
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    tables.push_back(&avx512_table);
  }
  if (avx2) {
    tables.push_back(&avx2_table);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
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
