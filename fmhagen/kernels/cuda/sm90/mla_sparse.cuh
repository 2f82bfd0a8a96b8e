// The MLA kernel's Keys for sparse MLA: each query is a sequence, and its keys are gathered by
// their indices with cp.async. A skipped key becomes a row of zeros with a score of -inf.
//
// Each of the 8 value warps gathers 8 keys of every block. Those in an FP8 layout land as in
// fp8_tile.cuh, and are widened while the tensor cores work on earlier blocks.
#pragma once

#include "common/sparse_cache.h"
#include "cuda/common/fp8_tile.cuh"
#include "cuda/common/max_scores.cuh"
#include "cuda/sm90/mla.cuh"

namespace fmhagen::cuda::sm90 {

FMHAGEN_DEVICE void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

template <class T, int Channels, int32_t Layout>
class GatheredKeys {
  using Box = LatentTile::Box;
  static constexpr bool kIsPlain = Layout == FMHAGEN_SPARSE_LAYOUT_PLAIN;
  static_assert(kIsPlain || kIsBf16<T>, "an FP8 layout's bf16 channels are copied as they are");
  static_assert(LatentTile::kBoxes == kValueGroups * kGroupWarps);

 public:
  static constexpr int kChannels = Channels;
  // Plain copies arrive by themselves, so each warp arrives once more for its byte of `present`.
  static constexpr int kFillArrivals = LatentTile::kBoxes * (kWarpSize + kIsPlain);

  struct Params {
    SplitPlan plan;
    fmhagen_mla_sparse_args sparse;
  };

  FMHAGEN_DEVICE GatheredKeys(const Params& params, MlaShared& shared, const Split& split)
      : args_(params.sparse), shared_(shared), split_(split), keys_(params.sparse, split.index) {
    const Range keys = chunk_keys(params.plan, split);
    blocks = mla_blocks(keys.begin, warp_uniform(keys.end));
  }

  Range blocks;

  static FMHAGEN_DEVICE void start_scores(PipelinePosition, int /* warp */) {}
  static FMHAGEN_DEVICE void set_row(int, int) {}

  // No thread was there to fence the copies that arrived by themselves.
  static FMHAGEN_DEVICE void acquire_copies() {
    if (kIsPlain) fence_async_proxy();
  }

  // Also notes the largest scores, which are a result. The softmax's row max may lag behind them.
  FMHAGEN_DEVICE void mask(Fragment<kMlaBlockKeys>& scores, const MlaStage& stage, int) {
    const uint64_t present = *reinterpret_cast<const uint64_t*>(stage.present);
    if (present != ~uint64_t{0}) {
      const uint64_t own = present >> thread_column();
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if (!(own >> scores.column_of(i) & 1)) scores.at[i] = -kInfinity;
      }
    }
    const auto peaks = OnlineSoftmax<>::peaks_of(scores);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) peaks_[r] = fmaxf(peaks_[r], peaks.at[r]);
  }

  // A row is a head. Where there are several splits, the combine kernel adds the sinks.
  FMHAGEN_DEVICE RowTotals totals(const OnlineSoftmax<>& softmax, int first_row) const {
    int heads[kThreadRows];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int head = first_row + r * kRowGap;
      offer_max_score(args_, split_.index, head, quad_max(peaks_[r]) * args_.scale);
      heads[r] = lesser(head, args_.shape.heads - 1);
    }
    return softmax.finish(split_.slot == Split::kWhole ? args_.sinks : nullptr, heads);
  }

  static FMHAGEN_DEVICE void clear_unused_slots(LatentTile&) {}

  FMHAGEN_DEVICE void start_values(PipelinePosition position) {
    next_index_ = keys_.given_index(own_key(blocks.begin));
    load_early_blocks(*this, position);
  }

  static FMHAGEN_DEVICE bool refills(int /* value_warp */) { return true; }

  // Finding a token takes longer than copying it, so a warp finds those of several blocks at once.
  FMHAGEN_DEVICE void locate(int block) {
    if ((block - blocks.begin) % kLocatedBlocks != 0) return;
    token_ = keys_.token(own_key(block), next_index_, Layout);
    next_index_ = keys_.given_index(own_key(block + kLocatedBlocks));
  }

  FMHAGEN_DEVICE void load(PipelinePosition position, int block) const {
    MlaStage& stage = shared_.stages[position.stage()];
    const unsigned first_lane = unsigned(block - blocks.begin) % kLocatedBlocks * Box::kRows;
    const uint8_t present = __ballot_sync(kWholeWarp, token_.row != nullptr) >> first_lane;
    stage.freed.wait(position.parity() ^ 1);
    copy(own_box(position), first_lane);
    if (kIsPlain) stage.filled.arrive_after_copies();
    if (lane_index() == 0) {
      stage.present[box_index()] = present;
      if (kIsPlain) stage.filled.arrive();
    }
    __syncwarp();
  }

  // A split is short here, so that its start would show if that had to wait for device memory.
  // This brings the next query's heads from `first_head` on into L2, and its first indices.
  FMHAGEN_DEVICE void prefetch_next_split(int first_head) const {
    constexpr int kHeadThreads = kValueGroups * kGroupThreads / kGroupRows;
    const int query = split_.index + 1;
    if (query >= args_.shape.batch) return;
    const unsigned thread = value_thread();
    const int head = lesser<int>(first_head + thread / kHeadThreads, args_.shape.heads - 1);
    const T* q = query_rows(args_.shape, query).template in<T>(args_.q, head);
#pragma unroll
    for (int first = 0; first < Channels; first += kHeadThreads * kPanelColumns) {
      const int column = first + thread % kHeadThreads * kPanelColumns;
      if (column < Channels) prefetch_line(q + column);
    }
    const fmhagen_sparse_cache& cache = args_.cache;
    if (thread < cache.topk) {
      prefetch_line(static_cast<const int*>(cache.indices) + query * cache.indices_stride + thread);
    }
  }

  FMHAGEN_DEVICE void finish_load(PipelinePosition position) const {
    if constexpr (!kIsPlain) {
      commit_copies();
      wait_for_copies();
      widen_fp8(own_box(position));
      fence_async_proxy();
      shared_.stages[position.stage()].filled.arrive();
    }
  }

 private:
  static constexpr TokenLayout kLayout = TokenLayout::of(Layout);
  static constexpr int kFp8Panels = kIsPlain ? 0 : kLayout.fp8_channels / kPanelColumns;
  static constexpr int kPassRows = kWarpSize / kCopyLanes;
  static constexpr int kLocatedBlocks = kWarpSize / Box::kRows;

  static FMHAGEN_DEVICE int value_thread() { return opaque(threadIdx.x) - kGroupThreads; }
  static FMHAGEN_DEVICE int box_index() { return unsigned(value_thread()) / kWarpSize; }

  // The key that this lane finds, in one of the blocks from `first_block` on.
  static FMHAGEN_DEVICE int own_key(int first_block) {
    const unsigned lane = unsigned(value_thread()) % kWarpSize;
    return (first_block + lane / Box::kRows) * kMlaBlockKeys + box_index() * Box::kRows +
           lane % Box::kRows;
  }

  FMHAGEN_DEVICE Box& own_box(PipelinePosition position) const {
    return shared_.tiles[position.stage()].boxes[box_index()];
  }

  // A token's scales wait in the second panel, where no FP8 values land.
  static FMHAGEN_DEVICE uint32_t scales_place(const Box& box, int row) {
    return box.address(row, kPanelColumns);
  }

  // The tokens are those of the lanes from `first_lane` on. Eight lanes share a row, so that each
  // request is as long as a line of the L2 cache.
  FMHAGEN_DEVICE void copy(Box& box, unsigned first_lane) const {
    const unsigned lane = unsigned(value_thread()) % kWarpSize, vector = lane % kCopyLanes;
#pragma unroll
    for (int first = 0; first < Box::kRows; first += kPassRows) {
      const unsigned row = first + lane / kCopyLanes;
      const uint64_t start =
          __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(token_.row), first_lane + row);
      const uint8_t* source = reinterpret_cast<const uint8_t*>(start) + vector * kVectorBytes;
#pragma unroll
      for (int column = 0; column < kFp8Panels * kPanelColumns; column += kPanelRowBytes) {
        copy_vector(landing_place(box, row, column + vector * kVectorBytes), source + column,
                    start);
      }
      source += kIsPlain ? 0 : kLayout.rotary_offset;
#pragma unroll
      for (int panel = kFp8Panels; panel < Channels / kPanelColumns; ++panel) {
        copy_vector(box.address(row, vector * kVectorElements) + panel * Box::kPanelBytes,
                    source + (panel - kFp8Panels) * kPanelRowBytes, start);
      }
    }
    if (kIsPlain || lane - first_lane >= Box::kRows) return;
    const uint32_t scales = scales_place(box, lane % Box::kRows);
    if constexpr (Layout == FMHAGEN_SPARSE_LAYOUT_FP8_656) {
      copy_vector(scales, token_.row + kLayout.fp8_channels, token_.row);
    } else {
      copy_half_vector(scales, token_.scales, token_.row);
    }
  }

  // A panel's values are loaded two panels ahead, before any lane stores over them.
  static FMHAGEN_DEVICE void widen_fp8(Box& box) {
    const unsigned lane = unsigned(value_thread()) % kWarpSize;
    const unsigned column = lane % kCopyLanes * kVectorElements;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < Box::kRows; first += kPassRows) {
      const unsigned row = first + lane / kCopyLanes;
      const uint4 scales = load_vector(scales_place(box, row));
      const SparseToken token = {nullptr, reinterpret_cast<const uint8_t*>(&scales)};
      uint2 values[kFp8Panels];
      const auto load = [&](int panel) {
        if (panel >= kFp8Panels) return;
        values[panel] = load_half_vector(landing_place(box, row, panel * kPanelColumns + column));
      };
      load(0), load(1);
#pragma unroll
      for (int panel = 0; panel < kFp8Panels; ++panel) {
        if (panel % 2 == 0) __syncwarp();
        load(panel + 2);
        const float scale =
            token.scale(Layout, panel * kPanelColumns >> kLayout.log2_group_channels);
        store_vector(box.address(row, column) + panel * Box::kPanelBytes,
                     widen<T>(values[panel], scale));
      }
    }
  }

  const fmhagen_mla_sparse_args& args_;
  MlaShared& shared_;
  const Split& split_;
  const SparseKeys keys_;
  float peaks_[kThreadRows] = {-kInfinity, -kInfinity};
  SparseToken token_;
  int next_index_;  // loaded well ahead of its use
};

template <class T, int Channels, int32_t Layout>
static Status run_sparse_mla(const fmhagen_mla_sparse_args& args, Combine combine) {
  using Keys = GatheredKeys<T, Channels, Layout>;
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());
  typename Keys::Params params = {{}, args};
  FMHAGEN_TRY(params.plan.make(as_splitkv(args), kAnyRows, kMlaTraits, device.multiprocessors()));
  FMHAGEN_TRY(reset_max_scores(args));
  return launch_mla<T, Keys>(params, combine);
}

}  // namespace fmhagen::cuda::sm90
