// What a consumer warpgroup does in each backward pass. No barrier orders the two groups: they
// settle half a step apart, so that one's products run under the other's exponentials.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/bwd_steps.cuh"

namespace fmhagen::cuda::sm90 {

// dq of the fused pass. It needs both groups' score gradients, so it runs one step late and neither
// group waits for the other. Each group computes one 64 x 64 block.
template <class Config>
class LateDq {
 public:
  using Steps = BwdSteps<Config>;

  FMHAGEN_DEVICE explicit LateDq(Steps& steps) : steps_(steps), shared_(steps.shared) {}

  FMHAGEN_DEVICE void open_tile() {
    const fmhagen_shape& shape = steps_.params.args.shape;
    const Rows queries = query_rows(shape, steps_.sequence);
    first_row_ = steps_.params.scratch.first_row(shape, queries, steps_.sequence, 0);
  }

  // The fence waits for the stores. With 128 queries a step, it pays to start the products first.
  template <class Start>
  FMHAGEN_DEVICE void hand_over(const typename Steps::Rounded& gradients, Start start_products) {
    Barrier& filled = shared_.handover_ring.acquire(steps_.step);
    shared_.handover[shared_.handover_ring.stage(steps_.step)].store(gradients, steps_.warp_row);
    if constexpr (kSplitsQueries) start_products();
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) filled.arrive();
    if constexpr (!kSplitsQueries) start_products();
  }

  FMHAGEN_DEVICE void start(Fragment<kGroupRows>& dq) {
    static_assert(Config::kBlock * Steps::Shared::HeldQk::kPanels * kPanelColumns ==
                  kBwdGroups * kGroupRows * kGroupRows);
    shared_.handover_ring.wait(steps_.step - 1);
    const auto& gradients = shared_.handover[shared_.handover_ring.stage(steps_.step - 1)];
    begin_products();
    multiply<typename Config::Element, Steps::Shared::kTileRows>(
        dq, summing_rows(gradients, 0, query_offset()), summing_rows(shared_.held_qk, 0, column()),
        false);
    commit_products();
  }

  FMHAGEN_DEVICE void add(Fragment<kGroupRows>& dq) {
    const BackwardScratch& scratch = steps_.params.scratch;
    shared_.handover_ring.release_as_warp(steps_.step - 1);
    if (!scratch.sums_dq()) return write(dq);
    float* sums = scratch.dq_at(first_row_ + head_ * scratch.head_rows + query_, column());
    auto& stage = shared_.dq[steps_.warp];
    const auto fill = [&] {
#pragma unroll
      for (int group = 0; group < dq.kSize / BackwardScratch::kGroupValues; ++group) {
        const float* at = dq.at + group * BackwardScratch::kGroupValues;
        stage[group][lane_index()] = {at[0], at[1], at[2], at[3]};
      }
    };
    send_from_shared(fill, [&] { add_floats(sums, stage, sizeof(stage)); });
  }

  // Notes where the current step's dq belongs.
  FMHAGEN_DEVICE void remember_rows() {
    head_ = steps_.head;
    query_ =
        steps_.block * Config::kBlock + query_offset() + steps_.warp % kGroupWarps * kFragmentRows;
  }

 private:
  static constexpr bool kSplitsQueries = Config::kBlock == kBwdGroups * kGroupRows;

  FMHAGEN_DEVICE int share() const { return steps_.warp / kGroupWarps * kGroupRows; }
  FMHAGEN_DEVICE int query_offset() const { return kSplitsQueries ? share() : 0; }
  FMHAGEN_DEVICE int column() const { return kSplitsQueries ? 0 : share(); }

  // Where the tile holds all the keys, its share is the whole of dq.
  FMHAGEN_DEVICE void write(Fragment<kGroupRows>& dq) const {
    const fmhagen_bwd_args& args = steps_.params.args;
    const Rows queries = query_rows(args.shape, steps_.sequence);
    dq.scale_rows({args.scores.scale, args.scores.scale});
    store_rows(queries.in<typename Config::Element>(args.dq, head_) + query_ * args.dq.seq_stride +
                   column(),
               args.dq.seq_stride, queries.length - query_, args.shape.hdim - column(), dq);
    __syncwarp();
  }

  Steps& steps_;
  typename Steps::Shared& shared_;
  int64_t first_row_;
  int head_;
  int query_;  // the warp's first
};

// Pass::fused and Pass::keys.
template <class Config>
FMHAGEN_DEVICE void consume_keys(BwdSteps<Config>& steps) {
  using Steps = BwdSteps<Config>;
  constexpr bool kFused = Config::kPass == Pass::fused;
  Fragment<Config::kHeadDim> dk;
  Fragment<Config::kHeadDimV> dv;
  LateDq<Config> late_dq(steps);

  const auto step = [&](auto has_late_dq) {
    typename Steps::Scores scores, gradients;
    typename Steps::Rounded weights, rounded_gradients;
    steps.get_weights_and_their_gradients(scores, weights, gradients);
    steps.to_score_gradients(gradients, scores, weights, rounded_gradients);
    steps.start_dv(dv, weights);
    Fragment<kGroupRows> dq;
    const auto start_dq_and_dk = [&] {
      if constexpr (decltype(has_late_dq)::kValue) late_dq.start(dq);
      steps.start_dqk(dk, rounded_gradients);
    };
    if constexpr (kFused) {
      late_dq.hand_over(rounded_gradients, start_dq_and_dk);
    } else {
      start_dq_and_dk();
    }
    wait_products<1>(dv, weights);
    steps.release_v();
    if constexpr (decltype(has_late_dq)::kValue) {
      pin(dq);
      late_dq.add(dq);
    }
    if constexpr (kFused) late_dq.remember_rows();
    wait_products<0>(dk, rounded_gradients);
    steps.release_qk();
  };

  steps.for_each_tile([&] {
    dk.fill(0.0f);
    dv.fill(0.0f);
    steps.holding_tile([&] {
      if constexpr (kFused) {
        late_dq.open_tile();
        step(Constant<false>{});
        while (steps.advance()) step(Constant<true>{});
        Fragment<kGroupRows> dq;
        late_dq.start(dq);
        wait_products<0>(dq);
        late_dq.add(dq);
      } else {
        do step(Constant<false>{});
        while (steps.advance());
      }
    });
    if (!steps.sum_parts(dk, dv)) return;
    steps.write_dv(dv);
    steps.write_dqk(dk);
  });
  if (kFused && elect_one()) wait_stores_done();
}

// The first group of Pass::wide_keys: weights and dv.
template <class Config>
FMHAGEN_DEVICE void consume_wide_values(BwdSteps<Config>& steps) {
  using Steps = BwdSteps<Config>;
  auto& ring = steps.shared.handover_ring;
  Fragment<Config::kHeadDimV> dv;
  steps.for_each_tile([&] {
    dv.fill(0.0f);
    steps.holding_tile([&] {
      do {
        typename Steps::Scores scores;
        typename Steps::Rounded weights, for_dk;
        steps.start_scores(scores);
        wait_products<0>(scores);
        steps.to_weights(scores, weights);
        for_dk.template pack<typename Config::Element>(scores);
        Barrier& filled = ring.acquire(steps.step);
        steps.shared.handover[ring.stage(steps.step)].store(for_dk, steps.warp_row);
        filled.arrive();
        steps.release_qk();
        steps.wait_v();
        steps.start_dv(dv, weights);
        wait_products<0>(dv, weights);
        steps.release_v();
      } while (steps.advance());
    });
    if (steps.sum_parts(dv)) steps.write_dv(dv);
  });
}

// The second group of Pass::wide_keys: score gradients and dk.
template <class Config>
FMHAGEN_DEVICE void consume_wide_keys(BwdSteps<Config>& steps) {
  using Steps = BwdSteps<Config>;
  auto& ring = steps.shared.handover_ring;
  Fragment<Config::kHeadDim> dk;
  steps.for_each_tile([&] {
    dk.fill(0.0f);
    steps.holding_tile([&] {
      do {
        typename Steps::Scores weights, gradients;
        typename Steps::Rounded rounded;
        steps.start_weight_gradients(gradients);
        ring.wait(steps.step);
        steps.shared.handover[ring.stage(steps.step)].load(rounded, steps.warp_row);
        rounded.template unpack<typename Config::Element>(weights);
        wait_products<0>(gradients);
        steps.to_score_gradients(gradients, weights, rounded, rounded);
        steps.wait_qk();
        steps.start_dqk(dk, rounded);
        ring.release(steps.step);
        steps.release_v();
        wait_products<0>(dk, rounded);
        steps.release_qk();
      } while (steps.advance());
    });
    if (steps.sum_parts(dk)) steps.write_dqk(dk);
  });
}

// Pass::queries.
template <class Config>
FMHAGEN_DEVICE void consume_queries(BwdSteps<Config>& steps) {
  using Steps = BwdSteps<Config>;
  Fragment<Config::kHeadDim> dq;
  steps.for_each_tile([&] {
    dq.fill(0.0f);
    steps.holding_tile([&] {
      do {
        typename Steps::Scores scores, gradients;
        typename Steps::Rounded rounded;
        steps.get_weights_and_their_gradients(scores, rounded, gradients);
        steps.release_v();
        steps.to_score_gradients(gradients, scores, rounded, rounded);
        steps.start_dqk(dq, rounded);
        wait_products<0>(dq, rounded);
        steps.release_qk();
      } while (steps.advance());
    });
    steps.write_dqk(dq);
  });
}

template <class Config>
FMHAGEN_DEVICE void consume_bwd(const typename BwdShared<Config>::Params& params,
                                BwdShared<Config>& shared, int warp) {
  BwdSteps<Config> steps(params, shared, warp);
  if constexpr (Config::kPass == Pass::queries) {
    consume_queries(steps);
  } else if constexpr (Config::kPass != Pass::wide_keys) {
    consume_keys(steps);
  } else if (warp < kGroupWarps) {
    consume_wide_values(steps);
  } else {
    consume_wide_keys(steps);
  }
}

}  // namespace fmhagen::cuda::sm90
