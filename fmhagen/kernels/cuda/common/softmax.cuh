// The online softmax on a fragment of scores, for every CUDA kernel.
//
// It rescales lazily, as FlashAttention-4 does: the row max that weights are measured from may lag
// behind the true one, so that most blocks leave the output accumulator alone. The price is that a
// row's largest weight is no longer exactly 1, and its rounding to 16 bits shows if it dominates
// the row. So step() lags only behind weights that are small beside the row sum.
#pragma once

#include <float.h>

#include "cuda/common/fragment.cuh"

namespace fmhagen::cuda {

// How scores become exponents of 2.
enum class ScoreUnits {
  // One FMA, score * scale_log2 - row max, with the row max in log2 units.
  log2,
  // (score - row max) * log2(e). A bias can be as large as a float gets, and would overflow or lose
  // the difference if it were scaled first. `scale_log2` is ignored.
  natural,
};

// A row's softmax once all its keys have been seen.
struct FinishedRow {
  float max;             // in natural units
  float sum;             // of exp(score - max); 0 for a row with no key
  float carried = 1.0f;  // brings the accumulator to `max`

  FMHAGEN_DEVICE void add_sink(float sink) {
    if (sink == -kInfinity) return;
    const float top = sum == 0.0f ? sink : fmaxf(max, sink);
    carried = sum == 0.0f ? 0.0f : fast_exp(max - top);
    sum = fmaf(sum, carried, fast_exp(sink - top));
    max = top;
  }

  // What turns the accumulator into the output row.
  FMHAGEN_DEVICE float out_scale() const {
    return sum == 0.0f ? 0.0f : carried * fast_reciprocal(sum);
  }

  FMHAGEN_DEVICE float lse() const { return fmaf(fast_log2(sum), kLn2, max); }
};

// The same for a thread's two rows, ready to be written.
struct RowTotals {
  float out_scale[kThreadRows];
  float lse[kThreadRows];
};

template <ScoreUnits kUnits = ScoreUnits::log2>
class OnlineSoftmax {
 public:
  struct RowValues {
    float at[kThreadRows];
  };

  // The largest of the thread's scores in each row.
  template <int Columns>
  static FMHAGEN_DEVICE RowValues peaks_of(const Fragment<Columns>& scores) {
    return reduce_rows(scores, [](float a, float b) { return fmaxf(a, b); });
  }

  // Turns scores into unnormalised weights. `scale_log2` is positive.
  template <int Columns>
  FMHAGEN_DEVICE void step(Fragment<Columns>& scores, float scale_log2) {
    update_max(scores, scale_log2);
    exponentiate(scores, scale_log2);
  }

  // The two halves of step(), for kernels that rescale between them.
  template <bool kMayLag = true, int Columns>
  FMHAGEN_DEVICE void update_max(const Fragment<Columns>& scores, float scale_log2) {
    const RowValues peaks = peaks_of(scores);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float peak = kNatural ? peaks.at[row] : peaks.at[row] * scale_log2;
      const float old_max = row_max_[row];
      const bool may_stay = kMayLag && peak <= old_max + allowed_lag(row);
      move_max(row, may_stay ? old_max : fmaxf(peak, old_max));
    }
  }

  template <int Columns>
  FMHAGEN_DEVICE void exponentiate(Fragment<Columns>& scores, float scale_log2) {
    add(to_weights(scores, scale_log2));
  }

  // step() for weights that will be rounded to e4m3. Each block's largest is 256, whatever came
  // before, so that a block far below the row max does not round to zero. The row max therefore
  // falls too, as far as leaves the row sum well inside fp32's range.
  template <int Columns>
  FMHAGEN_DEVICE void fp8_step(Fragment<Columns>& scores, float scale_log2) {
    static_assert(!kNatural);
    constexpr float kLargestWeightLog2 = 8.0f, kLargestSumLog2 = 32.0f;
    const RowValues peaks = peaks_of(scores);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float lowest = row_max_[row] + (fast_log2(row_sum_[row]) - kLargestSumLog2);
      const float wanted = fmaf(peaks.at[row], scale_log2, -kLargestWeightLog2);
      move_max(row, fmaxf(fmaxf(wanted, lowest), -FLT_MAX));
    }
    exponentiate(scores, scale_log2);
  }

  // Brings what was accumulated before the last step to that step's row max.
  template <int Columns>
  FMHAGEN_DEVICE void rescale(Fragment<Columns>& accumulator) const {
    if (__any_sync(kWholeWarp, correction_[0] != 1.0f || correction_[1] != 1.0f)) {
      accumulator.scale_rows(correction_);
    }
  }

  // The factor by which rescale() multiplies a row.
  FMHAGEN_DEVICE float correction(int row) const { return correction_[row]; }

  // Replaces this thread's part of a row's sum, for rows whose keys several warps divide.
  FMHAGEN_DEVICE void set_lane_sum(int row, float sum) { row_sum_[row] = sum; }

  FMHAGEN_DEVICE FinishedRow finish_row(int row) const {
    return {kNatural ? row_max_[row] : row_max_[row] * kLn2, quad_sum(row_sum_[row])};
  }

  // `sinks` has a logit for each head, or is null; `heads` are those of the thread's rows.
  FMHAGEN_DEVICE RowTotals finish(const void* sinks = nullptr,
                                  const int (&heads)[kThreadRows] = {}) const {
    FinishedRow rows[kThreadRows] = {finish_row(0), finish_row(1)};
    if (sinks) {
      rows[0].add_sink(static_cast<const float*>(sinks)[heads[0]]);
      rows[1].add_sink(static_cast<const float*>(sinks)[heads[1]]);
    }
    return {{rows[0].out_scale(), rows[1].out_scale()}, {rows[0].lse(), rows[1].lse()}};
  }

 protected:
  static constexpr bool kNatural = kUnits == ScoreUnits::natural;
  static constexpr float kLongestLagLog2 = 6.0f;

  static FMHAGEN_DEVICE float exponential(float difference) {
    return kNatural ? fast_exp(difference) : fast_exp2(difference);
  }

  // To the largest that a lane of the quad asks for.
  FMHAGEN_DEVICE void move_max(int row, float wanted) {
    const float old_max = row_max_[row];
    row_max_[row] = quad_max(wanted);
    correction_[row] = exponential(old_max - row_max_[row]);
    row_sum_[row] *= correction_[row];
  }

  // A weight may exceed 1 while it is at most half of what the thread has summed.
  FMHAGEN_DEVICE float allowed_lag(int row) const {
    const float lag_log2 = fminf(fmaxf(fast_log2(row_sum_[row]) - 1.0f, 0.0f), kLongestLagLog2);
    return kNatural ? lag_log2 * kLn2 : lag_log2;
  }

  // Two chains a row, since one would wait on its own latency.
  template <int Columns, class Combine>
  static FMHAGEN_DEVICE RowValues reduce_rows(const Fragment<Columns>& values, Combine combine) {
    constexpr int kChains = 2 * kThreadRows;
    float chain[kChains];
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) {
      chain[i % kChains] = i < kChains ? values.at[i] : combine(chain[i % kChains], values.at[i]);
    }
    return {combine(chain[0], chain[1]), combine(chain[2], chain[3])};
  }

  template <int Columns>
  static FMHAGEN_DEVICE RowValues sum_rows(const Fragment<Columns>& values) {
    return reduce_rows(values, [](float a, float b) { return a + b; });
  }

  // Returns the thread's sum of each row's weights.
  template <int Columns>
  FMHAGEN_DEVICE RowValues to_weights(Fragment<Columns>& scores, float scale_log2) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const float max = row_max_[scores.row_of(i)];
      scores.at[i] =
          exponential(kNatural ? scores.at[i] - max : fmaf(scores.at[i], scale_log2, -max));
    }
    return sum_rows(scores);
  }

  FMHAGEN_DEVICE void add(const RowValues& sums) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) row_sum_[row] += sums.at[row];
  }

  // Finite at the start, so that a hidden score less the row max is -inf and never NaN.
  float row_max_[kThreadRows] = {-FLT_MAX, -FLT_MAX};
  float row_sum_[kThreadRows] = {0.0f, 0.0f};  // over this thread's columns only
  float correction_[kThreadRows] = {1.0f, 1.0f};
};

}  // namespace fmhagen::cuda
