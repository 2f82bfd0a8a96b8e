// The forward kernel's shared memory, and the barriers that hand it over.
//
//   Ring        Filled by                           Released by
//   tile_ring   the picking thread: a QueryTile     every consumer thread, and the loading thread
//   q_ring      the picking thread: a group's q     that group's warps, after the last q.k or the
//                                                   store of an output that is staged there
//   stage_ring  the loading thread: K and V blocks  every consumer warp, after the products
//
// A stage holds one block's K and the V of the block visited before it, since those are multiplied
// together. So a tile's last V arrives with the next tile's first K. Every consumer waits for and
// releases every stage, also those in which it sees no key. The loading thread arrives on
// `next_tile_wanted` shortly before a tile's last block, and the picking thread waits for that.
#pragma once

#include "cuda/common/block_lists.cuh"
#include "cuda/common/head_packing.cuh"
#include "cuda/common/schedule.cuh"
#include "cuda/common/scoring.cuh"
#include "cuda/common/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
struct FwdParams {
  TileMap q, k, v, out;
  fmhagen_fwd_args args;
  typename Config::Scoring scoring;
  Schedule schedule;
  HeadPacking packing;
  BlockLists lists;
};

// A tile of queries, and the key blocks that it visits from last to first.
struct QueryTile {
  int sequence;  // negative once the work is done
  int head;      // the first of the packed heads
  int head_kv;
  int first_query;  // negative where the tile's first groups have no rows
  Rows queries;
  Rows keys;
  Range steps;        // of its TileWalk
  const int* visits;  // likewise
  Window window;

  // A tile that sees no key still has one stage, which brings the previous tile's last values.
  FMHAGEN_DEVICE int stages() const { return greater(steps.size(), 1); }
};

// Config is the instance's row of the catalog:
//   Element, kHeadDim, kHeadDimV, Scoring
//   kGroups          consumer warpgroups, each with 64 rows of the tile
//   kBlockKeys       keys in a step
//   kStages          K and V blocks in flight
//   kQBuffers        1 or 2
//   kHasLists        whether it can follow block lists
//   kStagedOutput    whether the output leaves through one of two buffers of q
//   kHasFp8Keys      whether k and v are e4m3
//   kIsFp8           whether q is too, and q.k is an FP8 product; see wgmma_fp8.cuh
//   kHasFp8Weights   whether p.v is one as well
template <class Config>
struct FwdShared {
  static constexpr int kTileRows = Config::kGroups * kGroupRows;
  static constexpr int kConsumerWarps = Config::kGroups * kGroupWarps;
  static constexpr int kQBuffers = Config::kQBuffers;
  static constexpr int kLiveTiles = 4;
  // The next tile is picked this many steps before the end of the current one. Any earlier, and
  // this block would take a tile that an idle one could have had. Picking from lists takes several
  // more dependent loads.
  static constexpr int kLeadSteps = Config::Scoring::kHasMods ? 4 : 2;
  static_assert(!Config::kStagedOutput ||
                (kQBuffers == 2 && Config::kHeadDimV <= Config::kHeadDim));
  static constexpr bool kHasLists = Config::kHasLists;
  static_assert(!kHasLists || kTileRows == kMaskBlock);

  static constexpr int kColumnValues = Config::kIsFp8 ? 2 : 1;

  using QTile = SwizzledTile<kGroupRows, Config::kHeadDim / kColumnValues>;
  using KTile = SwizzledTile<Config::kBlockKeys, Config::kHeadDim / kColumnValues>;
  using VTile =
      SwizzledTile<Config::kBlockKeys, Config::kHeadDimV / (Config::kHasFp8Weights ? 2 : 1)>;
  // Of a 16-bit p.v. Where the call leaves the choice, fp16 is the cheaper to widen to.
  using ValueElement = Either<Config::kIsFp8, Fp16, typename Config::Element>;

  // What one step multiplies by: a block's keys, and the values of the block visited before it.
  struct Stage {
    KTile k;
    VTile previous_v;
  };

  QTile q[Config::kGroups][kQBuffers];
  Stage stages[Config::kStages];
  QueryTile tiles[kLiveTiles];
  int visits[Config::kStages];  // the packed Visit of each stage's K, if the kernel has lists

  Ring<kQBuffers> q_ring[Config::kGroups];
  Ring<Config::kStages> stage_ring;
  Ring<kLiveTiles> tile_ring;
  Barrier next_tile_wanted;

  FMHAGEN_DEVICE void init(int loading_threads = 1, int filling_threads = 1) {
#pragma unroll
    for (auto& ring : q_ring) ring.init(1, kGroupWarps);
    stage_ring.init(filling_threads, kConsumerWarps);
    tile_ring.init(1, kConsumerWarps * kWarpSize + loading_threads);
    next_tile_wanted.init(1);
    fence_async_proxy();
  }
};

}  // namespace fmhagen::cuda::sm90
