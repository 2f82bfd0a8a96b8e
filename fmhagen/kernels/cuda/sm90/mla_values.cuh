// A value warpgroup of the MLA kernel: p.v for half of the output's columns. These groups
// also refill each stage that they have finished with.
#pragma once

#include "cuda/sm90/mla_output.cuh"

namespace fmhagen::cuda::sm90 {

template <class T, class Keys>
class MlaValues {
 public:
  // `warp` counts the value groups' warps.
  FMHAGEN_DEVICE MlaValues(const typename Keys::Params& params, MlaShared& shared,
                           const Split& split, int warp)
      : params_(params),
        shared_(shared),
        split_(split),
        keys_(params, shared, split),
        warp_(warp) {}

  FMHAGEN_DEVICE void run(PipelinePosition& position) {
    fill_stages(position);
    out_.fill(0.0f);
#pragma unroll 1
    for (int block = keys_.blocks.begin;; ++block, ++position.count) {
      const bool refills = keys_.refills(warp_) && block + kMlaStages < keys_.blocks.end;
      MlaStage& stage = shared_.stages[position.stage()];
      stage.filled.wait(position.parity());
      stage.weights_ready.wait(position.parity());
      start_product(shared_.tiles[position.stage()], stage.correction[quad()]);
      if (block + kEarlyBlocks < keys_.blocks.end) keys_.finish_load(position + kEarlyBlocks);
      if (refills) keys_.locate(block + kMlaStages);
      if (block + kEarlyBlocks == keys_.blocks.end) keys_.prefetch_next_split(tile_row());
      wait_products<0>(out_);
      if (block == keys_.blocks.end - 1) break;
      stage.freed.arrive();
      if (refills) keys_.load(position + kMlaStages, block + kMlaStages);
    }
    write(shared_.tiles[position.stage()]);
    ++position.count;
  }

 private:
  static constexpr int kColumns = kLatentDim / kValueGroups;

  static FMHAGEN_DEVICE int quad() {
    return unsigned(opaque(threadIdx.x)) % kGroupThreads / kQuadLanes;
  }

  FMHAGEN_DEVICE int first_column() const { return warp_ / kGroupWarps * kColumns; }

  // The first row of the tile, and that of this warp.
  FMHAGEN_DEVICE int tile_row() const {
    return split_.rows(params_.plan, SplitBlock::of(params_.plan).tile).begin;
  }
  FMHAGEN_DEVICE int first_row() const { return tile_row() + warp_ % kGroupWarps * kFragmentRows; }

  // Leaves the last of these loads for the first p.v to finish, as it does all later ones.
  FMHAGEN_DEVICE void fill_stages(PipelinePosition position) {
    keys_.start_values(position);
    const int block = keys_.blocks.begin + kEarlyBlocks;
    const bool loads = keys_.refills(warp_) && block < keys_.blocks.end;
    if (loads) keys_.locate(block);
#pragma unroll 1
    for (int i = 0; i < lesser(keys_.blocks.size(), kEarlyBlocks); ++i) {
      keys_.finish_load(position + i);
    }
    if (position.count > 0) {
      wait_stores_read();
      shared_.stages[position.previous().stage()].freed.arrive();
    }
    if (loads) keys_.load(position + kEarlyBlocks, block);
  }

  FMHAGEN_DEVICE void start_product(const LatentTile& tile, float2 correction) {
    if (__any_sync(kWholeWarp, correction.x != 1.0f || correction.y != 1.0f)) {
      out_.scale_rows({correction.x, correction.y});
    }
    begin_products(out_);
#pragma unroll
    for (int step = 0; step < kMlaBlockKeys / kMmaDepth; ++step) {
      Wgmma<kColumns>::run<T, false, true>(out_, tile.operand<false>(kLatentDim, step),
                                           tile.operand<true>(first_column(), step), true);
    }
    commit_products();
  }

  // Each warp takes one box of the spent tile as its buffer.
  FMHAGEN_DEVICE void write(LatentTile& spent) {
    const RowTotals totals = shared_.totals[quad()];
    totals_read_barrier().arrive();
    out_.scale_rows(totals.out_scale);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = first_row() + thread_row() + r * kRowGap;
      if (first_column() + thread_column() == 0 && row < split_.sequence.rows) {
        *split_.lse(params_.plan, 0, row) = totals.lse[r];
      }
    }
    value_groups_barrier().sync();
    const MlaOutput<T, kColumns> output = {params_.plan, split_, first_row(), first_column(),
                                           spent.boxes[warp_]};
    if (split_.slot == Split::kWhole) {
      output.write_whole(out_);
    } else {
      output.write_partial(out_);
    }
  }

  const typename Keys::Params& params_;
  MlaShared& shared_;
  const Split& split_;
  Keys keys_;
  const int warp_;
  Fragment<kColumns> out_;
};

}  // namespace fmhagen::cuda::sm90
