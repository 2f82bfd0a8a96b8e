// The state of a running thread block, and the form that a decoded instruction takes.
#pragma once

#include <array>
#include <functional>
#include <set>
#include <type_traits>

#include "formats.h"
#include "shared_memory.h"

namespace emulator {

constexpr int kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = ~Mask{0};

template <class Body>
void for_lanes(Mask mask, Body body) {
  for (; mask; mask &= mask - 1) body(__builtin_ctz(mask));
}

// A value is held in a register's low bits.
template <class T>
T from_register(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>)
    return same_bits<float>(uint32_t(bits));
  else
    return static_cast<T>(bits);
}

template <class T>
uint64_t to_register(T value) {
  if constexpr (std::is_same_v<T, float>)
    return same_bits<uint32_t>(value);
  else
    return static_cast<uint64_t>(value);
}

// Asynchronous accesses to shared memory, which end in groups and in order.
struct InFlight {
  std::deque<std::pair<int, uint32_t>> accesses;  // each one's group and address
  int commits = 0;
  int ended = 0;  // accesses

  void add(uint32_t address) { accesses.push_back({commits, address}); }
  int started() const { return ended + accesses.size(); }

  template <class End>
  void end_first(End end) {
    end(accesses.front().second), accesses.pop_front(), ++ended;
  }

  template <class End>
  void wait(int groups_left, End end) {
    while (!accesses.empty() && accesses.front().first < commits - groups_left) end_first(end);
  }
};

struct MemoryBarrier {
  int arrivals, missing, bytes = 0, phase = 0;

  void advance() {
    if (missing < 0) fail("an mbarrier had more arrivals than it expects");
    if (missing == 0 && bytes == 0) missing = arrivals, ++phase;
  }
};

struct NamedBarrier {
  int arrived = 0, expected = 0;  // threads; 0 expects all that are alive
  int generation = 0;
  bool any = false, result = false;  // of bar.red.or
};

inline uint64_t atomics_done = 0;  // by all warps

struct Block;

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    int at;
    Mask lanes;
  };

  Block* block;
  int index;
  std::vector<std::array<uint64_t, kLanes>> registers;
  std::vector<uint8_t> local_memory;
  std::vector<Path> paths;
  Mask alive;
  int awaited_generation;
  uint64_t atomics_seen = 0;
  InFlight products;
  std::array<InFlight, kLanes> copies, bulk_stores;

  template <class T = uint64_t>
  T get(int reg, int lane) const {
    return from_register<T>(registers[reg][lane]);
  }
  template <class T>
  void set(int reg, int lane, T value) {
    registers[reg][lane] = to_register(value);
  }
  uint64_t address(const Operand& operand, int lane) const {
    return get(operand.one(), lane) + operand.offset;
  }
  Mask where(const Operand& predicate) const {
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= Mask(get(predicate.one(), lane) & 1) << lane;
    return predicate.negated ? ~mask : mask;
  }
};

struct Block {
  int index = -1;
  std::vector<Warp> warps;
  int live_warps = 0;
  SharedMemory shared;
  std::map<uint32_t, MemoryBarrier> memory_barriers;
  std::array<NamedBarrier, 16> named_barriers;
  std::vector<std::function<void()>> completions;  // of copies, which may come at any time

  MemoryBarrier& memory_barrier(uint32_t address) {
    const auto found = memory_barriers.find(address);
    if (found == memory_barriers.end()) fail("an mbarrier is used before its init");
    return found->second;
  }

  void open_if_full(NamedBarrier& barrier) const {
    if (barrier.arrived < (barrier.expected ? barrier.expected : live_warps * kLanes)) return;
    barrier = {0, 0, barrier.generation + 1, false, barrier.any};
  }
};

using Action = std::function<void(Warp&, Mask)>;
using Condition = std::function<bool(Warp&, Mask)>;

struct Instruction {
  Action run;
  Condition ready = {};  // if given, the lanes wait until it holds
};

// Holds once the whole warp, or the lanes in the register `members`, have come together.
inline Condition converged(int members = kDiscard) {
  return [members](Warp& warp, Mask lanes) {
    const Mask needed = members ? warp.get<Mask>(members, __builtin_ctz(lanes)) : kAllLanes;
    return (needed & warp.alive & ~lanes) == 0;
  };
}

// Hands a statement's parts to its decoder. A modifier that no decoder takes is an error, since it
// could change the result.
class Decoding {
 public:
  explicit Decoding(const Statement& statement)
      : operands(statement.operands), words_(statement.words) {
    name = words_.front(), words_.erase(words_.begin());
  }

  bool take(const std::string& modifier) {
    const auto found = std::find(words_.begin(), words_.end(), modifier);
    return found != words_.end() && (words_.erase(found), true);
  }

  // The first of these that is present, or nothing.
  std::string take_any(std::initializer_list<const char*> modifiers) {
    for (const char* each : modifiers) {
      if (take(each)) return each;
    }
    return {};
  }

  void ignore(std::initializer_list<const char*> modifiers) {
    for (const char* each : modifiers) take(each);
  }

  std::string take_last() {
    const std::string last = words_.at(words_.size() - 1);
    return words_.pop_back(), last;
  }

  int reg(size_t operand) const { return operands.at(operand).one(); }
  bool is_understood() const { return words_.empty(); }

  std::string name;
  const std::vector<Operand>& operands;

 private:
  std::vector<std::string> words_;
};

// Of a type such as u32 or f32.
inline int bits_of(const std::string& type) { return std::stoi(type.substr(1)); }

inline uint64_t extend(uint64_t value, int bits, bool is_signed) {
  const int spare = 64 - bits;
  return is_signed ? uint64_t(int64_t(value << spare) >> spare) : value << spare >> spare;
}

}  // namespace emulator
