// Attention over a KV cache: Flash-Decoding with cp.async. It is bound by memory, so this kernel
// serves every architecture. Where the values are the keys' first channels it is also MLA decoding.
//
// A thread block takes the splits that split_schedule.cuh gives it. For each it streams blocks of
// keys and values through a ring of stages, with one __syncthreads a block, after which that block
// has landed and the one before it is free. Each warp runs the online softmax over its own rows and
// keys. The warps' results then replace the stages in shared memory, and are merged by their LSE.
#pragma once

#include "cuda/common/partial_result.cuh"
#include "cuda/common/scoring.cuh"
#include "cuda/common/uncovered.cuh"
#include "cuda/common/window_mask.cuh"
#include "cuda/portable/mma.cuh"
#include "cuda/portable/splitkv_shared.cuh"

namespace fmhagen::cuda::portable {

template <class Config>
struct SplitKvParams {
  SplitPlan plan;
  typename Config::Scoring scoring;
  typename Config::Reader::Source source;
};

// The kernel's two products, each warp on its own.
template <class T>
struct WarpProducts {
  static constexpr int kRows = kFragmentRows;  // that are multiplied together

  // Makes this thread's finished copies readable by the products, after a barrier.
  static FMHAGEN_DEVICE void release_copies() {}

  template <int Keys, class QueryTile, class KeyTile>
  static FMHAGEN_DEVICE void score(Fragment<Keys> (&scores)[1], const QueryTile& q, int row,
                                   const KeyTile& k, int key) {
    // Each instruction truncates its sum, and Turing takes twice as many. Over MLA's 576 channels
    // that would show in the LSE, so there the thirds are summed apart.
    constexpr int kChannels = QueryTile::kColumns, kMlaChannels = 576;
    constexpr int kPart = kIsTuring && kChannels == kMlaChannels ? kChannels / 3 : kChannels;
    static_assert(kPart % kPanelColumns == 0);
#pragma unroll
    for (int first = 0; first < kChannels; first += kPart) {
      Fragment<Keys> part[1];
      multiply<T, kPart>(part, left_operand<Depth::along_rows>(q, row, first),
                         right_operand<Depth::along_rows>(k, key, first));
#pragma unroll
      for (int i = 0; i < part[0].kSize; ++i)
        scores[0].at[i] = first == 0 ? part[0].at[i] : scores[0].at[i] + part[0].at[i];
    }
  }

  template <int Columns, int Keys, class ValueTile>
  static FMHAGEN_DEVICE void accumulate(Fragment<Columns> (&out)[1], PackedFragment<Keys>& weights,
                                        const ValueTile& v, int key, int column) {
    multiply_add<T, Keys>(out, left_operand(&weights),
                          right_operand<Depth::down_columns>(v, column, key));
  }
};

// One thread block's work on one split.
template <class Config>
class SplitKvTile {
  using T = typename Config::Element;
  using Products = typename Config::Products;
  using Reader = typename Config::Reader;
  using Shared = SplitKvShared<Config>;

 public:
  FMHAGEN_DEVICE SplitKvTile(const SplitKvParams<Config>& params, Shared& shared,
                             const Split& split, int head_kv, Range rows)
      : plan_(params.plan),
        scoring_(params.scoring),
        source_(params.source),
        shared_(shared),
        split_(split),
        head_kv_(head_kv),
        rows_(rows) {
    const unsigned warp = warp_index();
    warp_row_ = warp % Config::kRowWarps * kFragmentRows;
    key_warp_ = warp / Config::kRowWarps % Config::kKeyWarps;
    warp_column_ = warp / (Config::kRowWarps * Config::kKeyWarps) * kWarpColumns;
    place_ = {split.index, split.sequence.window};
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const QueryRow row = QueryRow::of(plan_, head_kv, rows.begin + own_row(r));
      place_.head[r] = row.head;
      place_.row[r] = row.query;
      visible_[r] = place_.window.keys_of(row.query);
    }
    clear(out_);
  }

  FMHAGEN_DEVICE void run() {
    constexpr int kAhead = Config::kStages - 1;
    const Range keys = split_.keys(plan_, rows_);
    const Range blocks = keys.blocks(Config::kBlockKeys);
    Reader reader(plan_, source_, split_, head_kv_, keys);
    reader.copy_queries(shared_.inputs.q, rows_);
#pragma unroll 1
    for (int next = blocks.begin; next < blocks.end + kAhead; ++next) {
      const int current = next - kAhead;
      if (current >= blocks.begin) {
        wait_for_copies<kAhead - 1>();
        reader.finish_copy(stage(current));
        Products::release_copies();
        __syncthreads();
      }
      if (next < blocks.end) reader.copy(next, stage(next));
      commit_copies();
      if (current >= blocks.begin && product_row() < rows_.size()) attend(reader, current);
    }
    wait_for_copies();
    __syncthreads();
    share_results(reader);
    __syncthreads();
    write_results();
    __syncthreads();
  }

 private:
  static constexpr int kWarpKeys = Config::kBlockKeys / Config::kKeyWarps;
  static constexpr int kWarpColumns = Config::kHeadDimV / Config::kColumnWarps;

  FMHAGEN_DEVICE int own_row(int r) const { return warp_row_ + thread_row() + r * kRowGap; }

  FMHAGEN_DEVICE int product_row() const { return warp_row_ / Products::kRows * Products::kRows; }

  FMHAGEN_DEVICE typename Shared::Stage& stage(unsigned block) const {
    return shared_.inputs.stages[block % Config::kStages];
  }

  FMHAGEN_DEVICE void attend(Reader& reader, int block) {
    const typename Shared::Stage& tiles = stage(block);
    const int first_key = key_warp_ * kWarpKeys;
    Fragment<kWarpKeys> scores[1];
    Products::score(scores, shared_.inputs.q, product_row(), tiles.k, first_key);
    place_.first_column = block * Config::kBlockKeys + first_key;
    reader.finish_products(scores[0], place_.first_column);
    scoring_.apply(scores[0], place_);
    mask_scores(scores[0], visible_, place_.first_column);
    softmax_.step(scores[0], scoring_.scale_log2());
    softmax_.rescale(out_[0]);
    PackedFragment<kWarpKeys> weights;
    weights.template pack<T>(scores[0]);
    Products::accumulate(out_, weights, tiles.values(), first_key, warp_column_);
  }

  FMHAGEN_DEVICE void share_results(const Reader& reader) {
    RowTotals totals = softmax_.finish();
    reader.finish_rows(totals, rows_.begin + own_row(0));
    out_[0].scale_rows(totals.out_scale);
    auto& out = shared_.results.out[key_warp_];
#pragma unroll
    for (int i = 0; i < out_[0].kSize; i += 2) {
      const int column = warp_column_ + thread_column() + out_[0].column_of(i);
      *reinterpret_cast<float2*>(&out[own_row(out_[0].row_of(i))][column]) = {out_[0].at[i],
                                                                              out_[0].at[i + 1]};
    }
    if (warp_column_ == 0 && thread_column() == 0) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r)
        shared_.results.lse[key_warp_][own_row(r)] = totals.lse[r];
    }
  }

  // Merges what the warps found in their own keys.
  FMHAGEN_DEVICE void write_results() const {
    constexpr int kRowVectors = Config::kHeadDimV / kVectorElements;
    const int hdim_v = plan_.args.shape.hdim_v;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < rows_.size() * kRowVectors; i += Shared::kThreads) {
      const int tile_row = i / kRowVectors;
      const int column = i % kRowVectors * kVectorElements;
      if (column >= hdim_v) continue;
      PartialResult parts[Config::kKeyWarps];
#pragma unroll
      for (int warp = 0; warp < Config::kKeyWarps; ++warp) {
        parts[warp] = PartialResult::load(&shared_.results.out[warp][tile_row][column],
                                          shared_.results.lse[warp][tile_row]);
      }
      PartialResult result = PartialResult::merge(parts);
      const int row = rows_.begin + tile_row;
      if (split_.slot == Split::kWhole) {
        result = result.with_sink(plan_.args.sinks, QueryRow::of(plan_, head_kv_, row).head);
        result.store(split_.whole_out<T>(plan_, head_kv_, row) + column);
      } else {
        result.store(split_.partial_out(plan_, head_kv_, row) + column);
      }
      if (column == 0) *split_.lse(plan_, head_kv_, row) = result.lse;
    }
  }

  const SplitPlan& plan_;
  const typename Config::Scoring& scoring_;
  const typename Reader::Source& source_;
  Shared& shared_;
  const Split& split_;
  int head_kv_;
  Range rows_;
  int warp_row_;
  int key_warp_;
  int warp_column_;
  ScorePlace<> place_;
  Range visible_[kThreadRows];
  typename Config::Scoring::Softmax softmax_;
  Fragment<kWarpColumns> out_[1];
};

template <class Config>
__global__ void __launch_bounds__(SplitKvShared<Config>::kThreads, Config::kResidentBlocks)
    splitkv_kernel(const __grid_constant__ SplitKvParams<Config> params) {
  const SplitPlan& plan = params.plan;
  auto& shared = shared_storage<SplitKvShared<Config>>();
  const SplitBlock block = SplitBlock::of(plan);
  wait_for_previous_kernel();
  let_next_kernel_start();
  shared.schedule.find_share(plan);
  shared.schedule.for_each_split(plan, [&](const Split& split) {
    const Range rows = split.rows(plan, block.tile);
    if (!rows.empty()) SplitKvTile<Config>(params, shared, split, block.head_kv, rows).run();
  });
  if (warp_index() == 0) clear_uncovered_output(plan.args.shape, plan.args.out, plan.args.lse);
}

// Planning comes first, since a call that lacks workspace must leave everything alone.
template <class Config>
class SplitKvLaunch {
  using Shared = SplitKvShared<Config>;

 public:
  Status plan(const fmhagen_fwd_splitkv_args& args, Range rows, const DeviceScope& device,
              const typename Config::Reader::Source& source = {}) {
    constexpr int kEntrySteps = 1;
    params_ = {{}, Config::Scoring::of(args), source};
    return params_.plan.make(
        args, rows, {Shared::kRows, Config::kBlockKeys, kEntrySteps, Config::kResidentBlocks},
        device.multiprocessors());
  }

  Status run(Combine combine) const {
    const Grid grid = {params_.plan.blocks(), Shared::kThreads, sizeof(Shared)};
    FMHAGEN_TRY(launch<splitkv_kernel<Config>>(grid, params_.plan.args.device, params_));
    return combine(params_.plan);
  }

 private:
  SplitKvParams<Config> params_;
};

template <class Config>
Status run_splitkv(const fmhagen_fwd_splitkv_args& args, Range rows, NarrowKernel narrow,
                   Combine combine) {
  FMHAGEN_TRY(Config::Scoring::Mods::check(args.mods));
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());
  return run_batch_invariant(args, rows, narrow,
                             [&](const fmhagen_fwd_splitkv_args& call, Range own) {
                               SplitKvLaunch<Config> kernel;
                               FMHAGEN_TRY(kernel.plan(call, own, device));
                               return kernel.run(combine);
                             });
}

}  // namespace fmhagen::cuda::portable
