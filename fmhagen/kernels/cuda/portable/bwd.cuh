// The portable backward pass: FlashAttention-2's, with mma.sync and cp.async.
//
// A block holds one tile of one KV head's keys, and keeps dk and dv in registers while blocks of
// queries stream past. Each step has two phases with a barrier between them. First the warps write
// the weights and the score gradients to shared memory. Then they read those to add to dk, dv and,
// by atomics, the fp32 sums of dq. So each of the five products is divided among the warps as suits
// it. await_tiles() ends the step: the next q and dout have landed, and the two score tiles are
// free.
#pragma once

#include "cuda/common/async_copy.cuh"
#include "cuda/common/block_lists.cuh"
#include "cuda/common/bwd_row_sums.cuh"
#include "cuda/common/bwd_sharing.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/common/window_mask.cuh"
#include "cuda/portable/warp_grid.cuh"

namespace fmhagen::cuda::portable {

// Config gives Element, Scoring, the tile's kHeadDim, kHeadDimV, kBlockQueries and kBlockKeys,
// kWarps, kStages (1 or 2 buffers each for q and dout), kRounds (in which the warps work through a
// tile of scores; more need fewer registers), kResidentBlocks and kHoldsAllKeys (no sequence has
// more keys than a tile, so dq needs no sums).
template <class Config>
struct Backward {
  using T = typename Config::Element;
  using Scoring = typename Config::Scoring;
  using Lse = SavedLse<Scoring::kUnits>;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kHeadDimV = Config::kHeadDimV;
  static constexpr int kBlockQueries = Config::kBlockQueries;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr int kStages = Config::kStages;
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static_assert(BackwardScratch::kPaddedRows % kBlockQueries == 0 &&
                (kBlockKeys & (kBlockKeys - 1)) == 0);
  static_assert(kStages == 1 || kStages == 2);
  static_assert(!Scoring::kHasBlockStates || kMaskBlock % kBlockKeys == 0);

  using Walk = TileWalk<kBlockQueries, Scoring::kHasBlockStates>;
  // The widest heads leave room for so few scores that some warps have none to compute.
  static constexpr int kScoreParts =
      lesser(kWarps * Config::kRounds, kBlockQueries / kFragmentRows * (kBlockKeys / kMmaDepth));
  using ScoreGrid = WarpGrid<kBlockQueries, kBlockKeys, kScoreParts>;
  // A large dq is computed in rounds too, each of whole blocks of the sums.
  static constexpr int kMostDqValues = 32;  // of one thread
  static constexpr bool kSplitsDq =
      !Config::kHoldsAllKeys && kBlockQueries * kHeadDim > kMostDqValues * kThreads &&
      kHeadDim % (Config::kRounds * BackwardScratch::kBlockColumns) == 0;
  static constexpr int kDqRounds = kSplitsDq ? Config::kRounds : 1;
  using DqGrid = WarpGrid<kBlockQueries, kHeadDim / kDqRounds, kWarps>;
  using DkGrid = WarpGrid<kBlockKeys, kHeadDim, kWarps>;
  using DvGrid = WarpGrid<kBlockKeys, kHeadDimV, kWarps>;
  using Partials = PartialSums<kBlockKeys*(kHeadDim + kHeadDimV) / kThreads>;

  struct Storage {
    SwizzledTile<kBlockKeys, kHeadDim> k;
    SwizzledTile<kBlockKeys, kHeadDimV> v;
    SwizzledTile<kBlockQueries, kHeadDim> q[kStages];
    SwizzledTile<kBlockQueries, kHeadDimV> dout[kStages];
    SwizzledTile<kBlockQueries, kBlockKeys> weights;
    SwizzledTile<kBlockQueries, kBlockKeys> gradients;
    Lse lse[kStages][kBlockQueries];
    float delta[kStages][kBlockQueries];
  };

  struct Params {
    fmhagen_bwd_args args;
    Scoring scoring;
    TileGrid<kBlockKeys> grid;
    HeadSplit split;
    BackwardScratch scratch;
    float* partial_sums;
    int* semaphores;  // one for each tile of the scratch rows; null unless deterministic
    int* next_block;
    BlockLists lists;  // the same for all the heads of a part
  };

  // One tile of one head's queries.
  struct Step {
    int query;
    int head;
    BlockState state;
  };

  const Params& params;
  Storage& shared;
  const unsigned block;
  const GridTile tile;
  const Range heads;
  const Rows queries;
  const Window window;
  const unsigned warp;
  typename DkGrid::Part dk;
  typename DvGrid::Part dv;

  FMHAGEN_DEVICE Backward(const Params& params, unsigned block, const GridTile& tile)
      : params(params),
        shared(shared_storage<Storage>()),
        block(block),
        tile(tile),
        heads(params.split.heads(tile.head, block % params.split.parts)),
        queries(query_rows(params.args.shape, tile.sequence)),
        window(Window::make(queries.length, tile.rows.length, params.args.scores)),
        warp(static_cast<unsigned>(warp_index()) % kWarps) {}

  FMHAGEN_DEVICE void run() {
    clear(dk);
    clear(dv);
    const Range blocks =
        BlockWalk<kBlockQueries>::over_queries(window, {tile.first, tile.first + kBlockKeys})
            .blocks;
    const Walk walk = Walk::of(blocks, params.lists, tile.sequence, heads.begin, tile.first);
    if (!walk.steps.empty()) accumulate(walk, blocks.begin * kBlockQueries);
    if (params.split.parts > 1 && !combine_parts()) return;
    const fmhagen_bwd_args& args = params.args;
    write<DkGrid>(args.dk, tile.rows, tile.head, tile.first, args.shape.hdim, dk,
                  args.scores.scale);
    write<DvGrid>(args.dv, tile.rows, tile.head, tile.first, args.shape.hdim_v, dv,
                  params.scoring.dropout_gain());
  }

  // Queries are taken from the last to the first. Under a causal mask all tiles of keys then start
  // together, and none waits long for dq's semaphore.
  FMHAGEN_DEVICE void accumulate(const Walk& walk, int first_query) {
    const fmhagen_bwd_args& args = params.args;
    load_rows(shared.k, args.k, tile.rows, tile.head, tile.first, args.shape.hdim);
    load_rows(shared.v, args.v, tile.rows, tile.head, tile.first, args.shape.hdim_v);
    int index = walk.steps.end - 1;
    const Visit last = walk.uniform_visit(index, walk.fetch(index));
    Step step{last.block * kBlockQueries, heads.begin, last.state};
    load_step(step, 0, true);
    await_tiles();

#pragma unroll 1
    for (int stage = 0; step.query >= first_query; stage ^= kStages - 1) {
      const bool same_queries = step.head + 1 < heads.end;
      if (!same_queries) --index;
      const int fetched = walk.fetch(index);
      const bool keeps_order = params.semaphores && threadIdx.x == 0;
#pragma unroll 1
      for (int round = 0; round < Config::kRounds; ++round) {
        const unsigned part = round * kWarps + warp;
        if (kScoreParts == kWarps * Config::kRounds || part < kScoreParts) {
          differentiate_scores(step, stage, part);
        }
      }
      const Visit visit = walk.uniform_visit(index, fetched);
      const Step next{visit.block * kBlockQueries, same_queries ? step.head + 1 : heads.begin,
                      visit.state};
      const bool more = next.query >= first_query;
      if (keeps_order)
        semaphore_of(step).template acquire<kBlockKeys>(window, step.query, tile.first);
      __syncthreads();
      if constexpr (kStages == 2) load_step(next, stage ^ 1, more);
      add_key_gradient<DvGrid>(dv, shared.weights, shared.dout[stage]);
      add_key_gradient<DkGrid>(dk, shared.gradients, shared.q[stage]);
      if constexpr (kStages == 1) {
        __syncthreads();
        load_step(next, 0, more);
      }
      add_dq(step);
      await_tiles();
      if (keeps_order) semaphore_of(step).release();
      step = next;
    }
  }

  FMHAGEN_DEVICE int64_t scratch_row(Step step) const {
    return params.scratch.first_row(params.args.shape, queries, tile.sequence, step.head) +
           step.query;
  }

  FMHAGEN_DEVICE DqSemaphore semaphore_of(Step step) const {
    return {params.semaphores + scratch_row(step) / kBlockQueries};
  }

  template <class Tile>
  static FMHAGEN_DEVICE void load_rows(Tile& target, const fmhagen_tensor& tensor, const Rows& rows,
                                       int head, int first, int dim, bool wanted = true) {
    load_tile<kThreads>(target, rows.in<const T>(tensor, head) + first * tensor.seq_stride,
                        tensor.seq_stride, wanted ? rows.length - first : 0, dim);
  }

  // Free of branches, so that its arithmetic can be scheduled among the products around it.
  FMHAGEN_DEVICE void load_step(Step step, int stage, bool wanted) {
    const fmhagen_bwd_args& args = params.args;
    load_rows(shared.q[stage], args.q, queries, step.head, step.query, args.shape.hdim, wanted);
    load_rows(shared.dout[stage], args.dout, queries, step.head, step.query, args.shape.hdim_v,
              wanted);
    load_terms(shared.lse[stage], params.scratch.template lse<Lse>() + scratch_row(step), wanted);
    load_terms(shared.delta[stage], params.scratch.delta + scratch_row(step), wanted);
  }

  template <class Term>
  static FMHAGEN_DEVICE void load_terms(Term* target, const Term* source, bool wanted) {
    const int row = threadIdx.x * (kVectorBytes / sizeof(Term));
    if (row < kBlockQueries) copy_vector(shared_address(target + row), source + row, wanted);
  }

  // Leaves one part of the weights, and of the gradients of the scores, in shared memory.
  FMHAGEN_DEVICE void differentiate_scores(Step step, int stage, unsigned part) {
    constexpr int kColumns = ScoreGrid::kColumns;
    constexpr int kSlices = ScoreGrid::kSlices;
    const Scoring& scoring = params.scoring;
    const int row = ScoreGrid::first_row(part);
    const int column = ScoreGrid::first_column(part);
    const int query = step.query + row;
    const int key = tile.first + column;
    const auto place = [&](int slice) {
      return ScorePlace<>::of(tile.sequence, window, step.head, query + slice * kFragmentRows, key);
    };
    const auto by_query = [&](const auto* terms, int slice) {
      const auto* own = terms + row + slice * kFragmentRows + thread_row();
      return [first = own[0], second = own[kRowGap]](int i) {
        return Fragment<kColumns>::row_of(i) == 0 ? first : second;
      };
    };

    typename ScoreGrid::Part weights, gradients;
    ScoreHistory<kColumns> history[kSlices];
    multiply<T, kHeadDim>(weights, left_operand<Depth::along_rows>(shared.q[stage], row),
                          right_operand<Depth::along_rows>(shared.k, column));
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      scoring.apply(weights[s], place(s), step.state, history[s]);
      if (step.state == BlockState::hidden) weights[s].fill(-kInfinity);
      // A score_mod may give NaN for a query past the end, which its LSE would not turn into 0.
      if constexpr (Scoring::Mods::kHasScoreMod)
        mask_absent_rows(weights[s], place(s).row, window.queries);
    }
    mask_slices(weights, window, query, key);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      recompute_weights(weights[s], scoring, by_query(shared.lse[stage], s));
    }
    multiply<T, kHeadDimV>(gradients, left_operand<Depth::along_rows>(shared.dout[stage], row),
                           right_operand<Depth::along_rows>(shared.v, column));
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      PackedFragment<kColumns> rounded;
      rounded.template pack<T>(weights[s]);
      score_gradients(gradients[s], weights[s], rounded, scoring, place(s),
                      by_query(shared.delta[stage], s));
      store_fragment(shared.weights, rounded, row + s * kFragmentRows, column);
      if (Scoring::Mods::kHasCaptureGradients && params.args.mods.gradients)
        add_capture_gradients(scoring, gradients[s], history[s], place(s));
      through_score_mod<Scoring>(gradients[s], history[s]);
      if constexpr (Scoring::kHasBias) add_bias_gradient(params.args.dbias, gradients[s], place(s));
      if constexpr (Scoring::kHasSoftcap) gradients[s].multiply(history[s].softcap_derivative);
      rounded.template pack<T>(gradients[s]);
      store_fragment(shared.gradients, rounded, row + s * kFragmentRows, column);
    }
  }

  // sums += transpose(scores) times rows.
  template <class Grid, class Tile>
  FMHAGEN_DEVICE void add_key_gradient(typename Grid::Part& sums,
                                       const SwizzledTile<kBlockQueries, kBlockKeys>& scores,
                                       const Tile& rows) const {
    multiply_add<T, kBlockQueries>(sums,
                                   left_operand<Depth::down_columns>(scores, Grid::first_row(warp)),
                                   right_operand<Depth::down_columns, Grid::kInterleavedStride>(
                                       rows, Grid::first_interleaved_column(warp)));
  }

  FMHAGEN_DEVICE void add_dq(Step step) const {
#pragma unroll
    for (int round = 0; round < kDqRounds; ++round) add_dq_from(step, round * kHeadDim / kDqRounds);
  }

  FMHAGEN_DEVICE void add_dq_from(Step step, int first_column) const {
    const int row = DqGrid::first_row(warp);
    const int column = DqGrid::first_interleaved_column(warp) + first_column;
    typename DqGrid::Part dq;
    multiply<T, kBlockKeys>(
        dq, left_operand<Depth::along_rows>(shared.gradients, row),
        right_operand<Depth::down_columns, DqGrid::kInterleavedStride>(shared.k, column));
    if constexpr (Config::kHoldsAllKeys) {
      return write<DqGrid>(params.args.dq, queries, step.head, step.query, params.args.shape.hdim,
                           dq, params.args.scores.scale);
    }
    const int64_t first = scratch_row(step) + row;
#pragma unroll
    for (int s = 0; s < DqGrid::kSlices; ++s) {
      BackwardScratch::add_dq<DqGrid::kInterleavedStride>(
          params.scratch.dq_at(first + s * kFragmentRows, column), dq[s]);
    }
  }

  FMHAGEN_DEVICE bool combine_parts() {
    const unsigned parts = params.split.parts;
    const Partials partials(params.partial_sums, params.scratch.counters,
                            block / parts * kWarps + warp, parts);
    return partials.combine(block % parts, [&](auto visit) {
#pragma unroll
      for (auto& slice : dk) visit(slice);
#pragma unroll
      for (auto& slice : dv) visit(slice);
    });
  }

  template <class Grid>
  FMHAGEN_DEVICE void write(const fmhagen_tensor& tensor, const Rows& rows, int head, int first_row,
                            int dim, typename Grid::Part& sums, float factor) const {
    const int column = Grid::first_interleaved_column(warp);
    T* first = rows.in<T>(tensor, head) + column;
#pragma unroll
    for (int s = 0; s < Grid::kSlices; ++s) {
      const int row = first_row + Grid::first_row(warp) + s * kFragmentRows;
      sums[s].scale_rows({factor, factor});
      store_rows<Grid::kInterleavedStride>(first + row * tensor.seq_stride, tensor.seq_stride,
                                           rows.length - row, dim - column, sums[s]);
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Backward<Config>::kThreads, Config::kResidentBlocks)
    backward_kernel(const __grid_constant__ typename Backward<Config>::Params params) {
  wait_for_previous_kernel();
  const unsigned block = params.semaphores ? take_block_number(params.next_block) : blockIdx.x;
  GridTile tile = params.grid.locate(block / params.split.parts);
  if (tile.spare()) return;
  if (Config::Scoring::kHasBlockStates && params.lists.exist() && !params.semaphores) {
    const int index = tile.first / Config::kBlockKeys;
    tile.first = params.lists.tile_of_rank(tile.sequence, tile.head * params.split.group, index,
                                           ceil_div(tile.rows.length, Config::kBlockKeys), index) *
                 Config::kBlockKeys;
  }
  Backward<Config>(params, block, tile).run();
}

template <class Config>
Status backward(const fmhagen_bwd_args& args, PrepareBackward prepare, FinishBackward finish) {
  using Kernel = Backward<Config>;
  using Scoring = typename Config::Scoring;
  constexpr int kSectionWaves = 2;
  constexpr int kFewestWaves = 3;  // with fewer, causal tiles of unequal length end unevenly
  const fmhagen_shape& shape = args.shape;
  FMHAGEN_TRY(Scoring::Mods::check(args.mods));
  const DeviceScope device(args.device);
  FMHAGEN_TRY(device.status());
  const int wave = device.multiprocessors() * Config::kResidentBlocks;
  // A tile without a block would never release its semaphores.
  const auto tiles =
      TileGrid<Kernel::kBlockKeys>::of_keys(shape, shape.heads_kv, kSectionWaves * wave,
                                            /*may_search=*/!args.deterministic);
  Workspace workspace(args.workspace);
  // Nor may a tile leave out a block of queries whose semaphore later tiles wait for.
  const auto lists =
      BlockLists::take(workspace, args.block_states, shape, BlockLists::Holding::keys,
                       /*keeps_hidden=*/args.deterministic);
  const int group = shape.heads / shape.heads_kv;
  const auto split = lists.differ_by_head()
                         ? HeadSplit::with_at_most(group, 1)
                         : HeadSplit::of(group, tiles.blocks(), kFewestWaves * wave);
  const int64_t teams = split.parts > 1 ? tiles.blocks() * Kernel::kWarps : 0;
  const int64_t semaphores =
      args.deterministic ? BackwardScratch::padded_rows(shape) / Kernel::kBlockQueries : 0;

  const auto scratch = BackwardScratch::take<Scoring::kUnits>(
      workspace, shape, Config::kHoldsAllKeys ? 0 : Kernel::kHeadDim, teams + semaphores + 1,
      DqStart::zeroed);
  float* partial_sums = workspace.take<float>(teams * split.parts * Kernel::Partials::kFloats);
  FMHAGEN_TRY(workspace.status());

  const typename Kernel::Params params{args,
                                       Scoring::of(args),
                                       tiles,
                                       split,
                                       scratch,
                                       partial_sums,
                                       semaphores ? scratch.counters + teams : nullptr,
                                       scratch.counters + teams + semaphores,
                                       lists};
  const Grid grid{tiles.blocks() * split.parts, Kernel::kThreads, sizeof(typename Kernel::Storage)};
  FMHAGEN_TRY(write_lists<Scoring>(lists, args.device));
  FMHAGEN_TRY(prepare(args, scratch, recompute_row_sums<typename Config::Element, Scoring>));
  FMHAGEN_TRY(launch<backward_kernel<Config>>(grid, args.device, params));
  return finish(args, scratch);
}

}  // namespace fmhagen::cuda::portable
