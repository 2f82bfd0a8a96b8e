// The factors that turn one tile's products of stored FP8 values into those of the real ones.
#pragma once

#include "common/fp8.h"
#include "cuda/sm90/fwd_shared.cuh"

namespace fmhagen::cuda::sm90 {

// Unless `kApply`, the tensors have 16 bits and this costs nothing.
template <bool kApply>
class Descales {
 public:
  FMHAGEN_DEVICE Descales(const fmhagen_fp8& fp8, const QueryTile& tile, float scale_log2)
      : of_scores_(kApply ? score_descale(fp8, tile.sequence, tile.head_kv) : 1.0f),
        of_values_(kApply ? descale_of(fp8.v_descale, tile.sequence, tile.head_kv) : 1.0f),
        scale_log2_(scale_log2),
        joins_(!kApply || warp_uniform(scale_log2 * of_scores_ > 0.0f)) {}

  // A positive descale joins the softmax's scale instead, at no cost.
  template <int Columns>
  FMHAGEN_DEVICE void apply_to_scores(Fragment<Columns>& scores) const {
    if (__builtin_expect(!joins_, false)) scores.scale_rows({of_scores_, of_scores_});
  }

  FMHAGEN_DEVICE float softmax_scale() const {
    return joins_ ? scale_log2_ * of_scores_ : scale_log2_;
  }

  template <int Columns>
  FMHAGEN_DEVICE void apply_to_output(Fragment<Columns>& out) const {
    if (kApply) out.scale_rows({of_values_, of_values_});
  }

 private:
  const float of_scores_;
  const float of_values_;
  const float scale_log2_;
  const bool joins_;
};

}  // namespace fmhagen::cuda::sm90
