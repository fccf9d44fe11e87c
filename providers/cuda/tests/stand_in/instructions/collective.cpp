// What the lanes of a warp do together: shuffles, and the loads and products of the tensor cores.
//
// A matrix is spread over the lanes. Lane l has parts of row (or column) l / 4, at place l % 4.

#include "decoder.h"

namespace stand_in {
namespace {

void require_whole_warp(Lanes lanes) {
  require(lanes == kAllLanes, kIllegalInstruction, "only a part of the warp takes part");
}

// The lane to read from, or -1 if it would be outside the segment.
int source_lane(std::string_view mode, int lane, int operand, int control) {
  const int segment = control >> 8 & 31;
  const int limit = (lane & segment) | (control & 31 & ~segment);
  operand &= 31;
  if (mode == "up") return lane - operand >= limit ? lane - operand : -1;
  int source = (lane & segment) | (operand & ~segment);
  if (mode == "down") source = lane + operand;
  if (mode == "bfly") source = lane ^ operand;
  return source <= limit ? source : -1;
}

Action shuffle(Decoder& decoder) {
  const std::string_view mode = decoder.take_one({"up", "down", "bfly", "idx"});
  decoder.expect(!mode.empty() && decoder.take("sync") && decoder.take("b32"));
  return [mode, targets = decoder.slots(0), value = decoder.slot(1), operand = decoder.slot(2),
          control = decoder.slot(3)](Warp& warp, Lanes lanes) {
    const Register before = warp[value];
    each_lane(lanes, [&](int lane) {
      const int source = source_lane(mode, lane, warp[operand][lane], warp[control][lane]);
      require(source < 0 || (lanes >> source & 1), kIllegalInstruction,
              "a shuffle reads a lane that does not take part");
      warp[targets[0]][lane] = before[source < 0 ? lane : source];
      if (targets.size() > 1) warp[targets[1]][lane] = source >= 0;
    });
  };
}

// Lanes 8m to 8m + 7 have the addresses of the rows of matrix m, which has 8 x 8 halves.
Action load_matrices(Decoder& decoder) {
  decoder.expect(decoder.take("sync") && decoder.take("aligned") && decoder.take("m8n8") &&
                 decoder.take("shared") && decoder.take("b16"));
  decoder.take_one({"x1", "x2", "x4"});
  return [transposes = decoder.take("trans"), targets = decoder.slots(0),
          address = decoder.address(1)](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    uint16_t rows[kWarpSize][8];
    for (size_t lane = 0; lane < 8 * targets.size(); ++lane) {
      const uint64_t at = address.of(warp, lane);
      std::memcpy(rows[lane], warp.access(Space::kShared, lane, at, 16, Access::kRead), 16);
    }
    for (size_t index = 0; index < targets.size(); ++index) {
      const auto* matrix = rows + 8 * index;
      each_lane(lanes, [&](int lane) {
        const auto element = [&](int place) -> uint32_t {
          return transposes ? matrix[place][lane / 4] : matrix[lane / 4][place];
        };
        warp[targets[index]][lane] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      });
    }
  };
}

// Spreads one register of each lane over 8 lines, and over 8 halves or 4 tf32s from `first` on.
void unpack(const Register& source, std::string_view type, float (*lines)[16], int first) {
  const bool is_half = type == "f16";
  const bool is_bfloat = type == "bf16";
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* line = lines[lane / 4] + first;
    if (is_half) {
      line[lane % 4 * 2] = from_bits<_Float16>(source[lane]);
      line[lane % 4 * 2 + 1] = from_bits<_Float16>(source[lane] >> 16);
    } else if (is_bfloat) {
      line[lane % 4 * 2] = from_bfloat16(source[lane]);
      line[lane % 4 * 2 + 1] = from_bfloat16(source[lane] >> 16);
    } else {
      line[lane % 4] = from_bits<float>(source[lane] & 0xffffe000);
    }
  }
}

// D = A B + C, where A has 16 rows and B has 8 columns, and C and D are of f32.
Action multiply_matrices(Decoder& decoder) {
  const std::string_view input = decoder.take_one({"f16", "bf16", "tf32"});
  const bool is_half = input != "tf32";
  decoder.expect(decoder.take(input) && decoder.take(is_half ? "m16n8k16" : "m16n8k8"));
  for (const char* modifier : {"sync", "aligned", "row", "col", "f32", "f32"}) {
    decoder.expect(decoder.take(modifier));
  }
  return [input, is_half, d = decoder.slots(0), a = decoder.slots(1), b = decoder.slots(2),
          c = decoder.slots(3)](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    const int span = is_half ? 8 : 4;
    float rows[16][16];
    float columns[8][16];
    for (int index = 0; index < 4; ++index) {
      unpack(warp[a[index]], input, rows + index % 2 * 8, index / 2 * span);
    }
    for (int index = 0; index < 2; ++index) {
      unpack(warp[b[index]], input, columns, index * span);
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      float sums[4];
      for (int index = 0; index < 4; ++index) {
        const float* row = rows[lane / 4 + index / 2 * 8];
        const float* column = columns[lane % 4 * 2 + index % 2];
        sums[index] = from_bits<float>(warp[c[index]][lane]);
        for (int k = 0; k < 2 * span; ++k) {
          sums[index] += row[k] * column[k];
        }
      }
      for (int index = 0; index < 4; ++index) {
        warp[d[index]][lane] = to_bits(sums[index]);
      }
    }
  };
}

}  // namespace

Action decode_collective(Decoder& decoder, Slot& members) {
  const std::string& opcode = decoder.opcode();
  if (opcode == "shfl") {
    members = decoder.slot(4);
    return shuffle(decoder);
  }
  if (opcode == "bar" && decoder.take("warp")) {
    decoder.expect(decoder.take("sync"));
    members = decoder.slot(0);
    return [](Warp&, Lanes) {};
  }
  if (opcode != "ldmatrix" && opcode != "mma") return nullptr;
  members = decoder.constant(kAllLanes);
  return opcode == "mma" ? multiply_matrices(decoder) : load_matrices(decoder);
}

}  // namespace stand_in
