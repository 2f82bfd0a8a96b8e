// MLA decoding on Hopper: split-KV over a latent cache whose first 512 channels are also the
// values.
//
// A thread block takes 64 rows. One warpgroup computes q.k and the softmax for each block of 64
// keys, and writes the weights over that block's rope channels, which are no longer needed. Two
// more warpgroups hold 256 output columns each, and multiply those weights by the same block's
// values.
//
// mla_shared.cuh has the shared memory and the barrier protocol. `Keys` says which keys a split
// has, how they are loaded and which are hidden: see mla_paged.cuh and mla_sparse.cuh.
#pragma once

#include "cuda/common/uncovered.cuh"
#include "cuda/sm90/mla_scores.cuh"
#include "cuda/sm90/mla_values.cuh"

namespace fmhagen::cuda::sm90 {

// Together they are the 3 x 168 that the block starts with.
constexpr int kScoreRegisters = 184;
constexpr int kValueRegisters = 160;

constexpr SplitKernelTraits kMlaTraits = {kGroupRows, kMlaBlockKeys, /*entry_steps=*/2,
                                          /*resident_blocks=*/1};

template <class T, class Keys>
static __global__ void __launch_bounds__(kMlaThreads, 1)
    mla_kernel(const __grid_constant__ typename Keys::Params params) {
  const SplitPlan& plan = params.plan;
  MlaShared& shared = fixed_shared_storage<MlaShared>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.init(Keys::kFillArrivals);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  shared.schedule.find_share(plan);
  if (warp == 0) clear_uncovered_output(plan.args.shape, plan.args.out, plan.args.lse);

  PipelinePosition position;
  if (warp < kGroupWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kScoreRegisters));
    shared.schedule.for_each_split(
        plan, [&](const Split& split) { MlaScores<T, Keys>(params, shared, split).run(position); });
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kValueRegisters));
    shared.schedule.for_each_split(plan, [&](const Split& split) {
      MlaValues<T, Keys>(params, shared, split, warp - kGroupWarps).run(position);
    });
    wait_stores_read();
  }
}

template <class T, class Keys>
static Status launch_mla(const typename Keys::Params& params, Combine combine) {
  static_assert(sizeof(MlaShared) <= kSharedMemoryLimit);
  const Grid grid = {params.plan.blocks(), kMlaThreads, sizeof(MlaShared)};
  FMHAGEN_TRY((launch<mla_kernel<T, Keys>>(grid, params.plan.args.device, params)));
  return combine(params.plan);
}

}  // namespace fmhagen::cuda::sm90
