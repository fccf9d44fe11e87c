// Choosing among the instruction sets that the hot loops were built for.
#pragma once

#include <string>
#include <vector>

namespace epkit::simd {

// Those this machine can run, the best first.
std::vector<std::string> usable_instruction_sets();

// Only before any kernel exists, since packed weights depend on the choice. False if `name` is not
// usable.
bool select_instruction_set(const std::string& name);

// Whether the chosen one multiplies bfloat16 here, and faster than float.
bool has_fast_bfloat16();

}  // namespace epkit::simd
