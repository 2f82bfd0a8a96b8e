// The split-KV kernel's reader for an FP8 cache, and for an FP8 q. The products stay in 16 bits.
#pragma once

#include "cuda/common/fp8_tile.cuh"
#include "cuda/portable/splitkv_shared.cuh"

namespace fmhagen::cuda::portable {

template <class Config>
class Fp8Reader : public CacheReader<Config> {
  using Base = CacheReader<Config>;
  using T = typename Config::Element;
  using Shared = SplitKvShared<Config>;

 public:
  using typename Base::Source;

  FMHAGEN_DEVICE Fp8Reader(const SplitPlan& plan, const Source& source, const Split& split,
                           int head_kv, Range keys)
      : Base(plan, source, split, head_kv, keys),
        fp8_(plan.args.fp8),
        score_descale_(score_descale(fp8_, split.index, head_kv)),
        value_descale_(descale_of(fp8_.v_descale, split.index, head_kv)),
        is_aligned_(has_whole_fp8_vectors(plan.args.k_cache) &&
                    has_whole_fp8_vectors(plan.args.v_cache) &&
                    (plan.args.shape.hdim | plan.args.shape.hdim_v) % kVectorBytes == 0) {}

  template <class Tile>
  FMHAGEN_DEVICE void copy_queries(Tile& tile, Range rows) const {
    if (fp8_.tensors != FMHAGEN_FP8_TENSORS_QKV) return Base::copy_queries(tile, rows);
    gather_e4m3_tile<Shared::kThreads, kVectorElements>(tile, this->plan_.args.shape.hdim,
                                                        this->template query_source<E4m3>(rows));
    commit_copies();
    wait_for_copies();
    widen_tile<T, Shared::kThreads>(tile);
  }

  FMHAGEN_DEVICE void copy(int block, typename Shared::Stage& stage) {
    this->template copy_with<E4m3>(block, stage, [&](auto& tile, int columns, auto source) {
      is_aligned_ ? gather_e4m3_tile<Shared::kThreads, kVectorBytes>(tile, columns, source)
                  : gather_e4m3_tile<Shared::kThreads, kVectorElements>(tile, columns, source);
    });
  }

  FMHAGEN_DEVICE void finish_copy(typename Shared::Stage& stage) const {
    widen_tile<T, Shared::kThreads>(stage.k);
    if constexpr (!Config::kLatent) widen_tile<T, Shared::kThreads>(stage.v);
  }

  template <int Keys>
  FMHAGEN_DEVICE void finish_products(Fragment<Keys>& products, int /* first_key */) const {
    products.scale_rows({score_descale_, score_descale_});
  }

  FMHAGEN_DEVICE void finish_rows(RowTotals& totals, int /* first_row */) const {
#pragma unroll
    for (float& scale : totals.out_scale) scale *= value_descale_;
  }

 private:
  const fmhagen_fp8& fp8_;
  float score_descale_;
  float value_descale_;
  bool is_aligned_;
};

}  // namespace fmhagen::cuda::portable
