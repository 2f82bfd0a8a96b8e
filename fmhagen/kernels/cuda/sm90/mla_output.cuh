// Writes a value warp's part of a split's output. It goes through shared memory and leaves by bulk
// copies, so that the warp can start on the next split meanwhile.
#pragma once

#include "cuda/common/tma.cuh"
#include "cuda/sm90/mla_shared.cuh"

namespace fmhagen::cuda::sm90 {

// The buffer is in use until the warp has called wait_stores_read(). Its rows are padded against
// bank conflicts.
template <class T, int Columns>
struct MlaOutput {
  using Buffer = LatentTile::Box;

  const SplitPlan& plan;
  const Split& split;
  int first_row;
  int first_column;
  Buffer& buffer;

  FMHAGEN_DEVICE void write_whole(const Fragment<Columns>& out) const {
    using Row = T[Columns + kVectorElements];
    static_assert(kFragmentRows * sizeof(Row) <= sizeof(Buffer));
    Row* rows = reinterpret_cast<Row*>(buffer.bytes);
    PackedFragment<Columns> packed;
    packed.template pack<T>(out);
    const T* own = &rows[matrix_lane_row()][matrix_lane_column()];
#pragma unroll
    for (int i = 0; i < packed.kSteps; ++i) {
      store_matrix(shared_address(own + i * kMmaDepth), packed.step[i]);
    }
    send(rows, {first_row, first_row + kFragmentRows},
         [&](int row) { return split.whole_out<T>(plan, 0, row); });
  }

  // In fp32 the buffer holds half of the warp's rows.
  FMHAGEN_DEVICE void write_partial(const Fragment<Columns>& out) const {
    using Row = float[Columns + 2 * kQuadLanes];
    static_assert(kRowGap * sizeof(Row) <= sizeof(Buffer));
    Row* rows = reinterpret_cast<Row*>(buffer.bytes);
    float* own = &rows[thread_row()][thread_column()];
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      if (r > 0) {
        wait_stores_read();
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i < out.kSize; i += 2) {
        if (out.row_of(i) != r) continue;
        *reinterpret_cast<float2*>(own + out.column_of(i)) = {out.at[i], out.at[i + 1]};
      }
      send(rows, {first_row + r * kRowGap, first_row + (r + 1) * kRowGap},
           [&](int row) { return split.partial_out(plan, 0, row); });
    }
  }

  // Rows of different heads are not evenly spaced, so each lane sends one to `target_of(row)`.
  template <class Row, class TargetOf>
  FMHAGEN_DEVICE void send(const Row* buffered, Range rows, TargetOf target_of) const {
    fence_async_proxy();
    __syncwarp();
    const int row = rows.begin + lane_index();
    if (row < lesser(rows.end, split.sequence.rows)) {
      auto* target = target_of(row) + first_column;
      store_bytes(target, buffered[lane_index()], Columns * sizeof(*target));
    }
    commit_stores();
    __syncwarp();
  }
};

}  // namespace fmhagen::cuda::sm90
