// Prompts over a KV cache, and every long call in FP8, on the pipeline of fwd.cuh.
//
// The consumers are those of the forward kernel. Tiles come from sequence_order.cuh, and keys and
// values from prompt_loader.cuh. A tile takes all its keys, so this kernel gets only the sequences
// with enough queries to fill tiles. The others of the same call go to the split-KV kernel.
#pragma once

#include "cuda/common/as_splitkv.cuh"
#include "cuda/common/call_parts.cuh"
#include "cuda/sm90/fwd.cuh"
#include "cuda/sm90/fwd_fp8_products.cuh"
#include "cuda/sm90/prompt_loader.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
__global__ void __launch_bounds__((Config::kGroups + 1) * kGroupThreads, 1)
    prompt_kernel(const __grid_constant__ PromptParams<Config> params) {
  using Registers = RegisterSplit<Config::kGroups, /*BusyProducer=*/true>;
  using Products = Either<Config::kHasFp8Weights, FwdFp8Products<Config>, FwdProducts<Config>>;
  PromptShared<Config>& shared = fixed_shared_storage<PromptShared<Config>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < kGroupWarps) {
    Registers::become_producer();
    if (warp < shared.kLoaders) {
      PromptLoader<Config>(params, shared, warp).run();
    } else if (warp == kGroupWarps - 1 && elect_one()) {
      FwdProducer<Config>(params.fwd, shared.fwd).pick_tiles(params.order, [&](int sequence) {
        const CachedSequence cached = params.order.cached(sequence);
        return Rows{cached.entry, cached.used.begin, cached.used.size()};
      });
    }
  } else {
    Registers::become_consumer();
    FwdConsumer<Config, Products>(params.fwd, shared.fwd, warp - kGroupWarps).run();
  }
}

// Strides count in 16-bit columns.
template <class Config>
fmhagen_fwd_args as_forward(const fmhagen_fwd_splitkv_args& call) {
  const auto in_columns = [](const fmhagen_tensor& x, int values) {
    return fmhagen_tensor{x.data, x.batch_stride / values, x.seq_stride / values,
                          x.head_stride / values};
  };
  fmhagen_fwd_args args = {};
  args.shape = call.shape;
  args.scores = call.scores;
  args.q = in_columns(call.q, FwdShared<Config>::kColumnValues);
  args.k = in_columns(call.k_cache, PromptShared<Config>::kCacheColumnValues);
  args.v = in_columns(call.v_cache, PromptShared<Config>::kCacheColumnValues);
  args.out = call.out;
  args.lse = call.lse;
  args.sinks = call.sinks;
  args.fp8 = call.fp8;
  return args;
}

// Returns the rows of a box, or 0 if TMA cannot serve this cache.
template <class Config>
int encode_cache_maps(FwdParams<Config>& params, const fmhagen_cache& cache) {
  const fmhagen_shape& shape = params.args.shape;
  const int size = cache.block_table ? cache.page_size | Config::kBlockKeys : Config::kBlockKeys;
  const int rows = size & -size;
  const auto encode = [&](TileMap& map, const fmhagen_tensor& tensor, int dim) {
    return map
        .encode(tensor,
                {cache.pages, cache.page_size, shape.heads_kv,
                 dim / PromptShared<Config>::kCacheColumnValues},
                rows)
        .ok();
  };
  const bool encoded = rows >= kSwizzleRows && encode(params.k, params.args.k, shape.hdim) &&
                       encode(params.v, params.args.v, shape.hdim_v);
  return encoded ? rows : 0;
}

// Rows of no sequence are left to the split-KV kernel, which every packed call also runs.
template <class Config>
Status launch_prompts(const fmhagen_fwd_splitkv_args& args, Range rows, const DeviceScope& device) {
  const fmhagen_shape& shape = args.shape;
  const int group = shape.heads / shape.heads_kv;
  PromptParams<Config> params;
  FwdParams<Config>& fwd = params.fwd;
  fwd.args = as_forward<Config>(args);
  fwd.scoring = Config::Scoring::of(fwd.args);
  FMHAGEN_TRY(plan_tiles(fwd, HeadPacking::of(group), device));
  FMHAGEN_TRY(encode_query_maps(fwd));

  Workspace workspace(args.workspace);
  params.order = SequenceOrder::take(workspace, args, fwd.schedule, ceil_div(rows.begin, group));
  for (TileMap* map : {&fwd.q, &fwd.out}) map->reserve_copies(workspace);
  FMHAGEN_TRY(workspace.status());

  params.cache = args.cache;
  params.page_size = Divisor(greater(args.cache.page_size, 1));
  params.box_rows = encode_cache_maps(fwd, args.cache);
  FMHAGEN_TRY(run_setup({{fwd.q, fwd.out}, shape.batch, nullptr}, args.device));
  FMHAGEN_TRY(
      launch<sequence_order_kernel>({1, SequenceOrder::kRunSequences}, args.device, params.order));
  const Grid grid = {fwd.schedule.blocks(), (Config::kGroups + 1) * kGroupThreads,
                     sizeof(PromptShared<Config>)};
  return launch<prompt_kernel<Config>>(grid, args.device, params);
}

// A call of up to `short_rows` rows would go to `split_kv`, so such a sequence does too.
template <class Config>
Status run_prompts(const fmhagen_fwd_splitkv_args& args, PartEntry split_kv, int short_rows) {
  constexpr int kTileRows = FwdShared<Config>::kTileRows;
  static_assert(sizeof(PromptShared<Config>) <= kSharedMemoryLimit);
  const fmhagen_shape& shape = args.shape;
  const bool has_whole_keys =
      has_whole_fp8_vectors(args.k_cache) && has_whole_fp8_vectors(args.v_cache);
  if ((Config::kHasFp8Keys && !has_whole_keys) ||
      (Config::kIsFp8 && !has_whole_fp8_vectors(args.q))) {
    return split_kv(args, kAnyRows);
  }
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());
  const int group = shape.heads / shape.heads_kv;
  const HeadPacking packing = HeadPacking::of(group);

  // The split-KV kernel is half as fast, but keeps every multiprocessor busy. With `split_size` the
  // choice may not depend on the batch. In a packed one, the others are taken to be decodes.
  const int64_t queries = shape.cu_seqlens_q
                              ? greater(shape.total_q - shape.batch + 1, shape.seqlen_q)
                              : int64_t{shape.batch} * shape.seqlen_q;
  const bool leaves_half_idle = 2 * queries * shape.heads < device.multiprocessors() * kTileRows;
  if (args.split_size == 0 && (args.num_splits ? args.num_splits > 1 : leaves_half_idle)) {
    return split_kv(args, kAnyRows);
  }
  const int64_t half_a_tile =
      int64_t{packing.query(kTileRows / 2)} * group;  // in rows of a KV head
  const int first = 1 + static_cast<int>(clamp<int64_t>(half_a_tile, short_rows, INT32_MAX / 2));
  const auto prompts = [&](const fmhagen_fwd_splitkv_args& call, Range rows) {
    return launch_prompts<Config>(call, rows, device);
  };
  return run_parts(args, Part{{first, kAnyRows.end}, prompts}, Part{{0, first}, split_kv});
}

}  // namespace fmhagen::cuda::sm90
