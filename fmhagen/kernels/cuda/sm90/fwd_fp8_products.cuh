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
  // Where a block's sum has no registers of its own, it borrows those of the scores. It is then
  // taken in slices of their width, one after the other and ahead of the next q.k.
  static constexpr bool kBorrows = Config::kBorrowsScores;
  static_assert(!kBorrows || Config::kHeadDimV % Config::kBlockKeys == 0);

 public:
  using Softmax = typename Config::Scoring::Softmax;
  static constexpr bool kTakesTurns = !kBorrows && Config::kGroups < 4;

  FMHAGEN_DEVICE FwdFp8Products(const FwdParams<Config>& params, const QueryTile& tile, Output& out,
                                Softmax& softmax)
      : scoring_(params.scoring), out_(out), softmax_(softmax), descales_(params.args.fp8, tile) {
    out_.fill(0.0f);
  }

  template <class QTile, class KTile>
  FMHAGEN_DEVICE void start_scores(Scores& scores, const QTile& q, const KTile& k) const {
    multiply_fp8<Config::kHeadDim>(scores, summing_columns(q), summing_columns(k),
                                   kBorrows && never());
  }

  FMHAGEN_DEVICE void finish_scores(Scores& scores) const {
    descales_.apply_to_scores(scores, scoring_.scale_log2());
  }

  template <class Place>
  FMHAGEN_DEVICE void to_weights(Scores& scores, Place) {
    softmax_.fp8_step(scores, descales_.softmax_scale(scoring_.scale_log2()));
    weights_.pack(scores);
    pin(weights_.words);
  }

  // `v` is transposed.
  template <class VTile>
  FMHAGEN_DEVICE void start_output(const VTile& v, Scores& spent) {
    if constexpr (kBorrows) {
#pragma unroll
      for (int column = 0; column < Config::kHeadDimV; column += Config::kBlockKeys) {
        begin_products(spent, weights_.words);
        multiply_fp8(spent, weights_, summing_columns(v, column), never());
        commit_products();
        wait_products<0>(spent, weights_.words);
        add_block_sum(spent, column);
      }
      begin_products(spent, out_);
    } else {
      begin_products(weights_.words);
      multiply_fp8(block_sum_, weights_, summing_columns(v), false);
    }
  }

  template <class... Others>
  FMHAGEN_DEVICE void finish_output(Others&... others) {
    if constexpr (kBorrows) {
      wait_products<0>(others...);
    } else {
      wait_products<0>(others..., block_sum_, weights_.words);
      add_block_sum(block_sum_, 0);
    }
  }

  FMHAGEN_DEVICE void finish_tile() { descales_.apply_to_output(out_); }

 private:
  // False, which the compiler cannot know. A product that might accumulate must stay in its
  // registers; otherwise ptxas gives each its own, and spills.
  FMHAGEN_DEVICE bool never() const { return scoring_.scale_log2() < 0.0f; }

  template <int Columns>
  FMHAGEN_DEVICE void add_block_sum(const Fragment<Columns>& sum, int first_column) {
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
  Either<kBorrows, Nothing, Output> block_sum_;
};

}  // namespace fmhagen::cuda::sm90
