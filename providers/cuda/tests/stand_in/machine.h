// Runs kernels: one block at a time, one warp at a time, and the lanes of a warp in step.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "memory.h"
#include "ptx.h"

namespace stand_in {

constexpr int kWarpSize = 32;

// A set of lanes, one bit each.
using Lanes = uint32_t;
constexpr Lanes kAllLanes = ~Lanes{0};

// The index of a register. Literals, addresses of variables and special registers have one too.
using Slot = uint32_t;

// Only as many low bits mean anything as the instruction that reads them asks for.
using Register = std::array<uint64_t, kWarpSize>;

using Extent = std::array<uint32_t, 3>;

template <typename Visit>
void each_lane(Lanes lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) {
    visit(std::countr_zero(lanes));
  }
}

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };

// What the warps of a block have in common.
struct Block {
  GlobalMemory& global;
  std::vector<uint8_t> parameters;
  SharedMemory shared;
};

// A cp.async that has been issued. Its data arrives only when a wait requires it.
struct PendingCopy {
  uint64_t target;
  size_t size;
  std::array<uint8_t, 16> bytes;
  uint32_t group;
};

struct Thread {
  std::vector<uint8_t> local;
  std::deque<PendingCopy> copies;
  uint32_t committed_groups = 0;
};

struct Warp {
  Block& block;
  uint32_t index;
  std::vector<Register> registers;
  std::array<Thread, kWarpSize> threads;

  Register& operator[](Slot slot) { return registers[slot]; }

  // The bytes of one lane's access, which has to be aligned to its whole size.
  uint8_t* access(Space space, int lane, uint64_t address, size_t size, Access access);
};

using Action = std::function<void(Warp&, Lanes)>;

struct Instruction {
  enum class Kind { kPlain, kCollective, kBranch, kBarrier, kExit };

  Kind kind = Kind::kPlain;
  Action action;
  uint32_t target = 0;  // Of a branch.
  Slot members = 0;     // Of a collective: the lanes for which it waits.
  Slot guard = 0;
  bool is_guarded = false;
  bool guard_negated = false;
  std::string text;
};

struct Kernel {
  struct Parameter {
    size_t offset;
    size_t size;
  };

  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Parameter> parameters;
  std::vector<std::pair<Slot, uint64_t>> constants;
  std::vector<std::pair<Slot, std::string>> special_registers;
  Slot slot_count = 0;
  size_t parameter_bytes = 0;
  size_t static_shared_bytes = 0;
  size_t local_bytes = 0;
  uint32_t max_threads = 0;
};

struct Launch {
  Extent grid;
  Extent block;
  size_t dynamic_shared_bytes;
  std::vector<uint8_t> parameters;
};

// With `backwards`, blocks and warps take their turns from the last to the first.
void run(const Kernel& kernel, const Launch& launch, GlobalMemory& global, bool backwards);

}  // namespace stand_in
