// The backward kernels' shared memory, and the barriers that hand it over.
//
//   Ring           Filled by                               Released by
//   tile_ring      the producer: a HeldTile                every consumer thread, once copied
//   held_ring      the producer: the held side's tiles     every consumer warp, after the last step
//   qk_ring        the producer: streamed q and LSE, or k  every consumer warp, after dk or dq
//   v_ring         the producer: dout and delta, or v      the consumers, after dv or dout.v
//   handover_ring  fused: all consumers, score gradients   all consumers, after dq
//                  wide_keys: the first group, weights     the second group
//   dq_rings       fused: one group, its share of dq      that group's sender, once TMA has read it
#pragma once

#include "cuda/common/block_lists.cuh"
#include "cuda/common/bwd_scratch.cuh"
#include "cuda/common/bwd_sharing.cuh"
#include "cuda/common/schedule.cuh"
#include "cuda/common/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmhagen::cuda::sm90 {

// A pass holds a tile of one side, keys or queries, and streams the other side past it. The held
// side is the rows of the scores, and its gradients stay in registers.
enum class Pass {
  fused,      // dk and dv, and each step's share of dq added to the fp32 sums
  keys,       // dk and dv
  wide_keys,  // dv in one warpgroup and dk in the other, where one cannot hold both
  queries,    // dq, with no atomics and so the same every time
};

constexpr int kBwdGroups = 2;

// Each side has one factor of the scores (q or k) and one of their gradient (dout or v).
struct SideMaps {
  TileMap qk;
  TileMap v;

  void reserve_copies(Workspace& workspace) {
    qk.reserve_copies(workspace);
    v.reserve_copies(workspace);
  }

  FMHAGEN_DEVICE void open(int sequence) const {
    qk.open(sequence);
    v.open(sequence);
  }
};

template <class Scoring>
struct BwdParams {
  SideMaps held, streamed;
  fmhagen_bwd_args args;
  Scoring scoring;
  BackwardScratch scratch;
  Schedule schedule;
  HeadSplit split;  // with few KV heads, several blocks share a tile of keys
  float* partial_sums;
  int* partial_counters;
  int* tiles_sent;  // by flat head; each consumer group counts a tile once its dq is in the sums
  BlockLists lists;
};

struct HeldTile {
  int sequence;  // negative once the work is done
  int head;
  int part;       // of the HeadSplit
  int number;     // the same in all parts
  int flat_head;  // the schedule's
  int first_row;
  Rows rows;
  Range heads;   // of the streamed side
  Range blocks;  // of the streamed side, visited once for each head
  int steps;     // in all; with block lists, fewer than heads times blocks
  Window window;
};

// What a stage of qk_ring holds, in a kernel that has block lists.
struct alignas(2 * sizeof(int)) ListedStep {
  int head;
  int visit;  // packed
};

// What a consumer group asks of the thread that sends its dq.
struct alignas(2 * sizeof(int)) DqMessage {
  enum Kind { send_share, count_tile, stop } kind;
  int index;  // of the block of sums, or in BwdParams::tiles_sent
};

// The fp32 terms of each streamed query, which arrive with its q and its dout.
template <class Term, int Stages, int Queries>
struct alignas(kVectorBytes) QueryTerms {
  Term at[Stages][Queries];
};

// Config is one pass of the instance's row in the catalog:
//   Element, kHeadDim, kHeadDimV, Scoring, kPass
//   kBlock                streamed rows in a step
//   kQkStages, kVStages   streamed blocks in flight
template <class Config>
struct BwdShared {
  static constexpr Pass kPass = Config::kPass;
  static constexpr bool kHoldsKeys = kPass != Pass::queries;
  static constexpr int kTileRows = kPass == Pass::wide_keys ? kGroupRows : kBwdGroups * kGroupRows;
  static constexpr int kBlock = Config::kBlock;
  static constexpr bool kHasLists = Config::Scoring::kHasBlockStates;
  static constexpr int kConsumerWarps = kBwdGroups * kGroupWarps;
  static constexpr int kDqColumns = BackwardScratch::kBlockColumns;
  static constexpr int kHandovers = 2;
  // Where all threads read a step's LSE, delta or ListedStep, each of them releases its v. That one
  // release also covers what came with qk: see BwdProducer.
  static constexpr bool kThreadsReleaseV = kHoldsKeys || kHasLists;
  static_assert(!kHoldsKeys || BackwardScratch::kPaddedRows % kBlock == 0);

  // The plain fused pass's consumers do not need all their registers. A bias comes with lists.
  static constexpr bool kHasSpareRegisters =
      kPass == Pass::fused && !kHasLists && !Config::Scoring::kHasDerivative;

  // What one thread holds of the gradients.
  static constexpr int kGradientValues = (Config::kHeadDim + Config::kHeadDimV) / 2;
  using Partials = PartialSums<kPass == Pass::wide_keys ? Config::kHeadDim / 2 : kGradientValues>;

  using Params = BwdParams<typename Config::Scoring>;
  using Lse = SavedLse<Config::Scoring::kUnits>;
  using HeldQk = SwizzledTile<kTileRows, Config::kHeadDim>;
  using HeldV = SwizzledTile<kTileRows, Config::kHeadDimV>;
  using StreamedQk = SwizzledTile<kBlock, Config::kHeadDim>;
  using StreamedV = SwizzledTile<kBlock, Config::kHeadDimV>;

  // What the warpgroups hand each other: score gradients for dq, or the weights that dk needs.
  using Handover = Either<kPass == Pass::fused || kPass == Pass::wide_keys,
                          SwizzledTile<kTileRows, kBlock>, Nothing>;
  // A group's share of dq on its way to the sums, laid out like a block of them.
  using DqShare =
      Either<kPass == Pass::fused,
             float4[kGroupWarps][kDqColumns / BackwardScratch::kGroupColumns][kWarpSize], Nothing>;

  HeldQk held_qk;
  HeldV held_v;
  StreamedQk qk[Config::kQkStages];
  StreamedV v[Config::kVStages];
  Handover handover[kHandovers];
  DqShare dq[kBwdGroups];
  QueryTerms<Lse, Config::kQkStages, kBlock> lse;
  QueryTerms<float, Config::kVStages, kBlock> delta;
  HeldTile tile;
  ListedStep listed_steps[Config::kQkStages];
  DqMessage dq_messages[kBwdGroups];

  Ring<1> tile_ring;
  Ring<1> held_ring;
  Ring<Config::kQkStages> qk_ring;
  Ring<Config::kVStages> v_ring;
  Ring<kHandovers> handover_ring;
  Ring<1> dq_rings[kBwdGroups];
  Barrier senders_stopped;

  // The streamed blocks that some held rows visit.
  static FMHAGEN_DEVICE BlockWalk<kBlock> walk(const Window& window, Range rows) {
    return kHoldsKeys ? BlockWalk<kBlock>::over_queries(window, rows)
                      : BlockWalk<kBlock>::over_keys(window, rows);
  }

  FMHAGEN_DEVICE void init() {
    constexpr int kHandoverArrivals = kPass == Pass::fused ? kConsumerWarps : kGroupThreads;
    tile_ring.init(1, kConsumerWarps * kWarpSize);
    held_ring.init(1, kConsumerWarps);
    qk_ring.init(1, kConsumerWarps);
    v_ring.init(1, kConsumerWarps * (kThreadsReleaseV ? kWarpSize : 1));
    handover_ring.init(kHandoverArrivals, kHandoverArrivals);
    if constexpr (kPass == Pass::fused) {
      for (Ring<1>& ring : dq_rings) ring.init(kGroupThreads, 1);
      senders_stopped.init(kBwdGroups);
    }
    fence_async_proxy();
  }
};

}  // namespace fmhagen::cuda::sm90
