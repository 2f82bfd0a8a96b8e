// The MLA kernel's shared memory.
//
// There are three stages, each a LatentTile with three barriers that fire in order: `filled` by the
// loads, `weights_ready` by the score group, and `freed` by both value groups. A split's output
// leaves through its last stage, which is therefore freed only once the next split has begun.
#pragma once

#include "cuda/common/barrier.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/split_schedule.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmhagen::cuda::sm90 {

constexpr int kLatentDim = 512;    // channels that are both key and value
constexpr int kRopeDim = 64;       // channels that are only key
constexpr int kMlaBlockKeys = 64;  // of a block
constexpr int kMlaStages = 3;
constexpr int kValueGroups = 2;
constexpr int kGroupQuads = kGroupThreads / kQuadLanes;
constexpr int kMlaThreads = (1 + kValueGroups) * kGroupThreads;

// A split loads so many blocks while the last stage still holds the previous split's output.
constexpr int kEarlyBlocks = kMlaStages - 1;

FMHAGEN_DEVICE NamedBarrier score_group_barrier() { return {1, kGroupThreads}; }
FMHAGEN_DEVICE NamedBarrier value_groups_barrier() { return {2, kValueGroups * kGroupThreads}; }
// The value groups arrive when they have read a split's totals, and the score group waits.
FMHAGEN_DEVICE NamedBarrier totals_read_barrier() { return {3, kMlaThreads}; }

// A matrix descriptor of wgmma. Its strides lead to the next 8 x 8 or, if `swizzled`, 8 x 64 block
// along the rows (`leading`) and down the columns (`stride`).
FMHAGEN_DEVICE uint64_t matrix_descriptor(uint32_t address, int leading_bytes, int stride_bytes,
                                          bool swizzled) {
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(address / kVectorBytes + (leading_bytes / kVectorBytes << 16)),
        "r"(stride_bytes / kVectorBytes | swizzled << 30));
  return descriptor;
}

// A block of keys. Every 8 are a tile of their own, which one TMA box fills from neighbouring slots
// of the cache: memory is read in order, and small pages cost no more than large ones.
struct LatentTile {
  using Box = SwizzledTile<kSwizzleRows, kLatentDim + kRopeDim>;
  static constexpr int kBoxes = kMlaBlockKeys / Box::kRows;

  Box boxes[kBoxes];

  // Sixteen columns of all rows, or with `SumsRows` sixteen rows from this column on.
  template <bool SumsRows>
  FMHAGEN_DEVICE uint64_t operand(int first_column, int step) const {
    const int depth = step * kMmaDepth;
    const int bytes =
        SumsRows ? depth / Box::kRows * Box::kBytes
                 : depth / kPanelColumns * Box::kPanelBytes + depth % kPanelColumns * kElementBytes;
    return matrix_descriptor(boxes[0].origin(0, first_column) + bytes, Box::kPanelBytes,
                             Box::kBytes, true);
  }
};

// A block of keys on its way through the kernel.
struct MlaStage {
  Barrier filled;                       // the keys have arrived
  Barrier weights_ready;                // their weights have replaced their rope channels
  Barrier freed;                        // the value groups are done with them
  float2 correction[kGroupQuads];       // for the two rows of each quad of threads
  uint8_t present[LatentTile::kBoxes];  // in sparse MLA, a bit for each key that is not skipped
};

// Counts the blocks of keys that a thread block has seen.
struct PipelinePosition {
  uint32_t count = 0;

  FMHAGEN_DEVICE int stage() const { return count % kMlaStages; }
  FMHAGEN_DEVICE int parity() const { return count / kMlaStages % 2; }
  FMHAGEN_DEVICE PipelinePosition operator+(int blocks) const { return {count + blocks}; }
  FMHAGEN_DEVICE PipelinePosition previous() const { return {count - 1}; }
};

template <class Keys>
FMHAGEN_DEVICE void load_early_blocks(Keys& keys, PipelinePosition position) {
#pragma unroll 1
  for (int i = 0; i < lesser(keys.blocks.size(), kEarlyBlocks); ++i) {
    keys.locate(keys.blocks.begin + i);
    keys.load(position + i, keys.blocks.begin + i);
  }
}

// The channels of q for which the score group has no registers. They are not swizzled, because a
// swizzled tile is a multiple of 64 wide and there is no room for that.
struct QueryTail {
  static constexpr int kSteps = 5;

  uint4 vectors[kSteps][kMmaDepth / kVectorElements][kGroupRows];

  FMHAGEN_DEVICE uint64_t operand(int step) const {
    return matrix_descriptor(shared_address(vectors[step]), kGroupRows * kVectorBytes,
                             kSwizzleRows * kVectorBytes, false);
  }
};

struct MlaShared {
  LatentTile tiles[kMlaStages];
  union {
    QueryTail q_tail;
    RowTotals totals[kGroupQuads];  // from a split's last q.k until the value groups have read them
  };
  MlaStage stages[kMlaStages];
  SplitSchedule<kMlaThreads> schedule;

  FMHAGEN_DEVICE void init(int fill_arrivals) {
#pragma unroll
    for (MlaStage& stage : stages) {
      stage.filled.init(fill_arrivals);
      stage.weights_ready.init(kGroupThreads);
      stage.freed.init(kValueGroups * kGroupThreads);
    }
    fence_async_proxy();
  }
};

// The keys of a split, which are the same for all its tiles.
FMHAGEN_DEVICE Range chunk_keys(const SplitPlan& plan, const Split& split) {
  return split.keys(plan, split.rows(plan, 0, plan.tiles.value()));
}

// A split without keys runs one block of zeros, all masked.
FMHAGEN_DEVICE Range mla_blocks(int first_key, int end_key) {
  return {warp_uniform(first_key / kMlaBlockKeys), greater(ceil_div(end_key, kMlaBlockKeys), 1)};
}

}  // namespace fmhagen::cuda::sm90
