// The online softmax of Hopper's forward kernel, which has registers for both scores and weights.
//
// Finding each block's maximum would cost the kernel a tenth. So once every row has a max, a block
// is exponentiated with the old one, and done again only if its sums show a weight out of range.
// A weight that dominates its row is then not exactly 1, and its rounding to 16 bits would show in
// the output. Where a block may hold one, the output's divisor counts the weights as rounded, which
// cancels that error. The LSE keeps the exact sum.
#pragma once

#include "cuda/common/softmax.cuh"

namespace fmhagen::cuda::sm90 {

template <class T, ScoreUnits kUnits>
class SpeculativeSoftmax : public OnlineSoftmax<kUnits> {
  using Base = OnlineSoftmax<kUnits>;
  using RowValues = typename Base::RowValues;

 public:
  // Turns scores into rounded weights. It calls `rescale` if the row max has moved.
  template <int Columns, class Rescale>
  FMHAGEN_DEVICE void step(Fragment<Columns>& scores, PackedFragment<Columns>& weights,
                           float scale_log2, Rescale rescale) {
#pragma unroll 1
    for (bool speculates = all_rows_have_max_;; speculates = false) {
      if (!speculates) move_to_max(scores, scale_log2), rescale();
      Fragment<Columns> values = scores;
      const RowValues sums = this->to_weights(values, scale_log2);
      weights.template pack<T>(values);
      pin(weights);
      const bool is_too_large = sums.at[0] + sums.at[1] > kLargestWeight;
      const bool may_dominate = (sums.at[0] > kDominance * this->row_sum_[0]) |
                                (sums.at[1] > kDominance * this->row_sum_[1]);
      if (__any_sync(kWholeWarp, is_too_large | may_dominate) && speculates) {
        if (__any_sync(kWholeWarp, is_too_large)) continue;
        add_rounding(weights, sums);
      }
      return this->add(sums);
    }
  }

  FMHAGEN_DEVICE RowTotals finish(const void* sinks, const int (&heads)[kThreadRows]) const {
    RowTotals totals = Base::finish(sinks, heads);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float sum = quad_sum(this->row_sum_[row]), rounding = quad_sum(rounding_[row]);
      // To first order, which is exact to 2^-16.
      if (rounding != 0.0f) totals.out_scale[row] *= 1.0f - rounding * fast_reciprocal(sum);
    }
    return totals;
  }

 private:
  // bf16 has fp32's range, half of which is left for the values.
  static constexpr float kLargestWeight = kIsBf16<T> ? 0x1p60f : 0x1p15f;
  // A block's sum over the thread's sum so far. Evenly spread scores rarely reach this.
  static constexpr float kDominance = 4.0f;

  template <int Columns>
  FMHAGEN_DEVICE void move_to_max(Fragment<Columns>& scores, float scale_log2) {
    pin(scores);
    this->template update_max</*kMayLag=*/false>(scores, scale_log2);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) rounding_[row] *= this->correction(row);
    all_rows_have_max_ =
        __all_sync(kWholeWarp, fminf(this->row_max_[0], this->row_max_[1]) > -FLT_MAX);
  }

  // A product with a column of ones would take fewer instructions, but wait for the tensor cores.
  template <int Columns>
  FMHAGEN_DEVICE void add_rounding(const PackedFragment<Columns>& weights, const RowValues& sums) {
    Fragment<Columns> rounded;
    weights.template unpack<T>(rounded);
    const RowValues rounded_sums = Base::sum_rows(rounded);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      rounding_[row] += rounded_sums.at[row] - sums.at[row];
  }

  float rounding_[kThreadRows] = {0.0f, 0.0f};  // what rounding added to the row sum
  bool all_rows_have_max_ = false;              // of the whole warp
};

}  // namespace fmhagen::cuda::sm90
