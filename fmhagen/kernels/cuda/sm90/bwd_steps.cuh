// The pieces from which each backward pass builds its step, for one consumer warpgroup.
#pragma once

#include "cuda/common/store_rows.cuh"
#include "cuda/common/window_mask.cuh"
#include "cuda/sm90/bwd_shared.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
class BwdSteps {
 public:
  using T = typename Config::Element;
  using Shared = BwdShared<Config>;
  static constexpr int kBlock = Config::kBlock;
  static constexpr bool kHoldsKeys = Shared::kHoldsKeys;
  using Scoring = typename Config::Scoring;
  using Lse = typename Shared::Lse;
  // The derivative is folded into the weights, which leaves no plain score gradient for dbias.
  static_assert(!(Scoring::kHasBias && Scoring::kHasDerivative));
  static_assert(!Scoring::Mods::kHasDerivative || !Scoring::kHasSoftcap);
  static_assert(!Scoring::kHasBias || Config::kPass == Pass::fused);

  using Scores = Fragment<kBlock>;
  using Rounded = PackedFragment<kBlock>;

  const typename Shared::Params& params;
  Shared& shared;
  const int warp;
  const int warp_row;  // in the held tile
  uint32_t step = 0;   // counts on across tiles
  int sequence;
  int flat_head;           // the schedule's
  BlockWalk<kBlock> walk;  // the tile's blocks, and which of them this warp must mask
  int head;
  int block;

  FMHAGEN_DEVICE BwdSteps(const typename Shared::Params& params, Shared& shared, int warp)
      : params(params),
        shared(shared),
        warp(warp),
        warp_row(warp * kFragmentRows % Shared::kTileRows) {}

  // Calls `work` for each of the block's tiles.
  template <class Work>
  FMHAGEN_DEVICE void for_each_tile(Work work) {
#pragma unroll 1
    for (uint32_t count = 0; open_tile(count); ++count) {
      work();
      // Without this, ptxas takes the whole loop for divergent and drops its uniform registers.
      __syncwarp();
    }
  }

  // Calls `work` with the held tile loaded, unless the tile has no step.
  template <class Work>
  FMHAGEN_DEVICE void holding_tile(Work work) {
    if (steps_left_ == 0) return;
    shared.held_ring.wait(held_count_);
    if constexpr (kKeepsV) shared.held_v.load(kept_v_, warp_row, kSharedV);
    work();
    shared.held_ring.release_as_warp(held_count_++);
    __syncwarp();
  }

  // Moves to the next streamed block; false after the tile's last.
  FMHAGEN_DEVICE bool advance() {
    ++step;
    if (!Shared::kHasLists && ++block == walk.blocks.end) block = walk.blocks.begin, ++head;
    return --steps_left_ > 0;
  }

  FMHAGEN_DEVICE void wait_qk() { shared.qk_ring.wait(step); }
  FMHAGEN_DEVICE void wait_v() { shared.v_ring.wait(step); }
  FMHAGEN_DEVICE void release_qk() { shared.qk_ring.release_as_warp(step); }
  FMHAGEN_DEVICE void release_v() {
    Shared::kThreadsReleaseV ? shared.v_ring.release(step) : shared.v_ring.release_as_warp(step);
  }

  FMHAGEN_DEVICE void start_scores(Scores& scores) {
    wait_qk();
    begin_products();
    multiply_held<Config::kHeadDim>(scores, shared.held_qk, streamed_qk());
    commit_products();
    if constexpr (Shared::kHasLists) {
      const ListedStep listed = shared.listed_steps[shared.qk_ring.stage(step)];
      const Visit visit = Visit::unpack(warp_uniform(listed.visit));
      head = warp_uniform(listed.head), block = visit.block, state_ = visit.state;
    }
  }

  // dout.v, the gradient of the weights.
  FMHAGEN_DEVICE void start_weight_gradients(Scores& gradients) {
    wait_v();
    begin_products();
    multiply_held<kSharedV>(gradients, shared.held_v, streamed_v());
    if constexpr (kKeepsV)
      multiply<T>(gradients, kept_v_, summing_columns(streamed_v(), 0, kSharedV), true);
    commit_products();
  }

  // Gives the weights, rounded. `scores` is left with them times the policies' derivative.
  FMHAGEN_DEVICE void to_weights(Scores& scores, Rounded& weights) {
    ScoreHistory<kBlock> history;
    params.scoring.apply(scores, place(), state_, history);
    if (walk.needs_mask(block)) mask_scores(scores, visible_, block * kBlock);
    const Lse* lse = shared.lse.at[shared.qk_ring.stage(step)];
    recompute_weights(scores, params.scoring, [&](int i) { return query_term(i, lse, row_lse_); });
    weights.template pack<T>(scores);
    through_score_mod<Scoring>(scores, history);
    if constexpr (Scoring::kHasSoftcap) scores.multiply(history.softcap_derivative);
  }

  // The first half of a step, for passes in which one group computes both products. dout.v runs
  // under the exponentials, unless the policies need its registers.
  FMHAGEN_DEVICE void get_weights_and_their_gradients(Scores& scores, Rounded& weights,
                                                      Scores& gradients) {
    start_scores(scores);
    if constexpr (kOverlapsWeights) start_weight_gradients(gradients);
    wait_products<kOverlapsWeights ? 1 : 0>(scores);
    to_weights(scores, weights);
    if constexpr (!kOverlapsWeights) start_weight_gradients(gradients);
    wait_products<0>(gradients);
  }

  // `weights` and `rounded_weights` are what to_weights left. Dropout is applied to the latter.
  FMHAGEN_DEVICE void to_score_gradients(Scores& gradients, const Scores& weights,
                                         Rounded& rounded_weights, Rounded& rounded) {
    const float* delta = shared.delta.at[shared.v_ring.stage(step)];
    score_gradients(gradients, weights, rounded_weights, params.scoring, place(),
                    [&](int i) { return query_term(i, delta, row_delta_); });
    if constexpr (Scoring::kHasBias) add_bias_gradient(params.args.dbias, gradients, place());
    rounded.template pack<T>(gradients);
  }

  FMHAGEN_DEVICE void start_dv(Fragment<Config::kHeadDimV>& dv, Rounded& weights) {
    begin_products(dv, weights);
    multiply<T>(dv, weights, summing_rows(streamed_v()), true);
    commit_products();
  }

  // dk if keys are held, else dq.
  FMHAGEN_DEVICE void start_dqk(Fragment<Config::kHeadDim>& dqk, Rounded& gradients) {
    begin_products(dqk, gradients);
    multiply<T>(dqk, gradients, summing_rows(streamed_qk()), true);
    commit_products();
  }

  // Adds up the blocks that share the tile. True in the one that is left with the totals.
  template <class... Fragments>
  FMHAGEN_DEVICE bool sum_parts(Fragments&... gradients) const {
    if (params.split.parts == 1) return true;
    const typename Shared::Partials sums(params.partial_sums, params.partial_counters,
                                         tile_number_ * Shared::kConsumerWarps + warp,
                                         params.split.parts);
    return sums.combine(part_, [&](auto visit) { (visit(gradients), ...); });
  }

  FMHAGEN_DEVICE void write_dv(Fragment<Config::kHeadDimV>& dv) const {
    const float gain = params.scoring.dropout_gain();
    if (params.scoring.drops()) dv.scale_rows({gain, gain});
    write(params.args.dv, params.args.shape.hdim_v, dv);
  }

  FMHAGEN_DEVICE void write_dqk(Fragment<Config::kHeadDim>& dqk) const {
    dqk.scale_rows({params.args.scores.scale, params.args.scores.scale});
    write(kHoldsKeys ? params.args.dk : params.args.dq, params.args.shape.hdim, dqk);
  }

 private:
  static constexpr bool kOverlapsWeights = !Scoring::kHasBias && !Scoring::kHasDerivative;
  // Steps of 64 queries are bound by shared memory, so the last columns of v stay in registers.
  static constexpr int kKeptV = 32;
  static constexpr bool kKeepsV = Shared::kHasSpareRegisters && kBlock == kGroupRows &&
                                  Config::kHeadDimV % kKeptV == 0 && Config::kHeadDimV > kKeptV;
  static constexpr int kSharedV = Config::kHeadDimV - (kKeepsV ? kKeptV : 0);

  FMHAGEN_DEVICE const auto& streamed_qk() const { return shared.qk[shared.qk_ring.stage(step)]; }
  FMHAGEN_DEVICE const auto& streamed_v() const { return shared.v[shared.v_ring.stage(step)]; }

  FMHAGEN_DEVICE ScorePlace<kHoldsKeys> place() const {
    return ScorePlace<kHoldsKeys>::of(sequence, window_, kHoldsKeys ? head : held_head_, first_row_,
                                      block * kBlock);
  }

  FMHAGEN_DEVICE bool open_tile(uint32_t count) {
    shared.tile_ring.wait(count);
    const HeldTile tile = shared.tile;
    shared.tile_ring.release(count);
    sequence = warp_uniform(tile.sequence);
    if (sequence < 0) return false;
    held_head_ = warp_uniform(tile.head);
    held_rows_ = {warp_uniform(tile.rows.batch),
                  warp_uniform(tile.rows.start + tile.first_row + warp_row),
                  warp_uniform(tile.rows.length - tile.first_row - warp_row)};
    flat_head = warp_uniform(tile.flat_head);
    part_ = warp_uniform(tile.part);
    tile_number_ = warp_uniform(tile.number);
    const int first = tile.first_row + warp_row;
    walk = {warp_uniform(tile.blocks),
            warp_uniform(Shared::walk(tile.window, {first, first + kFragmentRows}).unmasked)};
    first_row_ = warp_uniform(first);
    window_ = {warp_uniform(tile.window.queries), warp_uniform(tile.window.keys),
               warp_uniform(tile.window.diagonal)};
    head = warp_uniform(tile.heads.begin);
    block = walk.blocks.begin;
    steps_left_ = warp_uniform(tile.steps);

    const auto seen = [&](int row) {
      return kHoldsKeys ? tile.window.queries_of(first + row) : tile.window.keys_of(first + row);
    };
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const int row = thread_row() + r * kRowGap;
      visible_[r] = seen(row);
      if constexpr (!kHoldsKeys) {
        const int64_t at =
            params.scratch.first_row(params.args.shape, tile.rows, sequence, held_head_) + first +
            row;
        row_lse_[r] = params.scratch.template lse<Lse>()[at];
        row_delta_[r] = params.scratch.delta[at];
      }
    }
    return true;
  }

  template <int Depth, class Held, class Streamed>
  FMHAGEN_DEVICE void multiply_held(Scores& result, const Held& held, const Streamed& streamed) {
    multiply<T, Depth>(result, summing_columns(held, warp_row / kGroupRows * kGroupRows),
                       summing_columns(streamed), false);
  }

  // A term of value i's query, which is a column if keys are held and else one of the thread's
  // rows.
  template <class Term>
  static FMHAGEN_DEVICE Term query_term(int i, const Term* by_column,
                                        const Term (&by_row)[kThreadRows]) {
    if constexpr (!kHoldsKeys) return by_row[Scores::row_of(i)];
    const Term* even = by_column + thread_column() + Scores::column_of(i & ~1);
    const Neighbours<Term> pair = *reinterpret_cast<const Neighbours<Term>*>(even);
    return pair.at[i % 2];
  }

  template <int Columns>
  FMHAGEN_DEVICE void write(const fmhagen_tensor& tensor, int dim,
                            const Fragment<Columns>& values) const {
    store_rows(held_rows_.in<T>(tensor, held_head_), tensor.seq_stride, held_rows_.length, dim,
               values);
  }

  PackedFragment<kKeptV> kept_v_;
  uint32_t held_count_ = 0;
  int steps_left_;  // in the tile
  BlockState state_ = BlockState::partial;
  int held_head_;
  int part_;
  int tile_number_;
  Rows held_rows_;              // from the warp's first row on
  Range visible_[kThreadRows];  // columns, for each of the thread's rows
  int first_row_;               // the warp's, in the sequence
  Window window_;               // only its lengths and its diagonal
  Lse row_lse_[kThreadRows];
  float row_delta_[kThreadRows];
};

}  // namespace fmhagen::cuda::sm90
