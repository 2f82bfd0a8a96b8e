// Writes the packed rows that belong to no sequence.
#pragma once

#include "common/sequence.h"
#include "cuda/common/numeric.cuh"

namespace fmhagen::cuda {

// One warp of every block of the grid calls this; together they visit each (row, head) once.
template <class Visit>
FMHAGEN_DEVICE void for_uncovered_rows(const void* cu_seqlens, int batch, int total, int heads,
                                       Visit visit) {
  if (!cu_seqlens) return;
  const Range covered = covered_rows(cu_seqlens, batch, total);
#pragma unroll 1
  for (int64_t i = blockIdx.x; i < total - covered.size(); i += gridDim.x) {
    const int row = static_cast<int>(i < covered.begin ? i : i + covered.size());
#pragma unroll 1
    for (int head = 0; head < heads; ++head) visit(row, head);
  }
}

FMHAGEN_DEVICE void zero_row(const fmhagen_tensor& tensor, int row, int head, int dim,
                             int batch = 0) {
  uint4* vectors = reinterpret_cast<uint4*>(Rows{batch, row, 1}.in<uint16_t>(tensor, head));
#pragma unroll 1
  for (int i = lane_index(); i < dim / kVectorElements; i += kWarpSize) vectors[i] = uint4{};
}

FMHAGEN_DEVICE void clear_uncovered_output(const fmhagen_shape& shape, const fmhagen_tensor& out,
                                           void* lse) {
  for_uncovered_rows(
      shape.cu_seqlens_q, shape.batch, shape.total_q, shape.heads, [&](int row, int head) {
        zero_row(out, row, head, shape.hdim_v);
        if (lane_index() == 0) {
          static_cast<float*>(lse)[lse_offset(shape, {0, row, 1}, head)] = -kInfinity;
        }
      });
}

}  // namespace fmhagen::cuda
