// Attention backward on Hopper: persistent and warp-specialised, with two consumer warpgroups.
//
// A block holds a tile of keys and streams blocks of queries past it. For each it recomputes the
// weights, transposed, and the gradient of the scores, and adds to dk and dv in registers. The
// fused pass also adds its share of dq to fp32 sums in global memory. Otherwise a second kernel
// holds queries and streams keys to get dq, which needs no atomics and so is deterministic.
//
// bwd_shared.cuh has the shared memory and the barrier protocol, and bwd_dq_sums.cuh what happens
// to the sums.
#pragma once

#include "cuda/common/bwd_row_sums.cuh"
#include "cuda/common/setup.cuh"
#include "cuda/sm90/bwd_dq_sums.cuh"
#include "cuda/sm90/bwd_passes.cuh"
#include "cuda/sm90/bwd_producer.cuh"

namespace fmhagen::cuda::sm90 {

constexpr int kBwdThreads = (kBwdGroups + 1) * kGroupThreads;

// The first group's warps: the producer, a sender for each consumer group, and one that writes dq.
template <class Config>
FMHAGEN_DEVICE void assist(const BwdParams<typename Config::Scoring>& params,
                           BwdShared<Config>& shared, int warp) {
  if (warp == 0) {
    if (elect_one()) BwdProducer<Config>(params, shared).run();
  } else if constexpr (Config::kPass == Pass::fused) {
    if (!params.scratch.sums_dq()) return;
    if (warp > kBwdGroups) return EarlyDqWriter<Config>(params, shared).run();
    if (elect_one()) send_dq<Config>(params, shared, warp - 1);
  }
}

template <class Config>
__global__ void __launch_bounds__(kBwdThreads, 1)
    bwd_kernel(const __grid_constant__ BwdParams<typename Config::Scoring> params) {
  using Registers =
      RegisterSplit<kBwdGroups, /*BusyProducer=*/BwdShared<Config>::kHasSpareRegisters>;
  BwdShared<Config>& shared = fixed_shared_storage<BwdShared<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kGroupWarps) {
    Registers::become_producer();
    assist<Config>(params, shared, warp);
  } else {
    Registers::become_consumer();
    consume_bwd<Config>(params, shared, warp - kGroupWarps);
  }
}

inline int64_t streamed_row_bytes(const fmhagen_shape& shape, int dq_columns) {
  return (shape.hdim + shape.hdim_v) * kElementBytes + dq_columns * sizeof(float);
}

// Completes `params` for one pass.
template <class Config>
Status plan_pass(BwdParams<typename Config::Scoring>& params, int* counter, Workspace& workspace,
                 const DeviceScope& device) {
  using Shared = BwdShared<Config>;
  constexpr bool kHoldsKeys = Shared::kHoldsKeys;
  const fmhagen_bwd_args& args = params.args;
  const fmhagen_shape& shape = args.shape;

  SideMaps& queries = kHoldsKeys ? params.streamed : params.held;
  SideMaps& keys = kHoldsKeys ? params.held : params.streamed;
  const int query_box = kHoldsKeys ? Config::kBlock : Shared::kTileRows;
  const int key_box = kHoldsKeys ? Shared::kTileRows : Config::kBlock;
  FMHAGEN_TRY(queries.qk.encode(args.q, query_extent(shape, shape.hdim), query_box));
  FMHAGEN_TRY(queries.v.encode(args.dout, query_extent(shape, shape.hdim_v), query_box));
  FMHAGEN_TRY(keys.qk.encode(args.k, key_extent(shape, shape.hdim), key_box));
  FMHAGEN_TRY(keys.v.encode(args.v, key_extent(shape, shape.hdim_v), key_box));
  queries.reserve_copies(workspace);
  keys.reserve_copies(workspace);
  params.lists =
      BlockLists::take(workspace, args.block_states, shape,
                       kHoldsKeys ? BlockLists::Holding::keys : BlockLists::Holding::queries);

  const HeadSplit split = params.split;
  const int64_t row_bytes = streamed_row_bytes(shape, params.scratch.dq_columns);
  const int64_t streamed_rows = kHoldsKeys ? int64_t{shape.seqlen_q} * split.group / split.parts
                                           : shape.seqlen_k / split.group;
  params.schedule = kHoldsKeys
                        ? Schedule::of_keys(shape, shape.heads_kv * split.parts, Shared::kTileRows)
                        : Schedule::of_queries(shape, shape.heads, Shared::kTileRows);
  params.schedule.use_counter(counter);
  return params.schedule.plan(args.scores, params.lists.exist(), row_bytes * streamed_rows, device);
}

template <class Config>
Status start_pass(const BwdParams<typename Config::Scoring>& params) {
  static_assert(sizeof(BwdShared<Config>) <= kSharedMemoryLimit);
  const SideMaps &held = params.held, &streamed = params.streamed;
  const Setup setup = {
      {held.qk, held.v, streamed.qk, streamed.v}, params.args.shape.batch, nullptr};
  FMHAGEN_TRY(write_lists<typename Config::Scoring>(params.lists, params.args.device));
  FMHAGEN_TRY(run_setup(setup, params.args.device));
  const Grid grid = {params.schedule.blocks(), kBwdThreads, sizeof(BwdShared<Config>)};
  return launch<bwd_kernel<Config>>(grid, params.args.device, params);
}

// With GQA, decides over how many blocks a KV head's query heads are split. Their partial dk and dv
// go through memory, so there is a split only if a tenth of the GPU would otherwise idle. Causal
// tiles are half as long on average, so twice as many are needed. Blocks with causal tiles are also
// on different heads at any time, so the fused pass needs all the heads of a part to fit in L2.
inline HeadSplit split_heads(const fmhagen_bwd_args& args, int64_t tiles, bool fused,
                             const DeviceScope& device) {
  const fmhagen_shape& shape = args.shape;
  const int group = shape.heads / shape.heads_kv;
  const bool causal = args.scores.window_right >= 0;
  const int enough = device.multiprocessors() * 9 / 10 * (causal ? 2 : 1);
  const HeadSplit busy = HeadSplit::of(group, tiles, enough);
  if (!fused || !causal || args.scores.window_left >= 0) return busy;
  const int64_t head_bytes = streamed_row_bytes(shape, shape.hdim) * greater(shape.seqlen_q, 1);
  const int fitting = clamp<int64_t>(Schedule::kUsableL2Bytes / head_bytes, 1, group);
  const HeadSplit cached = HeadSplit::with_at_most(group, fitting);
  return cached.parts > busy.parts ? cached : busy;
}

// `Queries` is Nothing where `Keys` is the fused pass.
template <class Keys, class Queries>
Status run_bwd(const fmhagen_bwd_args& args, PrepareBackward prepare, FinishBackward finish) {
  using Shared = BwdShared<Keys>;
  using Scoring = typename Keys::Scoring;
  constexpr bool kFused = Keys::kPass == Pass::fused;
  enum Counter { kKeysCounter, kQueriesCounter, kPartialCounters };
  FMHAGEN_TRY(Scoring::Mods::check(args.mods));
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());

  BwdParams<Scoring> keys;
  keys.args = args;
  keys.scoring = Scoring::of(args);
  const int64_t tiles =
      Schedule::of_keys(args.shape, args.shape.heads_kv, Shared::kTileRows).tiles();
  keys.split = split_heads(args, tiles, kFused, device);
  const int64_t teams = keys.split.parts > 1 ? tiles * Shared::kConsumerWarps : 0;
  Workspace workspace(args.workspace);
  const bool sums_dq = kFused && args.shape.seqlen_k > Shared::kTileRows;
  const int64_t flat_heads =
      sums_dq ? int64_t{args.shape.batch} * args.shape.heads_kv * keys.split.parts : 0;
  keys.scratch = BackwardScratch::take<Scoring::kUnits>(
      workspace, args.shape, sums_dq ? Keys::kHeadDim : 0, kPartialCounters + teams + flat_heads,
      DqStart::stored);
  keys.partial_sums = workspace.take<float>(teams * keys.split.parts * Shared::Partials::kFloats);
  keys.partial_counters = keys.scratch.counters + kPartialCounters;
  keys.tiles_sent = keys.partial_counters + teams;
  BwdParams<Scoring> queries = keys;
  queries.split.parts = 1;
  FMHAGEN_TRY(plan_pass<Keys>(keys, keys.scratch.counters + kKeysCounter, workspace, device));
  if constexpr (!kFused) {
    FMHAGEN_TRY(
        plan_pass<Queries>(queries, keys.scratch.counters + kQueriesCounter, workspace, device));
  }
  FMHAGEN_TRY(workspace.status());

  FMHAGEN_TRY(prepare(args, keys.scratch, recompute_row_sums<typename Keys::Element, Scoring>));
  FMHAGEN_TRY(start_pass<Keys>(keys));
  if constexpr (kFused) {
    return finish(args, keys.scratch);
  } else {
    return start_pass<Queries>(queries);
  }
}

}  // namespace fmhagen::cuda::sm90
