// Turns a warp's finished sums into 16 rows of dq.
#pragma once

#include "common/sequence.h"
#include "cuda/common/store_rows.cuh"

namespace fmhagen::cuda {

// The fragment's corner is at `query` of the sequence and at `column`. It may reach past both ends.
template <class T, int Columns>
FMHAGEN_DEVICE void write_dq(const fmhagen_bwd_args& args, const Rows& queries, int head, int query,
                             int column, Fragment<Columns>& sums) {
  sums.scale_rows({args.scores.scale, args.scores.scale});
  store_rows(queries.in<T>(args.dq, head) + query * args.dq.seq_stride + column, args.dq.seq_stride,
             queries.length - query, args.shape.hdim - column, sums);
}

}  // namespace fmhagen::cuda
