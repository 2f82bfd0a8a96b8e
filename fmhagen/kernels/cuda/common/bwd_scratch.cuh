// The workspace that the kernels of a backward pass share.
#pragma once

#include "common/workspace.h"
#include "cuda/common/softmax_backward.cuh"
#include "cuda/common/tile_grid.cuh"

namespace fmhagen::cuda {

// How far a block of dq's sums has come, where they are not zeroed first.
struct DqState {
  enum : int {
    untouched,
    storing,  // its first share is on the way, and others must wait for it
    summing,
    written,  // to dq
  };
};

enum class DqStart { zeroed, stored };  // how a block of sums gets its first value

// Each head of each sequence starts at a multiple of kPaddedRows rows and is padded to one.
//
// dq is summed in fp32, in blocks of 64 queries by 64 columns; the blocks of one run of queries are
// adjacent. A block is [16 rows: 4][8 columns: 8][lane: 32][the lane's 4 values], so a fragment is
// added in whole vectors. Before sm90 there is no vector atomic, and the last two axes are swapped.
// There are no sums where one tile holds all of a sequence's keys, or where dq has its own kernel.
struct BackwardScratch {
  static constexpr int kPaddedRows = 128;
  static constexpr int kBlockRows = 64;
  static constexpr int kBlockColumns = 64;
  static constexpr int kBlockFloats = kBlockRows * kBlockColumns;
  static constexpr int kGroupColumns = 8;
  static constexpr int kGroupValues = 4;
  static constexpr int kGroupFloats = kFragmentRows * kGroupColumns;

  ScoreUnits units;  // the main kernel's
  void* saved_lse;   // a SavedLse<units> for each row; padding is like a query with no key
  float* delta;      // dout.out - dlse; 0 for padding and for a query with no key
  float* dq;         // without states it is zeroed, but for blocks of nothing but padding
  int* counters;     // zeroed
  int* dq_states;    // a DqState for each block, among the counters; null with DqStart::zeroed
  int64_t counter_count;
  int64_t head_rows;  // from one head to the next
  int dq_columns;

  // `dq_columns` is the main kernel's tile dim, or 0 if it sums no dq. Check the workspace's status
  // before any use.
  template <ScoreUnits kUnits>
  static BackwardScratch take(Workspace& workspace, const fmhagen_shape& shape, int dq_columns,
                              int64_t counter_count, DqStart dq_start) {
    const int64_t rows = padded_rows(shape);
    const int columns = round_up(dq_columns, kBlockColumns);
    const int64_t states = dq_start == DqStart::stored ? rows * columns / kBlockFloats : 0;
    BackwardScratch scratch = {kUnits,
                               workspace.take<SavedLse<kUnits>>(rows),
                               workspace.take<float>(rows),
                               workspace.take<float>(rows * columns),
                               workspace.take<int>(counter_count + states),
                               nullptr,
                               counter_count + states,
                               padded_head_rows(shape),
                               columns};
    if (states) scratch.dq_states = scratch.counters + counter_count;
    return scratch;
  }

  static int64_t padded_head_rows(const fmhagen_shape& shape) {
    if (!shape.cu_seqlens_q) return round_up(shape.seqlen_q, kPaddedRows);
    return (int64_t{shape.total_q / kPaddedRows} + shape.batch) * kPaddedRows;
  }

  static int64_t padded_rows(const fmhagen_shape& shape) {
    return padded_head_rows(shape) * shape.heads * (shape.cu_seqlens_q ? 1 : shape.batch);
  }

  FMHAGEN_INLINE bool sums_dq() const { return dq_columns > 0; }

  template <class Lse>
  FMHAGEN_DEVICE Lse* lse() const {
    return static_cast<Lse*>(saved_lse);
  }

  // The row of a sequence's first query.
  FMHAGEN_DEVICE int64_t first_row(const fmhagen_shape& shape, const Rows& queries, int sequence,
                                   int head) const {
    const int tile =
        shape.cu_seqlens_q ? first_packed_tile(queries.start, sequence, kPaddedRows) : 0;
    return (int64_t{queries.batch} * shape.heads + head) * head_rows + int64_t{tile} * kPaddedRows;
  }

  // The number of the block of sums that holds this element.
  FMHAGEN_DEVICE int dq_block(int64_t row, unsigned column) const {
    const unsigned blocks_above = static_cast<uint64_t>(row) / kBlockRows;
    return blocks_above * (unsigned(dq_columns) / kBlockColumns) + column / kBlockColumns;
  }

  // Where the fragment with this corner starts; `row` is a multiple of 16 and `column` of 8.
  FMHAGEN_DEVICE float* dq_at(int64_t row, int column) const {
    const int inside = static_cast<int>(row) & (kBlockRows - 1);
    return dq + (row - inside) * dq_columns + inside * kBlockColumns + column_offset(column);
  }

  static FMHAGEN_DEVICE constexpr unsigned column_offset(unsigned column) {
    return column / kBlockColumns * kBlockRows * kBlockColumns +
           column % kBlockColumns / kGroupColumns * kGroupFloats;
  }

  // Adds a warp's fragment, whose blocks of 16 columns lie `Stride` apart. Its corner is at a
  // multiple of 64 columns, or less than `Stride` from the first.
  template <int Stride = kMmaDepth, int Columns>
  static FMHAGEN_DEVICE void add_dq(float* corner, const Fragment<Columns>& values) {
#pragma unroll
    for (int group = 0; group < Columns / kGroupColumns; ++group) {
      float* sums = corner + column_offset(group / 2 * Stride + group % 2 * kGroupColumns);
      const float* at = values.at + group * kGroupValues;
#if __CUDA_ARCH__ >= 900
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + lane_index() * kGroupValues),
          "f"(at[0]), "f"(at[1]), "f"(at[2]), "f"(at[3])
          : "memory");
#else
#pragma unroll
      for (int i = 0; i < kGroupValues; ++i) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + i * kWarpSize + lane_index()),
                     "f"(at[i])
                     : "memory");
      }
#endif
    }
  }

  template <int Columns>
  static FMHAGEN_DEVICE void load_dq(Fragment<Columns>& values, const float* corner) {
#pragma unroll
    for (int group = 0; group < Columns / kGroupColumns; ++group) {
      const float* sums = corner + column_offset(group * kGroupColumns);
      float* at = values.at + group * kGroupValues;
#if __CUDA_ARCH__ >= 900
      const float4 vector = __ldcs(reinterpret_cast<const float4*>(sums) + lane_index());
      at[0] = vector.x, at[1] = vector.y, at[2] = vector.z, at[3] = vector.w;
#else
#pragma unroll
      for (int i = 0; i < kGroupValues; ++i) at[i] = __ldcs(sums + i * kWarpSize + lane_index());
#endif
    }
  }
};

// The parameter of the small kernels around the main one. A block takes one padded tile of queries,
// and each of its warps 16 of them.
struct QueryTiles {
  static constexpr int kRows = BackwardScratch::kPaddedRows;
  static constexpr int kThreads = kRows / kFragmentRows * kWarpSize;
  static constexpr int kSectionBlocks = 1024;

  fmhagen_bwd_args args;
  BackwardScratch scratch;
  TileGrid<kRows> grid;

  QueryTiles(const fmhagen_bwd_args& args, const BackwardScratch& scratch)
      : args(args),
        scratch(scratch),
        grid(TileGrid<kRows>::of_queries(args.shape, args.shape.heads, kSectionBlocks)) {}
};

// Refines the saved LSE: see bwd_row_sums.cuh.
using RowSums = Status(const QueryTiles&);

// The functions of bwd_companions.cuh. The caller holds a DeviceScope.
using PrepareBackward = Status(const fmhagen_bwd_args&, const BackwardScratch&, RowSums);
using FinishBackward = Status(const fmhagen_bwd_args&, const BackwardScratch&);

}  // namespace fmhagen::cuda
