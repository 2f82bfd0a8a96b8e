// Applies a call's score policies (common/score_policy.h) and its dropout to fragments.
//
// Forward:  apply, mask_scores, OnlineSoftmax, drop.
// Backward: apply, mask_scores, and then softmax_backward.cuh.
#pragma once

#include "common/block_states.h"
#include "common/score_policy.h"
#include "common/status.h"
#include "cuda/common/dropout.cuh"
#include "cuda/common/softmax.cuh"

namespace fmhagen::cuda {

// Which of our own policies a kernel is compiled for. `softcap` always caps; the later ones look at
// the call.
enum class Features {
  none,
  softcap,
  softcap_or_alibi,
  additive,  // bias, ALiBi and dropout, none of which needs registers for a derivative
  all,
};

// Stands in for the struct that is generated from a user's score_mod and mask_mod.
struct NoMods {
  static constexpr bool kHasScoreMod = false, kHasMaskMod = false;
  static constexpr bool kHasDerivative = false, kHasCaptureGradients = false;

  static Status check(const fmhagen_mods&) { return {}; }

  template <class Args>
  static NoMods of(const Args&) {
    return {};
  }
};

// What the backward pass needs to know of how scores came about. A part that a kernel does not read
// costs it nothing.
template <int Columns>
struct ScoreHistory {
  Fragment<Columns> softcap_derivative;
  Fragment<Columns> mod_input;
  Fragment<Columns> mod_derivative;
};

template <class Policy, int Columns, bool Transposed>
FMHAGEN_DEVICE void apply_to_fragment(const Policy& policy, Fragment<Columns>& scores,
                                      const ScorePlace<Transposed>& place,
                                      Fragment<Columns>& derivatives) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) {
    scores.at[i] =
        apply_policy(policy, scores.at[i], place.template site<Columns>(i), derivatives.at[i]);
  }
}

// For the policies that read the call's bias. `to_bias` turns one of its elements into a float.
template <class Element, class Policy, int Columns, bool Transposed, class ToBias>
FMHAGEN_DEVICE void apply_bias(const Policy& policy, const fmhagen_score_tensor& bias,
                               Fragment<Columns>& scores, const ScorePlace<Transposed>& place,
                               ToBias to_bias) {
  place.template read_elements<Columns, Element>(bias, [&](int i, Element element) {
    float derivative = 1.0f;
    scores.at[i] = apply_policy(policy, scores.at[i],
                                place.template site<Columns>(i, to_bias(element)), derivative);
  });
}

// The masks that BlockState speaks of.
template <bool kHasBias, class Mods, int Columns, bool Transposed>
FMHAGEN_DEVICE void apply_masks(int bias_kind, const fmhagen_score_tensor& bias, const Mods& mods,
                                Fragment<Columns>& scores, const ScorePlace<Transposed>& place) {
  if constexpr (kHasBias) {
    if (bias_kind == FMHAGEN_BIAS_KIND_MASK) {
      apply_bias<uint8_t>(BooleanBias{}, bias, scores, place,
                          [](uint8_t seen) { return seen ? 0.0f : -kInfinity; });
    }
  }
  if constexpr (Mods::kHasMaskMod) {
    Fragment<Columns> unused;
    apply_to_fragment(mods.mask, scores, place, unused);
  }
}

// A kernel parameter.
template <class T, Features kFeatures, class UserMods = NoMods>
class Scoring {
 public:
  using Mods = UserMods;
  static constexpr bool kHasBias = kFeatures == Features::additive || kFeatures == Features::all;
  static constexpr bool kHasDropout = kHasBias;
  static constexpr bool kHasSoftcap =
      kFeatures != Features::none && kFeatures != Features::additive;
  static constexpr bool kHasDerivative = kHasSoftcap || Mods::kHasDerivative;
  static constexpr bool kHasMods = !kIsSame<Mods, NoMods>;
  static constexpr bool kHasBlockStates = kHasBias || kHasMods;
  static constexpr ScoreUnits kUnits =
      kHasBias || Mods::kHasScoreMod ? ScoreUnits::natural : ScoreUnits::log2;

  using Softmax = OnlineSoftmax<kUnits>;

  template <class Args>
  static Scoring of(const Args& args) {
    Scoring scoring;
    CallPolicies& policies = scoring.policies_ = CallPolicies::of(args.scores);
    const float scale = scoring.scale_ = args.scores.scale;
    // Softcap comes first, and so can take the scale into its own factor.
    policies.softcap.inverse_cap *= scale;
    scoring.scale_log2_ =
        policies.softcap.cap > 0 || policies.alibi.slopes ? kLog2e : scale * kLog2e;
    scoring.mods_ = Mods::of(args);
    if constexpr (kHasBias) {
      policies.bias_kind = args.bias_kind;
      scoring.bias_ = args.bias;
      scoring.heads_ = args.shape.heads;
      scoring.dropout_ = args.dropout;
      scoring.dropout_gain_ = 1.0f / (1.0f - args.dropout.p);
    }
    return scoring;
  }

  // Whether a score can be so large that it rounds the log of the row sum out of the LSE.
  bool may_be_huge() const {
    const int bias = policies_.bias_kind;
    return Mods::kHasScoreMod || bias == FMHAGEN_BIAS_KIND_SAME || bias == FMHAGEN_BIAS_KIND_FP32;
  }

  FMHAGEN_DEVICE const Mods& mods() const { return mods_; }

  // What the softmax must still multiply the scores by, after apply().
  FMHAGEN_DEVICE float scale_log2() const { return scale_log2_; }

  // Dropout leaves the kept weights as they are. The kernel multiplies out and dv by this.
  FMHAGEN_DEVICE float dropout_gain() const { return kHasDropout ? dropout_gain_ : 1.0f; }
  FMHAGEN_DEVICE bool drops() const { return kHasDropout && dropout_.p > 0.0f; }

  // Turns q.k into scores, in a block of this state. The masks come last, so that no transform can
  // bring a hidden score back.
  template <int Columns, bool Transposed>
  FMHAGEN_DEVICE void apply(Fragment<Columns>& scores, const ScorePlace<Transposed>& place,
                            BlockState state, ScoreHistory<Columns>& history) const {
    history.softcap_derivative.fill(1.0f);
    history.mod_derivative.fill(1.0f);
    apply_own_transforms(scores, place, history.softcap_derivative);
    history.mod_input = scores;
    if constexpr (Mods::kHasScoreMod) {
      apply_to_fragment(mods_.score, scores, place, history.mod_derivative);
      if constexpr (kHasBias) keep_hidden(scores, history.mod_input);
    }
    if (state != BlockState::full) {
      apply_masks<kHasBias>(policies_.bias_kind, bias_, mods_, scores, place);
    }
  }

  template <int Columns, bool Transposed>
  FMHAGEN_DEVICE void apply(Fragment<Columns>& scores, const ScorePlace<Transposed>& place,
                            BlockState state = BlockState::partial) const {
    ScoreHistory<Columns> unused;
    apply(scores, place, state, unused);
  }

  // Zeroes the dropped weights, and calls visit(i, kept) for each. Only if drops().
  template <int Columns, bool Transposed, class Visit>
  FMHAGEN_DEVICE void drop(PackedFragment<Columns>& weights, const ScorePlace<Transposed>& place,
                           Visit visit) const {
    if constexpr (kHasDropout) drop_weights(weights, dropout_, heads_, place, visit);
  }

  template <int Columns, bool Transposed>
  FMHAGEN_DEVICE void drop(PackedFragment<Columns>& weights,
                           const ScorePlace<Transposed>& place) const {
    if (drops()) drop(weights, place, [](int, bool) {});
  }

 private:
  // What a bias of -inf has hidden stays hidden, whatever the score_mod made of it.
  template <int Columns>
  static FMHAGEN_DEVICE void keep_hidden(Fragment<Columns>& scores,
                                         const Fragment<Columns>& before) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (before.at[i] == -kInfinity) scores.at[i] = -kInfinity;
    }
  }

  // In log2 units, a call with none of these keeps its raw products, which the softmax scales.
  template <int Columns, bool Transposed>
  FMHAGEN_DEVICE void apply_own_transforms(Fragment<Columns>& scores,
                                           const ScorePlace<Transposed>& place,
                                           Fragment<Columns>& derivatives) const {
    constexpr bool kNatural = kUnits == ScoreUnits::natural;
    if constexpr (kFeatures == Features::none) {
      if constexpr (kNatural) scores.scale_rows({scale_, scale_});
    } else if constexpr (kFeatures == Features::softcap) {
      apply_to_fragment(policies_.softcap, scores, place, derivatives);
    } else {
      const bool capped = kHasSoftcap && policies_.softcap.cap > 0;
      if (!kNatural && !capped && !policies_.alibi.slopes) return;
      if (!capped) scores.scale_rows({scale_, scale_});
      policies_.for_each([&](auto policy) {
        using Policy = decltype(policy);
        if constexpr (kIsSame<Policy, Alibi> || (kHasSoftcap && kIsSame<Policy, Softcap>)) {
          apply_to_fragment(policy, scores, place, derivatives);
        } else if constexpr (kHasBias && kIsSame<Policy, AdditiveBias>) {
          if (policies_.bias_kind == FMHAGEN_BIAS_KIND_FP32) {
            apply_bias<float>(policy, bias_, scores, place, [](float bias) { return bias; });
          } else {
            apply_bias<T>(policy, bias_, scores, place, [](T bias) { return to_float(bias); });
          }
        }
      });
    }
  }

  CallPolicies policies_;
  float scale_;
  float scale_log2_;
  int heads_ = 0;
  fmhagen_score_tensor bias_ = {};
  fmhagen_dropout dropout_ = {};
  float dropout_gain_ = 1.0f;
  Mods mods_;
};

}  // namespace fmhagen::cuda
