#include "machine.h"

#include <algorithm>
#include <limits>

namespace stand_in {
namespace {

using Kind = Instruction::Kind;

// A warp that takes more branches than this between two barriers is taken to hang.
constexpr uint64_t kMaxTurns = 20'000'000;

Extent unravel(uint64_t index, const Extent& extent) {
  return {static_cast<uint32_t>(index % extent[0]),
          static_cast<uint32_t>(index / extent[0] % extent[1]),
          static_cast<uint32_t>(index / extent[0] / extent[1])};
}

uint64_t volume(const Extent& extent) {
  return uint64_t{extent[0]} * extent[1] * extent[2];
}

uint32_t special_register(const std::string& name, const Launch& launch, uint64_t block,
                          uint32_t thread) {
  if (name == "%laneid") return thread % kWarpSize;
  const int axis = name.back() - 'x';
  if (name.starts_with("%tid.")) return unravel(thread, launch.block).at(axis);
  if (name.starts_with("%ntid.")) return launch.block.at(axis);
  if (name.starts_with("%ctaid.")) return unravel(block, launch.grid).at(axis);
  return launch.grid.at(axis);
}

// Steers one warp. Lanes that part at a branch form paths, and the earliest path runs first, so
// that paths meet again as soon as they can.
class Scheduler {
 public:
  Scheduler(const Kernel& kernel, Block& block, uint32_t index)
      : kernel_(kernel), warp_{block, index, {}, {}} {
    Register poison;
    poison.fill(std::numeric_limits<uint64_t>::max());
    warp_.registers.assign(kernel.slot_count, poison);
    for (const auto& [slot, bits] : kernel.constants) {
      warp_[slot].fill(bits);
    }
  }

  void start(const Launch& launch, uint64_t block) {
    const uint32_t first = warp_.index * kWarpSize;
    const uint64_t threads = volume(launch.block) - first;
    alive_ = threads >= kWarpSize ? kAllLanes : (Lanes{1} << threads) - 1;
    paths_ = {{0, alive_}};
    each_lane(alive_, [&](int lane) {
      warp_.threads[lane].local.assign(kernel_.local_bytes, kPoison);
      warp_.threads[lane].copies.clear();
      for (const auto& [slot, name] : kernel_.special_registers) {
        warp_[slot][lane] = special_register(name, launch, block, first + lane);
      }
    });
  }

  // Runs until every lane has left or stands at a barrier. Gives the barrier's place, if any.
  const Instruction* run_to_barrier() {
    for (uint64_t turn = 0;; ++turn) {
      require(turn < kMaxTurns, kLaunchTimeout, "a warp does not come to an end");
      const auto ready = std::ranges::find_if(paths_, [&](Path path) { return !waits(path); });
      if (ready == paths_.end()) break;
      const Path path = *ready;
      const auto following = paths_.erase(ready);
      advance(path, following == paths_.end() ? kernel_.instructions.size() : following->at);
    }
    if (paths_.empty()) return nullptr;
    const Instruction& stop = kernel_.instructions[paths_[0].at];
    if (paths_.size() > 1 || stop.kind != Kind::kBarrier) {
      throw Fault(kLaunchFailed, "the lanes of a warp wait in different places: " + stop.text);
    }
    return &stop;
  }

  void pass_barrier() {
    if (!paths_.empty()) ++paths_[0].at;
  }

 private:
  struct Path {
    uint32_t at;
    Lanes lanes;
  };

  bool waits(Path path) {
    const Instruction& instruction = kernel_.instructions.at(path.at);
    if (instruction.kind != Kind::kCollective) return instruction.kind == Kind::kBarrier;
    const Lanes members = warp_[instruction.members][std::countr_zero(path.lanes)];
    return (members & alive_ & ~path.lanes) != 0;
  }

  void add(Path path) {
    if (path.lanes == 0) return;
    const auto place = std::ranges::lower_bound(paths_, path.at, {}, &Path::at);
    if (place != paths_.end() && place->at == path.at) {
      place->lanes |= path.lanes;
    } else {
      paths_.insert(place, path);
    }
  }

  Lanes passing_guard(const Instruction& instruction, Lanes lanes) {
    if (!instruction.is_guarded) return lanes;
    Lanes holds = 0;
    const Register& predicate = warp_[instruction.guard];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      holds |= static_cast<Lanes>(predicate[lane] & 1) << lane;
    }
    return lanes & (instruction.guard_negated ? ~holds : holds);
  }

  void advance(Path path, size_t limit) {
    for (; path.at < limit && !waits(path); ++path.at) {
      const Instruction& instruction = kernel_.instructions[path.at];
      const Lanes active = passing_guard(instruction, path.lanes);
      if (active == 0) continue;
      if (instruction.kind == Kind::kBranch || instruction.kind == Kind::kExit) {
        if (instruction.kind == Kind::kBranch) add({instruction.target, active});
        if (instruction.kind == Kind::kExit) alive_ &= ~active;
        add({path.at + 1, path.lanes & ~active});
        return;
      }
      try {
        instruction.action(warp_, active);
      } catch (const Fault& fault) {
        throw Fault(fault.code, fault.what() + (", in " + instruction.text));
      }
    }
    add(path);
  }

  const Kernel& kernel_;
  Warp warp_;
  std::vector<Path> paths_;  // In the order of their places.
  Lanes alive_ = 0;
};

void run_block(std::vector<Scheduler>& warps, Block& block) {
  while (true) {
    const Instruction* barrier = nullptr;
    for (Scheduler& warp : warps) {
      const Instruction* reached = warp.run_to_barrier();
      require(!barrier || !reached || barrier == reached, kLaunchFailed,
              "the warps of a block wait at different barriers");
      if (reached) barrier = reached;
    }
    if (!barrier) return;
    block.shared.pass_barrier();
    for (Scheduler& warp : warps) {
      warp.pass_barrier();
    }
  }
}

}  // namespace

uint8_t* Warp::access(Space space, int lane, uint64_t address, size_t size, Access access) {
  require((address & (size - 1)) == 0, kMisalignedAddress, "a misaligned address");
  if (space == Space::kGeneric) {
    const uint64_t window = address - address % kWindowSize;
    if (window == kSharedWindow) space = Space::kShared;
    if (window == kLocalWindow) space = Space::kLocal;
    if (window == kParameterWindow) space = Space::kParameter;
  }
  if (space == Space::kGeneric || space == Space::kGlobal) return block.global.at(address, size);

  const uint64_t offset = address % kWindowSize;
  if (space == Space::kShared) return block.shared.at(offset, size, access, index);
  const bool is_local = space == Space::kLocal;
  require(is_local || access == Access::kRead, kIllegalAddress, "parameters are read-only");
  std::vector<uint8_t>& bytes = is_local ? threads[lane].local : block.parameters;
  check_bounds(is_local ? "local memory" : "parameters", offset, size, bytes.size());
  return bytes.data() + offset;
}

void run(const Kernel& kernel, const Launch& launch, GlobalMemory& global, bool backwards) {
  Block block{global, launch.parameters, {}};
  const uint32_t warp_count = (volume(launch.block) + kWarpSize - 1) / kWarpSize;
  std::vector<Scheduler> warps;
  for (uint32_t turn = 0; turn < warp_count; ++turn) {
    warps.emplace_back(kernel, block, backwards ? warp_count - 1 - turn : turn);
  }
  const uint64_t block_count = volume(launch.grid);
  for (uint64_t turn = 0; turn < block_count; ++turn) {
    block.shared.reset(kernel.static_shared_bytes + launch.dynamic_shared_bytes);
    for (Scheduler& warp : warps) {
      warp.start(launch, backwards ? block_count - 1 - turn : turn);
    }
    try {
      run_block(warps, block);
    } catch (const Fault& fault) {
      throw Fault(fault.code, kernel.name + ": " + fault.what());
    }
  }
}

}  // namespace stand_in
