// What a consumer warpgroup does in each backward pass. No barrier orders the two groups: they
// settle half a step apart, so that one's products run under the other's exponentials.
#pragma once

#include "cuda/sm90/bwd_late_dq.cuh"

namespace fmhagen::cuda::sm90 {

// Pass::fused and Pass::keys.
template <class Config>
FMHAGEN_DEVICE void consume_keys(BwdSteps<Config>& steps) {
  using Steps = BwdSteps<Config>;
  constexpr bool kFused = Config::kPass == Pass::fused;
  Fragment<Config::kHeadDim> dk;
  Fragment<Config::kHeadDimV> dv;
  LateDq<Config> late_dq(steps);

  const auto step = [&](auto has_late_dq) {
    constexpr bool kHasLateDq = decltype(has_late_dq)::kValue;
    typename Steps::Scores scores, gradients;
    typename Steps::Rounded weights, rounded_gradients;
    steps.get_weights_and_their_gradients(scores, weights, gradients);
    steps.to_score_gradients(gradients, scores, weights, rounded_gradients);
    steps.start_dv(dv, weights);
    Fragment<kGroupRows> dq;
    if constexpr (kHasLateDq) late_dq.take_over();
    if constexpr (kFused) late_dq.hand_over(rounded_gradients);
    if constexpr (kHasLateDq) late_dq.start(dq);
    steps.start_dqk(dk, rounded_gradients);
    wait_products<1>(dv, weights);
    steps.release_v();
    if constexpr (kHasLateDq) {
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
        late_dq.take_over();
        late_dq.start(dq);
        wait_products<0>(dq);
        late_dq.add(dq);
      } else {
        do step(Constant<false>{});
        while (steps.advance());
      }
    });
    if (steps.sum_parts(dk, dv)) {
      steps.write_dv(dv);
      steps.write_dqk(dk);
    }
    if constexpr (kFused) late_dq.close_tile();
  });
  if constexpr (kFused) late_dq.close();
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
