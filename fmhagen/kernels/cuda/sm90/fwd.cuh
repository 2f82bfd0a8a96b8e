// Attention forward on Hopper: FlashAttention-3's warp-specialised design, as a persistent kernel.
//
// A tile is 64 query rows for each of two to four consumer warpgroups. The producer warpgroup picks
// tiles, and streams their key blocks through shared memory by TMA, from the last block to the
// first. For each block a consumer computes q.k with wgmma, does the online softmax in registers,
// and adds p.v to its output. It issues one block's p.v together with the next block's q.k.
//
// fwd_shared.cuh has the shared memory and the barrier protocol.
#pragma once

#include "cuda/common/setup.cuh"
#include "cuda/common/uncovered.cuh"
#include "cuda/sm90/fwd_consumer.cuh"
#include "cuda/sm90/fwd_producer.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
__global__ void __launch_bounds__((Config::kGroups + 1) * kGroupThreads, 1)
    fwd_kernel(const __grid_constant__ FwdParams<Config> params) {
  using Registers = RegisterSplit<Config::kGroups>;
  FwdShared<Config>& shared = fixed_shared_storage<FwdShared<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kGroupWarps) {
    Registers::become_producer();
    if (warp == 0) {
      if (elect_one()) FwdProducer<Config>(params, shared).load_stages();
    } else if (warp == 1) {
      const auto keys_of = [&](int sequence) { return key_rows(params.args.shape, sequence); };
      if (elect_one()) FwdProducer<Config>(params, shared).pick_tiles(params.schedule, keys_of);
    } else if (warp == 2) {
      clear_uncovered_output(params.args.shape, params.args.out, params.args.lse);
    }
  } else {
    Registers::become_consumer();
    FwdConsumer<Config>(params, shared, warp - kGroupWarps).run();
  }
}

// Needs the parameters' args and lists.
template <class Config>
Status plan_tiles(FwdParams<Config>& params, HeadPacking packing, const DeviceScope& device) {
  const fmhagen_shape& shape = params.args.shape;
  const int64_t kv_bytes = int64_t{shape.seqlen_k} * (shape.hdim + shape.hdim_v) * kElementBytes /
                           FwdShared<Config>::kColumnValues;
  params.packing = packing;
  params.schedule = Schedule::of_queries(shape, shape.heads / packing.heads(),
                                         packing.query(FwdShared<Config>::kTileRows));
  return params.schedule.plan(params.args.scores, params.lists.exist(),
                              kv_bytes * packing.heads() / (shape.heads / shape.heads_kv), device);
}

template <class Config>
Status encode_query_maps(FwdParams<Config>& params) {
  const fmhagen_fwd_args& args = params.args;
  const fmhagen_shape& shape = args.shape;
  const int heads = params.packing.heads();
  FMHAGEN_TRY(params.q.encode(args.q,
                              query_extent(shape, shape.hdim / FwdShared<Config>::kColumnValues),
                              kGroupRows, heads));
  if (!Config::kStagedOutput) return {};
  return params.out.encode(args.out, query_extent(shape, shape.hdim_v), kFragmentRows, heads);
}

template <class Config>
Status launch_fwd(const fmhagen_fwd_args& args) {
  using Shared = FwdShared<Config>;
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);
  const fmhagen_shape& shape = args.shape;
  FMHAGEN_TRY(Config::Scoring::Mods::check(args.mods));
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());

  FwdParams<Config> params;
  params.args = args;
  params.scoring = Config::Scoring::of(args);
  const int group = shape.heads / shape.heads_kv;
  Workspace workspace(args.workspace);
  BlockLists lists = params.lists =
      BlockLists::take(workspace, args.block_states, shape, BlockLists::Holding::queries);
  // Dropout needs all of a warp's rows to be of one head, and a tile has one list of blocks.
  const bool may_pack = args.dropout.p == 0 && !lists.differ_by_head() && !lists.differ_by_row();
  FMHAGEN_TRY(plan_tiles(params, HeadPacking::of(may_pack ? group : 1), device));
  Schedule& schedule = params.schedule;
  if (schedule.blocks() == 0) return {};
  FMHAGEN_TRY(encode_query_maps(params));
  FMHAGEN_TRY(params.k.encode(args.k, key_extent(shape, shape.hdim), Config::kBlockKeys));
  FMHAGEN_TRY(params.v.encode(args.v, key_extent(shape, shape.hdim_v), Config::kBlockKeys));

  int* counter = schedule.needs_counter() ? workspace.take<int>(1) : nullptr;
  schedule.use_counter(counter);
  for (TileMap* map : {&params.q, &params.k, &params.v, &params.out})
    map->reserve_copies(workspace);
  FMHAGEN_TRY(workspace.status());

  Setup setup = {{params.q, params.k, params.v, params.out}, shape.batch, nullptr};
  (Shared::kHasLists && lists.exist() ? lists.counter : setup.counter) = counter;
  if constexpr (Shared::kHasLists)
    FMHAGEN_TRY(write_lists<typename Config::Scoring>(lists, args.device));
  FMHAGEN_TRY(run_setup(setup, args.device));
  const Grid grid = {schedule.blocks(), (Config::kGroups + 1) * kGroupThreads, sizeof(Shared)};
  return launch<fwd_kernel<Config>>(grid, args.device, params);
}

// An output that is wider than a thread's registers is made in slices, each with its own q.k.
template <class Config>
Status run_fwd(fmhagen_fwd_args args) {
  for (int left = args.shape.hdim_v;; left -= Config::kHeadDimV) {
    args.shape.hdim_v = lesser(left, int{Config::kHeadDimV});
    FMHAGEN_TRY(launch_fwd<Config>(args));
    if (left <= Config::kHeadDimV) return {};
    for (fmhagen_tensor* tensor : {&args.v, &args.out}) {
      if (tensor->data)
        tensor->data = static_cast<typename Config::Element*>(tensor->data) + Config::kHeadDimV;
    }
  }
}

}  // namespace fmhagen::cuda::sm90
