// The kernels before and after a backward pass's main one. The first computes delta = dout.out and
// zeroes the fp32 sums of dq; the last scales and rounds them. Both are bound by memory bandwidth,
// so Hopper's main kernel takes over most of their work on the sums: see sm90/bwd_dq_sums.cuh.
#pragma once

#include "cuda/common/bwd_sinks.cuh"
#include "cuda/common/bwd_write_dq.cuh"
#include "cuda/common/uncovered.cuh"

namespace fmhagen::cuda {

FMHAGEN_DEVICE void clear_uncovered_gradients(const fmhagen_bwd_args& args) {
  const fmhagen_shape& shape = args.shape;
  for_uncovered_rows(shape.cu_seqlens_q, shape.batch, shape.total_q, shape.heads,
                     [&](int row, int head) { zero_row(args.dq, row, head, shape.hdim); });
  for_uncovered_rows(shape.cu_seqlens_k, shape.batch, shape.total_k, shape.heads_kv,
                     [&](int row, int head) {
                       zero_row(args.dk, row, head, shape.hdim);
                       zero_row(args.dv, row, head, shape.hdim_v);
                     });
}

// A tile that holds all the keys writes dq itself, but only in the blocks that it visits.
FMHAGEN_DEVICE void clear_keyless_dq(const fmhagen_bwd_args& args, const GridTile& tile) {
  const int keys = key_rows(args.shape, tile.sequence).length;
  const Window window = Window::make(tile.rows.length, keys, args.scores);
  const bool is_hidden = args.block_states.data && keys > 0 &&
                         block_state(args.block_states, tile.sequence, tile.head,
                                     tile.first / kMaskBlock, 0) == BlockState::hidden;
  const int first = tile.first + warp_index() * kFragmentRows;
  const int end = lesser(first + kFragmentRows, tile.rows.length);
  // The queries that see a key are consecutive.
  if (!is_hidden && !window.keys_of(first).empty() && !window.keys_of(end - 1).empty()) return;
#pragma unroll 1
  for (int query = first; query < end; ++query) {
    zero_row(args.dq, tile.rows.start + query, tile.head, args.shape.hdim, tile.rows.batch);
  }
}

template <class T>
FMHAGEN_DEVICE float add_dot(float sum, const uint4& a, const uint4& b) {
  const auto add_pair = [&](uint32_t first, uint32_t second) {
    const float2 x = T::unpack(first), y = T::unpack(second);
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  };
  add_pair(a.x, b.x), add_pair(a.y, b.y), add_pair(a.z, b.z), add_pair(a.w, b.w);
  return sum;
}

// Writes the saved LSE and delta of a tile whose first row in the scratch arrays is `first_row`.
template <class T>
FMHAGEN_DEVICE void write_row_terms(const QueryTiles& params, const GridTile& tile,
                                    int64_t first_row) {
  constexpr int kRowLanes = 8;
  constexpr int kPassRows = QueryTiles::kThreads / kRowLanes;
  constexpr int kPasses = QueryTiles::kRows / kPassRows;
  const fmhagen_bwd_args& args = params.args;
  const int lane = threadIdx.x % kRowLanes;
  const int row = threadIdx.x / kRowLanes;
  const auto query_of = [&](int pass) {
    return lesser(tile.first + row + pass * kPassRows, tile.rows.length - 1);
  };

  // Lane `pass` of each row's eight finishes that pass.
  const int64_t at = lse_offset(args.shape, tile.rows, tile.head) + query_of(lane);
  const float lse = static_cast<const float*>(args.lse)[at];
  const float dlse = args.dlse ? static_cast<const float*>(args.dlse)[at] : 0.0f;

  float dots[kPasses] = {};
#pragma unroll 1
  for (int column = lane * kVectorElements; column < args.shape.hdim_v;
       column += kRowLanes * kVectorElements) {
    const auto load = [&](const fmhagen_tensor& tensor, int pass) {
      const T* first = tile.rows.in<const T>(tensor, tile.head) + column;
      return *reinterpret_cast<const uint4*>(first + query_of(pass) * tensor.seq_stride);
    };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      dots[pass] = add_dot<T>(dots[pass], load(args.out, pass), load(args.dout, pass));
    }
  }
  float dot = 0.0f;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float half = quad_sum(dots[pass]);
    const float whole = half + __shfl_xor_sync(kWholeWarp, half, kQuadLanes);
    if (lane == pass) dot = whole;
  }
  if (lane >= kPasses) return;
  const int own = row + lane * kPassRows;
  const bool idle = tile.first + own >= tile.rows.length || lse == -kInfinity;
  const auto save = [&](auto saved) {
    params.scratch.lse<decltype(saved)>()[first_row + own] = saved.of(idle ? kInfinity : lse);
  };
  params.scratch.units == ScoreUnits::natural ? save(SavedLse<ScoreUnits::natural>{})
                                              : save(SavedLse<ScoreUnits::log2>{});
  params.scratch.delta[first_row + own] = idle ? 0.0f : dot - dlse;
}

template <class T>
static __global__ void __launch_bounds__(QueryTiles::kThreads)
    prepare_backward_kernel(const __grid_constant__ QueryTiles params) {
  const BackwardScratch& scratch = params.scratch;
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < scratch.counter_count;
       i += int64_t{gridDim.x} * blockDim.x) {
    scratch.counters[i] = 0;
  }
  if (warp_index() == 0) clear_uncovered_gradients(params.args);
  if (blockIdx.x >= params.grid.blocks()) return;
  // From the end, so that what the main kernel reads first is still in the L2 cache.
  const GridTile tile = params.grid.locate(params.grid.blocks() - 1 - blockIdx.x);
  if (tile.spare()) return;

  const int64_t first_row =
      scratch.first_row(params.args.shape, tile.rows, tile.sequence, tile.head) + tile.first;
  const int rows = round_up(lesser(tile.rows.length - tile.first, int{params.kRows}),
                            int{BackwardScratch::kBlockRows});
  float4* sums = reinterpret_cast<float4*>(scratch.dq_at(first_row, 0));
  const int vectors =
      scratch.dq_states ? 0 : rows * scratch.dq_columns * sizeof(float) / sizeof(float4);
  for (int i = threadIdx.x; i < vectors; i += params.kThreads) sums[i] = float4{};
  write_row_terms<T>(params, tile, first_row);
  if (!scratch.sums_dq() && params.args.shape.seqlen_k <= kMaskBlock) {
    clear_keyless_dq(params.args, tile);
  }
}

template <class T>
static __global__ void __launch_bounds__(QueryTiles::kThreads)
    finish_backward_kernel(const __grid_constant__ QueryTiles params) {
  constexpr int kColumns = BackwardScratch::kBlockColumns;
  const fmhagen_bwd_args& args = params.args;
  wait_for_previous_kernel();
  let_next_kernel_start();
  // From the end, where the main kernel's last sums are still in the L2 cache.
  const GridTile tile = params.grid.locate(gridDim.x - 1 - blockIdx.x);
  const int query = tile.first + warp_index() * kFragmentRows;
  if (tile.spare() || query >= tile.rows.length) return;

  const BackwardScratch& scratch = params.scratch;
  const int64_t row = scratch.first_row(args.shape, tile.rows, tile.sequence, tile.head) + query;
#pragma unroll 1
  for (int column = 0; column < args.shape.hdim; column += kColumns) {
    const int state =
        scratch.dq_states ? scratch.dq_states[scratch.dq_block(row, column)] : DqState::summing;
    if (state == DqState::written) continue;
    Fragment<kColumns> sums;
    sums.fill(0.0f);
    if (state != DqState::untouched) BackwardScratch::load_dq(sums, scratch.dq_at(row, column));
    write_dq<T>(args, tile.rows, tile.head, query, column, sums);
  }
}

// Fills the scratch arrays, writes dsinks, and zeroes the packed rows of dq, dk and dv that no
// sequence covers.
template <class T>
static Status prepare_backward(const fmhagen_bwd_args& args, const BackwardScratch& scratch,
                               RowSums row_sums) {
  constexpr int64_t kFewestBlocks = 128;  // there is zeroing to do even without a query
  const QueryTiles params(args, scratch);
  const Grid grid{greater(params.grid.blocks(), kFewestBlocks), params.kThreads};
  FMHAGEN_TRY(launch<prepare_backward_kernel<T>>(grid, args.device, params));
  FMHAGEN_TRY(row_sums(params));
  return write_sink_gradient(params);
}

// Writes dq, if it has sums: those times the scale.
template <class T>
static Status finish_backward(const fmhagen_bwd_args& args, const BackwardScratch& scratch) {
  if (!scratch.sums_dq()) return {};
  const QueryTiles params(args, scratch);
  const Grid grid{params.grid.blocks(), params.kThreads};
  return launch<finish_backward_kernel<T>>(grid, args.device, params);
}

}  // namespace fmhagen::cuda
