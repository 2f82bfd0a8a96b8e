// The arithmetic of one consumer warpgroup on one tile of the forward kernel, with weights and
// values in 16 bits. fwd_fp8_products.cuh has the same interface.
#pragma once

#include "cuda/sm90/descales.cuh"
#include "cuda/sm90/speculative_softmax.cuh"
#include "cuda/sm90/wgmma_fp8.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
class FwdProducts {
  using T = typename FwdShared<Config>::ValueElement;
  using Scores = Fragment<Config::kBlockKeys>;
  using Output = Fragment<Config::kHeadDimV>;

 public:
  using Softmax = SpeculativeSoftmax<T, Config::Scoring::kUnits>;

  FMHAGEN_DEVICE FwdProducts(const FwdParams<Config>& params, const QueryTile& tile, Output& out,
                             Softmax& softmax)
      : scoring_(params.scoring),
        out_(out),
        softmax_(softmax),
        descales_(params.args.fp8, tile, scoring_.scale_log2()) {}

  template <class QTile, class KTile>
  static FMHAGEN_DEVICE void start_scores(Scores& scores, const QTile& q, const KTile& k) {
    if constexpr (Config::kIsFp8) {
      multiply_fp8<Config::kHeadDim>(scores, summing_columns(q), summing_columns(k), false);
    } else {
      multiply<T, Config::kHeadDim>(scores, summing_columns(q), summing_columns(k), false);
    }
  }

  // On q.k, ahead of the score policies.
  FMHAGEN_DEVICE void finish_scores(Scores& scores) const { descales_.apply_to_scores(scores); }

  template <class Place>
  FMHAGEN_DEVICE void to_weights(Scores& scores, Place place) {
    softmax_.step(scores, weights_, descales_.softmax_scale(), [&] {
      if (started_) softmax_.rescale(out_);
    });
    scoring_.drop(weights_, place());
  }

  // The caller may add the next q.k, and commits.
  template <class VTile>
  FMHAGEN_DEVICE void start_output(const VTile& v, Scores& /* spent */) {
    begin_products(out_, weights_);
    multiply<T>(out_, weights_, summing_rows(v), started_);
  }

  template <class... Others>
  FMHAGEN_DEVICE void finish_output(Others&... others) {
    wait_products<0>(others..., out_, weights_);
    started_ = true;
  }

  FMHAGEN_DEVICE void finish_tile() { descales_.apply_to_output(out_); }

 private:
  const typename Config::Scoring& scoring_;
  Output& out_;
  Softmax& softmax_;
  const Descales<Config::kHasFp8Keys> descales_;
  PackedFragment<Config::kBlockKeys> weights_;
  bool started_ = false;  // whether `out` holds anything
};

}  // namespace fmhagen::cuda::sm90
