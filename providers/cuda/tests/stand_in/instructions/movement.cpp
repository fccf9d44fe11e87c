// Moves between registers, and to and from memory.

#include <algorithm>

#include "decoder.h"

namespace stand_in {
namespace {

using Bits = uint64_t;

Space take_space(Decoder& decoder) {
  if (decoder.take("global")) return Space::kGlobal;
  if (decoder.take("shared") || decoder.take("shared::cta")) return Space::kShared;
  if (decoder.take("local")) return Space::kLocal;
  return decoder.take("param") ? Space::kParameter : Space::kGeneric;
}

void take_cache_hints(Decoder& decoder) {
  decoder.take_one({"ca", "cg", "cs", "nc", "volatile"});
  decoder.take("L2::128B");
}

Bits read(const uint8_t* bytes, size_t size) {
  switch (size) {
    case 1:
      return *bytes;
    case 2:
      return *reinterpret_cast<const uint16_t*>(bytes);
    case 4:
      return *reinterpret_cast<const uint32_t*>(bytes);
    default:
      return *reinterpret_cast<const uint64_t*>(bytes);
  }
}

// Either side may be a vector of equal parts, the lowest first.
Action move(Decoder& decoder) {
  const Type type = decoder.take_type();
  const std::vector<Slot> targets = decoder.slots(0);
  const std::vector<Slot> sources = decoder.slots(1);
  if (targets.size() == 1 && sources.size() == 1) return decoder.lanewise<1>(std::identity());
  const Type part{'b', type.bits / static_cast<int>(std::max(targets.size(), sources.size()))};
  return [=](Warp& warp, Lanes lanes) {
    each_lane(lanes, [&](int lane) {
      Bits whole = 0;
      for (size_t index = 0; index < sources.size(); ++index) {
        const Bits bits = warp[sources[index]][lane];
        whole |= sources.size() == 1 ? bits : part.extend(bits) << (index * part.bits);
      }
      for (size_t index = 0; index < targets.size(); ++index) {
        warp[targets[index]][lane] = whole >> (index * part.bits);
      }
    });
  };
}

Action convert_address(Decoder& decoder) {
  const bool to_generic = !decoder.take("to");
  const Space space = take_space(decoder);
  decoder.expect(decoder.take("u64"));
  if (space == Space::kGlobal) return decoder.lanewise<1>(std::identity());
  Bits window = kSharedWindow;
  if (space == Space::kLocal) window = kLocalWindow;
  if (space == Space::kParameter) window = kParameterWindow;
  return decoder.lanewise<1>(
      [=](Bits address) { return address % kWindowSize + (to_generic ? window : 0); });
}

Action load_or_store(Decoder& decoder, Access access) {
  const Space space = take_space(decoder);
  take_cache_hints(decoder);
  decoder.take_one({"v2", "v4", "v8"});
  const Type type = decoder.take_type();
  const bool is_load = access == Access::kRead;
  const Address address = decoder.address(is_load ? 1 : 0);
  const std::vector<Slot> items = decoder.slots(is_load ? 0 : 1);
  return [=, size = type.size()](Warp& warp, Lanes lanes) {
    each_lane(lanes, [&](int lane) {
      uint8_t* bytes =
          warp.access(space, lane, address.of(warp, lane), size * items.size(), access);
      for (const Slot item : items) {
        if (is_load) {
          warp[item][lane] = type.extend(read(bytes, size));
        } else {
          std::memcpy(bytes, &warp[item][lane], size);
        }
        bytes += size;
      }
    });
  };
}

Action compare_and_swap(Decoder& decoder) {
  const Space space = take_space(decoder);
  decoder.expect(decoder.take("cas"));
  decoder.take("relaxed");
  decoder.take("gpu");
  const Type type = decoder.take_type();
  return [=, result = decoder.slot(0), address = decoder.address(1), expected = decoder.slot(2),
          desired = decoder.slot(3)](Warp& warp, Lanes lanes) {
    each_lane(lanes, [&](int lane) {
      uint8_t* bytes =
          warp.access(space, lane, address.of(warp, lane), type.size(), Access::kAtomic);
      const Bits found = read(bytes, type.size());
      if (found == type.extend(warp[expected][lane])) {
        std::memcpy(bytes, &warp[desired][lane], type.size());
      }
      warp[result][lane] = found;
    });
  };
}

// The target is poisoned at once. What the source does not supply is filled with zeros.
Action start_copy(Decoder& decoder) {
  decoder.expect(decoder.take("shared") && decoder.take("global"));
  take_cache_hints(decoder);
  const size_t size = decoder.number(2);
  const Slot supplied = decoder.slot(decoder.operand_count() - 1);
  return [=, target = decoder.address(0), source = decoder.address(1)](Warp& warp, Lanes lanes) {
    each_lane(lanes, [&](int lane) {
      Thread& thread = warp.threads[lane];
      PendingCopy copy{target.of(warp, lane), size, {}, thread.committed_groups};
      if (const uint32_t count = warp[supplied][lane]) {
        const Bits address = source.of(warp, lane);
        require(count <= size, kIllegalInstruction, "the source is larger than the target");
        require(address % size == 0, kMisalignedAddress, "a misaligned address");
        std::memcpy(copy.bytes.data(), warp.block.global.at(address, count), count);
      }
      std::memset(warp.access(Space::kShared, lane, copy.target, size, Access::kWrite), kPoison,
                  size);
      thread.copies.push_back(copy);
    });
  };
}

// Completes the copies of all committed groups but the newest `spared`.
void complete_copies(Warp& warp, int lane, uint32_t spared) {
  Thread& thread = warp.threads[lane];
  while (!thread.copies.empty() && thread.copies[0].group + spared < thread.committed_groups) {
    const PendingCopy& copy = thread.copies[0];
    std::memcpy(warp.access(Space::kShared, lane, copy.target, copy.size, Access::kWrite),
                copy.bytes.data(), copy.size);
    thread.copies.pop_front();
  }
}

Action asynchronous_copy(Decoder& decoder) {
  decoder.expect(decoder.take("async"));
  const std::string_view step = decoder.take_one({"commit_group", "wait_group", "wait_all"});
  if (step.empty()) return start_copy(decoder);
  const bool commits = step != "wait_group";
  const bool waits = step != "commit_group";
  const uint32_t spared = commits ? 0 : decoder.number(0);
  return [=](Warp& warp, Lanes lanes) {
    each_lane(lanes, [&](int lane) {
      if (commits) ++warp.threads[lane].committed_groups;
      if (waits) complete_copies(warp, lane, spared);
    });
  };
}

}  // namespace

Action decode_movement(Decoder& decoder) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "mov") return move(decoder);
  if (opcode == "cvta") return convert_address(decoder);
  if (opcode == "ld") return load_or_store(decoder, Access::kRead);
  if (opcode == "st") return load_or_store(decoder, Access::kWrite);
  if (opcode == "atom") return compare_and_swap(decoder);
  if (opcode == "cp") return asynchronous_copy(decoder);
  return nullptr;
}

}  // namespace stand_in
