// Stands in for FwdProducts where q, k and v are e4m3, and rounds the weights to e4m3 too.
//
// Hopper sums FP8 products with only 13 bits of mantissa, so after some thousand keys a further one
// would add nothing. Accumulation is therefore in two levels: the tensor cores sum one block, and
// one FMA both rescales the fp32 output and adds that sum.
#pragma once

#include "cuda/sm90/descales.cuh"
#include "cuda/sm90/wgmma_fp8.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
class FwdFp8Products {
  using Scores = Fragment<Config::kBlockKeys>;
  using Output = Fragment<Config::kHeadDimV>;
  static_assert(Config::kBlockKeys == kFp8PanelSide && Config::kHeadDimV % kFp8PanelSide == 0);

 public:
  using Softmax = typename Config::Scoring::Softmax;

  FMHAGEN_DEVICE FwdFp8Products(const FwdParams<Config>& params, const QueryTile& tile, Output& out,
                                Softmax& softmax)
      : scoring_(params.scoring),
        out_(out),
        softmax_(softmax),
        descales_(params.args.fp8, tile, scoring_.scale_log2()) {
    out_.fill(0.0f);
  }

  template <class QTile, class KTile>
  FMHAGEN_DEVICE void start_scores(Scores& scores, const QTile& q, const KTile& k) const {
    multiply_fp8<Config::kHeadDim>(scores, summing_columns(q), summing_columns(k), never());
  }

  FMHAGEN_DEVICE void finish_scores(Scores& scores) const { descales_.apply_to_scores(scores); }

  template <class Place>
  FMHAGEN_DEVICE void to_weights(Scores& scores, Place) {
    softmax_.fp8_step(scores, descales_.softmax_scale());
    weights_.pack(scores);
    pin(weights_.words);
  }

  // A block's sum has no registers of its own, and borrows those of the scores. It is therefore
  // taken one transposed panel of `v` at a time, ahead of the next q.k.
  template <class VTile>
  FMHAGEN_DEVICE void start_output(const VTile& v, Scores& spent) {
#pragma unroll
    for (int panel = 0; panel < VTile::kPanels; ++panel) {
      begin_products(spent, weights_.words);
      multiply_fp8(spent, weights_, summing_columns(v, 0, panel * kPanelColumns), never());
      commit_products();
      wait_products<0>(spent, weights_.words);
      add_block_sum(spent, panel * kFp8PanelSide);
    }
    begin_products(spent, out_);
  }

  template <class... Others>
  static FMHAGEN_DEVICE void finish_output(Others&... others) {
    wait_products<0>(others...);
  }

  FMHAGEN_DEVICE void finish_tile() { descales_.apply_to_output(out_); }

 private:
  // False, which the compiler cannot know. A product that might accumulate must stay in its
  // registers; otherwise ptxas gives each its own, and spills.
  FMHAGEN_DEVICE bool never() const { return scoring_.scale_log2() < 0.0f; }

  FMHAGEN_DEVICE void add_block_sum(const Scores& sum, int first_column) {
#pragma unroll
    for (int i = 0; i < sum.kSize; ++i) {
      float& total = out_.at[first_column / 2 + i];
      total = fmaf(total, softmax_.correction(out_.row_of(i)), sum.at[i]);
    }
  }

  const typename Config::Scoring& scoring_;
  Output& out_;
  Softmax& softmax_;
  const Descales<true> descales_;
  Fp8Fragment<Config::kBlockKeys> weights_;
};

}  // namespace fmhagen::cuda::sm90
