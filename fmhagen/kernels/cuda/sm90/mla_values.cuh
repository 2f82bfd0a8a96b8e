// A value warpgroup of the MLA kernel: p.v for half of the output's columns. These groups
// also refill each stage that they have finished with.
#pragma once

#include "cuda/common/store_rows.cuh"
#include "cuda/sm90/mla_shared.cuh"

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
    keys_.start_values(position);
    out_.fill(0.0f);
#pragma unroll 1
    for (int block = keys_.blocks.begin;; ++block, ++position.count) {
      const bool refills = keys_.refills(warp_) && block + kMlaStages < keys_.blocks.end;
      typename Keys::Place next = {};
      if (refills) next = keys_.locate(block + kMlaStages);

      MlaStage& stage = shared_.stages[position.stage()];
      stage.filled.wait(position.parity());
      stage.weights_ready.wait(position.parity());
      start_product(shared_.tiles[position.stage()], stage.correction[quad()]);
      if (block + kMlaStages - 1 < keys_.blocks.end) keys_.finish_load(position + (kMlaStages - 1));
      wait_products<0>(out_);
      if (block == keys_.blocks.end - 1) break;
      stage.freed.arrive();
      if (refills) keys_.load(position + kMlaStages, block + kMlaStages, next);
    }
    const RowTotals totals = shared_.totals[quad()];
    shared_.stages[position.stage()].freed.arrive();
    ++position.count;
    out_.scale_rows(totals.out_scale);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (first_column() + thread_column() == 0 && own_row(r) < split_.sequence.rows) {
        *split_.lse(params_.plan, 0, own_row(r)) = totals.lse[r];
      }
    }
    split_.slot == Split::kWhole ? write_whole() : write_partial();
  }

 private:
  static constexpr int kColumns = kLatentDim / kValueGroups;

  static FMHAGEN_DEVICE int quad() {
    return unsigned(opaque(threadIdx.x)) % kGroupThreads / kQuadLanes;
  }

  FMHAGEN_DEVICE int first_column() const { return warp_ / kGroupWarps * kColumns; }

  FMHAGEN_DEVICE int own_row(int r) const {
    return split_.rows(params_.plan, SplitBlock::of(params_.plan).tile).begin +
           warp_ % kGroupWarps * kFragmentRows + thread_row() + r * kRowGap;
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

  // Rows of different heads are not evenly spaced, so each lane names the one that it writes.
  FMHAGEN_DEVICE void write_whole() const {
    const int row = own_row(lane_index() % kThreadRows);
    store_rows(split_.whole_out<T>(params_.plan, 0, row) + first_column(), 0,
               row < split_.sequence.rows ? kFragmentRows : 0, kColumns, out_);
  }

  FMHAGEN_DEVICE void write_partial() const {
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (own_row(r) >= split_.sequence.rows) continue;
      float* row =
          split_.partial_out(params_.plan, 0, own_row(r)) + first_column() + thread_column();
#pragma unroll
      for (int i = 0; i < out_.kSize; i += 2) {
        if (out_.row_of(i) != r) continue;
        *reinterpret_cast<float2*>(row + out_.column_of(i)) = {out_.at[i], out_.at[i + 1]};
      }
    }
  }

  const typename Keys::Params& params_;
  MlaShared& shared_;
  const Split& split_;
  const Keys keys_;
  const int warp_;
  Fragment<kColumns> out_;
};

}  // namespace fmhagen::cuda::sm90
