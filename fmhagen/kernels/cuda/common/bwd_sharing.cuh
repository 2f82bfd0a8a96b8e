// How the blocks of a backward pass share a sum: dq in a fixed order, and dk and dv when a KV
// head's query heads are spread over several blocks.
#pragma once

#include "common/window.h"
#include "cuda/common/global_counter.cuh"
#include "cuda/common/swizzled_tile.cuh"

namespace fmhagen::cuda {

// For a deterministic dq, the tiles of keys add to a tile of queries in rising order. One thread of
// a block calls these, with a barrier between them and the block's additions.
struct DqSemaphore {
  int* counter;  // of the tile of queries; starts at 0

  template <int TileKeys>
  FMHAGEN_DEVICE void acquire(const Window& window, int first_query, int first_key) const {
    const int earlier = first_key / TileKeys - window.keys_of(first_query).begin / TileKeys;
    // Sequences that overlap, from malformed offsets, share counters and can overshoot.
    while (load_acquiring(counter) < earlier) continue;
  }

  FMHAGEN_DEVICE void release() const { increment_releasing(counter); }
};

// Numbers the blocks in the order in which they start, so that a block only ever waits for the
// semaphore of one that is running or done. It passes through the start of shared memory.
FMHAGEN_DEVICE unsigned take_block_number(int* zeroed_counter) {
  int& number = shared_storage<int>();
  if (threadIdx.x == 0) number = atomicAdd(zeroed_counter, 1);
  __syncthreads();
  const int taken = warp_uniform(number);
  __syncthreads();
  return taken;
}

// A block takes all the query heads of its KV head, unless that leaves the GPU short of blocks.
struct HeadSplit {
  int group;  // query heads of one KV head
  int parts;

  // Gives fewer than twice `wanted` blocks when it splits, which bounds the partial sums' memory.
  static HeadSplit of(int group, int64_t whole_blocks, int wanted) {
    const int64_t parts = whole_blocks ? ceil_div<int64_t>(wanted, whole_blocks) : 1;
    return with_at_most(group, ceil_div(group, static_cast<int>(parts)));
  }

  static HeadSplit with_at_most(int group, int heads) { return {group, ceil_div(group, heads)}; }

  FMHAGEN_DEVICE Range heads(int kv_head, int part) const {
    const int each = ceil_div(group, parts);
    return {kv_head * group + part * each, kv_head * group + lesser((part + 1) * each, group)};
  }
};

// One warp's sums over the parts of a HeadSplit. Every part saves its own; the last to arrive adds
// them all up, always in the same order.
template <int ThreadValues>
class PartialSums {
 public:
  static constexpr int kFloats = ThreadValues * kWarpSize;  // for each part

  // A `team` is the same warp of every part. Its counter starts at 0.
  FMHAGEN_DEVICE PartialSums(float* memory, int* counters, int64_t team, int parts)
      : vectors_(reinterpret_cast<float4*>(memory + team * parts * kFloats) + lane_index()),
        counter_(counters + team),
        parts_(parts) {}

  // `for_fragments(visit)` visits the warp's fragments. True in the part that holds the totals.
  template <class ForFragments>
  FMHAGEN_DEVICE bool combine(int part, ForFragments for_fragments) const {
    for_vectors(part, for_fragments, [](float4* saved, float* at) {
      __stcg(saved, float4{at[0], at[1], at[2], at[3]});
      at[0] = at[1] = at[2] = at[3] = 0.0f;
    });
    __threadfence();
    __syncwarp();
    if (warp_uniform(lane_index() == 0 ? atomicAdd(counter_, 1) : 0) != parts_ - 1) return false;
    __threadfence();
#pragma unroll 1
    for (int other = 0; other < parts_; ++other) {
      for_vectors(other, for_fragments, [](float4* saved, float* at) {
        const float4 sum = __ldcg(saved);
        at[0] += sum.x, at[1] += sum.y, at[2] += sum.z, at[3] += sum.w;
      });
    }
    return true;
  }

 private:
  static constexpr int kVectorFloats = 4;

  template <class ForFragments, class Visit>
  FMHAGEN_DEVICE void for_vectors(int part, ForFragments for_fragments, Visit visit) const {
    float4* next = vectors_ + part * (kFloats / kVectorFloats);
    for_fragments([&](auto& fragment) {
#pragma unroll
      for (int i = 0; i < fragment.kSize; i += kVectorFloats, next += kWarpSize) {
        visit(next, fragment.at + i);
      }
    });
  }

  float4* vectors_;
  int* counter_;
  int parts_;
};

}  // namespace fmhagen::cuda
