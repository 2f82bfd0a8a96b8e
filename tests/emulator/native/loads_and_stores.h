// Ordinary and atomic memory accesses. Global, local and parameter addresses are the host's.
#pragma once

#include "machine.h"

namespace emulator {

inline uint8_t* global_bytes(uint64_t address, uint32_t size) {
  constexpr uint64_t kNullPage = 4096;
  if (address < kNullPage || address % size) fail("a global address is null or misaligned");
  return reinterpret_cast<uint8_t*>(address);
}

// The type and the state space of one access.
struct Access {
  explicit Access(Decoding& op) : type(op.take_last()), bytes(bits_of(type) / 8) {
    count = op.take("v4") ? 4 : op.take("v2") ? 2 : 1;
    is_shared = !op.take_any({"shared", "shared::cta"}).empty();
    // One warp runs at a time, so caching and ordering make no difference.
    op.ignore({"global", "param", "local", "nc", "cg", "cs", "volatile", "L1::no_allocate",
               "L2::128B", "L2::256B", "acquire", "release", "relaxed", "gpu"});
  }

  uint8_t* locate(Warp& warp, uint64_t address, bool writes) const {
    SharedMemory& shared = warp.block->shared;
    if (!is_shared && !shared.holds(address)) return global_bytes(address, count * bytes);
    const uint32_t offset = is_shared ? address : address - shared.window();
    return writes ? shared.write(offset, count * bytes) : shared.read(offset, count * bytes);
  }

  uint64_t load(const uint8_t* data, int element) const {
    uint64_t value = 0;
    memcpy(&value, data + element * bytes, bytes);
    return extend(value, 8 * bytes, type[0] == 's');
  }

  void store(uint8_t* data, int element, uint64_t value) const {
    memcpy(data + element * bytes, &value, bytes);
  }

  std::string type;
  int bytes, count;
  bool is_shared;
};

inline Instruction load(Decoding& op) {
  return {
      [access = Access(op), to = op.operands[0], from = op.operands[1]](Warp& warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
          const uint8_t* data = access.locate(warp, warp.address(from, lane), false);
          for (int i = 0; i < access.count; ++i)
            warp.set(to.registers[i], lane, access.load(data, i));
        });
      }};
}

inline Instruction store(Decoding& op) {
  return {
      [access = Access(op), to = op.operands[0], from = op.operands[1]](Warp& warp, Mask lanes) {
        for_lanes(lanes, [&](int lane) {
          uint8_t* data = access.locate(warp, warp.address(to, lane), true);
          for (int i = 0; i < access.count; ++i)
            access.store(data, i, warp.get(from.registers[i], lane));
        });
      }};
}

// atom returns the old value, and red does not.
inline Instruction atomic(Decoding& op) {
  const Access access(op);
  const std::string how = op.take_any({"add", "min", "max", "or"});
  const bool returns = op.name == "atom";
  const auto combine = [how, type = access.type](uint64_t old, uint64_t given) {
    if (type == "f32") return to_register(from_register<float>(old) + from_register<float>(given));
    given = extend(given, bits_of(type), type[0] == 's');
    const bool less = type[0] == 's' ? int64_t(given) < int64_t(old) : given < old;
    return how == "add"             ? old + given
           : how == "or"            ? old | given
           : less == (how == "min") ? given
                                    : old;
  };
  const int result = returns ? op.reg(0) : kDiscard;
  return {[=, at = op.operands[returns], given = op.operands[returns + 1]](Warp& warp, Mask lanes) {
    ++atomics_done;
    for_lanes(lanes, [&](int lane) {
      uint8_t* data = access.locate(warp, warp.address(at, lane), true);
      for (int i = 0; i < access.count; ++i) {
        const uint64_t old = access.load(data, i);
        access.store(data, i, combine(old, warp.get(given.registers[i], lane)));
        warp.set(result, lane, old);
      }
    });
  }};
}

inline Instruction convert_address(Decoding& op) {
  const int direction = (op.take("to") ? -1 : 1) * op.take("shared");
  op.ignore({"global", "param", "local", "u64"});
  return {[=, to = op.reg(0), from = op.reg(1)](Warp& warp, Mask lanes) {
    const uint64_t shift = direction * warp.block->shared.window();
    for_lanes(lanes, [&](int lane) { warp.set(to, lane, warp.get(from, lane) + shift); });
  }};
}

}  // namespace emulator
