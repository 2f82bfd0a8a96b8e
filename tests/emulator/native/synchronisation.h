// Shuffles, votes, barriers and fences.
#pragma once

#include "machine.h"

namespace emulator {

inline void do_nothing(Warp&, Mask) {}

inline Instruction shuffle(Decoding& op) {
  op.ignore({"sync", "b32"});
  const char mode = op.take_last()[0];  // idx, bfly, up or down
  const auto run = [mode, at = op.operands](Warp& warp, Mask lanes) {
    const auto values = warp.registers[at[1].one()];
    for_lanes(lanes, [&](int lane) {
      const int by = warp.get<int>(at[2].one(), lane) & (kLanes - 1);
      const int limits = warp.get<int>(at[3].one(), lane), segment = limits >> 8 & (kLanes - 1);
      const int first = lane & segment, limit = first | (limits & (kLanes - 1) & ~segment);
      const int other = mode == 'i'   ? first | (by & ~segment)
                        : mode == 'b' ? lane ^ by
                        : mode == 'u' ? lane - by
                                      : lane + by;
      const bool exists = mode == 'u' ? other >= limit : other <= limit;
      warp.set(at[0].one(), lane, values[exists ? other : lane]);
      if (at[0].registers.size() > 1) warp.set(at[0].registers[1], lane, exists);
    });
  };
  return {run, converged(op.reg(4))};
}

inline Instruction vote(Decoding& op) {
  op.ignore({"sync", "b32", "pred"});
  const std::string mode = op.take_any({"ballot", "any", "all"});
  const auto run = [mode, at = op.operands](Warp& warp, Mask lanes) {
    const Mask ayes = warp.where(at[1]) & lanes;
    const Mask result = mode == "ballot" ? ayes : mode == "any" ? ayes != 0 : ayes == lanes;
    for_lanes(lanes, [&](int lane) { warp.set(at[0].one(), lane, result); });
  };
  return {run, converged(op.reg(2))};
}

inline Instruction warp_maximum(Decoding& op) {
  if (!op.take("sync") || !op.take("max") || !op.take("s32")) return {};
  const auto run = [to = op.reg(0), from = op.reg(1)](Warp& warp, Mask lanes) {
    int most = INT32_MIN;
    for_lanes(lanes, [&](int lane) { most = std::max(most, warp.get<int>(from, lane)); });
    for_lanes(lanes, [&](int lane) { warp.set(to, lane, most); });
  };
  return {run, converged(op.reg(2))};
}

inline Instruction elect(Decoding& op) {
  op.take("sync");
  const auto run = [elected = op.operands[0].registers.at(1)](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) { warp.set(elected, lane, lane == __builtin_ctz(lanes)); });
  };
  return {run, converged(op.reg(1))};
}

// A barrier that blocks becomes two instructions: the arrival, and the wait.
inline std::vector<Instruction> named_barrier(Decoding& op) {
  if (op.take("warp") && op.take("sync")) return {{do_nothing, converged(op.reg(0))}};
  const bool reduces = op.take("red") && op.take("or") && op.take("pred");
  const bool waits = reduces || op.take_any({"sync", "arrive"}) == "sync";
  const Operand ballot = reduces ? op.operands.back() : Operand{{kDiscard}};
  const int id = op.reg(reduces), result = reduces ? op.reg(0) : kDiscard;
  const int count = op.operands.size() > 1u + 2 * reduces ? op.reg(reduces + 1) : kDiscard;
  const auto barrier_of = [id](Warp& warp, Mask lanes) -> NamedBarrier& {
    return warp.block->named_barriers.at(warp.get<uint32_t>(id, __builtin_ctz(lanes)));
  };
  const auto arrive = [=](Warp& warp, Mask lanes) {
    NamedBarrier& barrier = barrier_of(warp, lanes);
    const int expected = count ? warp.get<int>(count, __builtin_ctz(lanes)) : 0;
    if (barrier.arrived && barrier.expected != expected) fail("warps differ on a barrier's size");
    warp.awaited_generation = barrier.generation + 1;
    barrier.arrived += kLanes, barrier.expected = expected;
    barrier.any |= (warp.where(ballot) & lanes) != 0;
    warp.block->open_if_full(barrier);
  };
  if (!waits) return {{arrive, converged()}};
  const auto is_open = [=](Warp& warp, Mask lanes) {
    return barrier_of(warp, lanes).generation >= warp.awaited_generation;
  };
  const auto leave = [=](Warp& warp, Mask lanes) {
    for_lanes(lanes, [&](int lane) { warp.set(result, lane, barrier_of(warp, lanes).result); });
  };
  return {{arrive, converged()}, {leave, is_open}};
}

inline Instruction memory_barrier(Decoding& op) {
  op.ignore({"shared::cta", "b64"});
  const std::vector<Operand> at = op.operands;
  if (op.take("init")) {
    return {[at](Warp& warp, Mask lanes) {
      for_lanes(lanes, [&](int lane) {
        const int arrivals = warp.get<int>(at[1].one(), lane);
        warp.block->shared.write(warp.address(at[0], lane), sizeof(uint64_t));
        warp.block->memory_barriers[warp.address(at[0], lane)] = {arrivals, arrivals};
      });
    }};
  }
  if (op.take("arrive")) {
    return {[at, expects = op.take("expect_tx")](Warp& warp, Mask lanes) {
      for_lanes(lanes, [&](int lane) {
        MemoryBarrier& barrier = warp.block->memory_barrier(warp.address(at[1], lane));
        if (expects) barrier.bytes += warp.get<int>(at[2].one(), lane);
        --barrier.missing, barrier.advance();
      });
    }};
  }
  const std::string how = op.take_any({"try_wait", "test_wait"});
  if (how.empty() || !op.take("parity")) return {};
  const auto is_over = [at](Warp& warp, Mask lanes) {
    bool over = true;
    for_lanes(lanes, [&](int lane) {
      const int phase = warp.block->memory_barrier(warp.address(at[1], lane)).phase;
      over &= (phase ^ warp.get<int>(at[2].one(), lane)) & 1;
    });
    return over;
  };
  const auto answer = [is_over, done = op.reg(0)](Warp& warp, Mask lanes) {
    const bool over = is_over(warp, lanes);
    for_lanes(lanes, [&](int lane) { warp.set(done, lane, over); });
  };
  if (how == "test_wait") return {answer};
  // It blocks instead of failing, so that a deadlock shows as one.
  const bool has_time_limit = at.size() > 3;
  if (!has_time_limit) return {answer, is_over};
  // For the same reason, time only runs out when a counter that the warp may poll has changed.
  const auto wake = [answer](Warp& warp, Mask lanes) {
    answer(warp, lanes), warp.atomics_seen = atomics_done;
  };
  return {wake, [is_over](Warp& warp, Mask lanes) {
            return is_over(warp, lanes) || warp.atomics_seen != atomics_done;
          }};
}

inline Instruction fence(Decoding& op) {
  const bool of_async_proxy = op.take("async") && !op.take("global");
  op.ignore({"proxy", "shared::cta", "tensormap::generic", "acquire", "release", "gpu", "gl"});
  if (!of_async_proxy) return {do_nothing};
  return {[](Warp& warp, Mask) { warp.block->shared.fence_async_proxy(); }};
}

}  // namespace emulator
