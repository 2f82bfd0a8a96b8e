// The MLA kernel's Keys for decoding: a sequence's cache, which TMA brings 8 slots at a time.
//
// The score group loads a split's early blocks, while the value groups are still writing the split
// before. The first value warp loads the rest.
#pragma once

#include "cuda/common/tma.cuh"
#include "cuda/common/window_mask.cuh"
#include "cuda/sm90/mla.cuh"

namespace fmhagen::cuda::sm90 {

class PagedKeys {
 public:
  static constexpr int kChannels = kLatentDim + kRopeDim;
  static constexpr int kFillArrivals = 1;

  struct Params {
    TileMap cache;  // its heads are a page's slots, and its rows the panels of a slot
    SplitPlan plan;
  };

  FMHAGEN_DEVICE PagedKeys(const Params& params, MlaShared& shared, const Split& split)
      : params_(params), shared_(shared), sequence_(split.sequence) {
    const Range keys = chunk_keys(params.plan, split);
    end_ = warp_uniform(keys.end);
    blocks = mla_blocks(keys.begin, end_);
  }

  Range blocks;

  FMHAGEN_DEVICE void start_scores(PipelinePosition position, int warp) {
    if (warp > 0) return;
    load_early_blocks(*this, position);
  }

  FMHAGEN_DEVICE void set_row(int r, int row) {
    const int query = params_.plan.group.quotient(row);
    visible_[r] = {0, lesser(sequence_.window.keys_of(query).end, end_)};
  }

  static FMHAGEN_DEVICE void acquire_copies() {}

  FMHAGEN_DEVICE void mask(Fragment<kMlaBlockKeys>& scores, const MlaStage&, int block) const {
    mask_scores(scores, visible_, block * kMlaBlockKeys);
  }

  static FMHAGEN_DEVICE RowTotals totals(const OnlineSoftmax<>& softmax, int /* first_row */) {
    return softmax.finish();
  }

  // The last box may bring slots past the end, and a weight of 0 does not cancel a NaN.
  FMHAGEN_DEVICE void clear_unused_slots(LatentTile& tile) const {
    constexpr int kRowVectors = kLatentDim / kVectorElements;
    const unsigned end = end_;
    uint8_t* box = tile.boxes[end % kMlaBlockKeys / Box::kRows].bytes;
    const unsigned column = threadIdx.x % kRowVectors * kVectorElements;
    const unsigned offset =
        column / kPanelColumns * Box::kPanelBytes + column % kPanelColumns * kElementBytes;
#pragma unroll 1
    for (unsigned key = end + threadIdx.x / kRowVectors; key < round_up<unsigned>(end, Box::kRows);
         key += kGroupThreads / kRowVectors) {
      *reinterpret_cast<uint4*>(box + key % Box::kRows * kPanelRowBytes + offset) = {};
    }
    fence_async_proxy();
  }

  static FMHAGEN_DEVICE void start_values(PipelinePosition) {}
  static FMHAGEN_DEVICE bool refills(int value_warp) { return value_warp == 0; }

  // Each lane finds one box of the block. Past the last key it lies outside the cache, which TMA
  // reads as zeros.
  FMHAGEN_DEVICE void locate(int block) {
    const int key = block * kMlaBlockKeys + lane_index() * Box::kRows;
    slot_ = has_box() && key < end_ ? sequence_.slot(params_.plan, key) : Slot{-1, 0};
  }

  FMHAGEN_DEVICE void load(PipelinePosition position, int /* block */) const {
    MlaStage& stage = shared_.stages[position.stage()];
    stage.freed.wait(position.parity() ^ 1);
    if (lane_index() == 0) stage.filled.arrive_expecting(sizeof(LatentTile));
    __syncwarp();
    if (has_box()) {
      const uint32_t destination = shared_.tiles[position.stage()].boxes[lane_index()].origin(0, 0);
      params_.cache.load_box(destination, {slot_.row, 0, slot_.page}, 0, stage.filled);
    }
    __syncwarp();
  }

  static FMHAGEN_DEVICE void finish_load(PipelinePosition) {}
  static FMHAGEN_DEVICE void prefetch_next_split(int /* row */) {}

 private:
  using Box = LatentTile::Box;

  static FMHAGEN_DEVICE bool has_box() { return lane_index() < LatentTile::kBoxes; }

  const Params& params_;
  MlaShared& shared_;
  const SplitSequence& sequence_;
  int end_;
  Slot slot_;
  Range visible_[kThreadRows];
};

// There is one KV head, and pages hold a multiple of 8 keys.
template <class T>
static Status run_mla(const fmhagen_fwd_splitkv_args& args, Combine combine) {
  const fmhagen_cache& cache = args.cache;
  FMHAGEN_TRY(
      require(!cache.block_table || !cache.leftpad, "a paged MLA cache has no left padding"));
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());
  PagedKeys::Params params;
  using Box = LatentTile::Box;
  const fmhagen_tensor& slots = args.k_cache;
  FMHAGEN_TRY(params.cache.encode(
      {slots.data, slots.batch_stride, kPanelColumns, slots.seq_stride},
      {greater(cache.pages, 1), Box::kPanels, greater(cache.page_size, 1), kPanelColumns},
      Box::kPanels * Box::kRows, Box::kRows));
  const auto run = [&](const fmhagen_fwd_splitkv_args& call, Range rows) {
    FMHAGEN_TRY(params.plan.make(call, rows, kMlaTraits, device.multiprocessors()));
    return launch_mla<T, PagedKeys>(params, combine);
  };
  return run_batch_invariant(args, kAnyRows, {}, run);
}

}  // namespace fmhagen::cuda::sm90
