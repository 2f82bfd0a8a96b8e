// The MLA kernel's score warpgroup: q.k and the softmax. It keeps most of q in registers, which
// halves what the product reads from shared memory and leaves room there for a third block of keys.
#pragma once

#include "cuda/common/store_rows.cuh"
#include "cuda/sm90/mla_shared.cuh"

namespace fmhagen::cuda::sm90 {

template <class T, class Keys>
class MlaScores {
 public:
  FMHAGEN_DEVICE MlaScores(const typename Keys::Params& params, MlaShared& shared,
                           const Split& split)
      : plan_(params.plan),
        shared_(shared),
        split_(split),
        keys_(params, shared, split),
        warp_row_(warp_index() * kFragmentRows) {}

  FMHAGEN_DEVICE void run(PipelinePosition& position) {
    keys_.start_scores(position, warp_row_ / kFragmentRows);
    load_queries(position);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) keys_.set_row(r, own_row(r));
#pragma unroll 1
    for (int block = keys_.blocks.begin; block < keys_.blocks.end; ++block, ++position.count) {
      softmax_step(block, position);
    }
    finish(position.previous());
  }

 private:
  using Box = LatentTile::Box;
  static constexpr int kSteps = Keys::kChannels / kMmaDepth;
  static constexpr int kRegisterSteps = kSteps - QueryTail::kSteps;

  FMHAGEN_DEVICE int own_row(int r) const {
    return split_.rows(plan_, SplitBlock::of(plan_).tile).begin + warp_row_ + thread_row() +
           r * kRowGap;
  }

  // Each lane reads 16 bytes of every 16 x 16 block, and its quad sorts them into an operand.
  FMHAGEN_DEVICE void load_queries(PipelinePosition position) {
    const int r = lane_index() % kThreadRows;
    const int half = lane_index() / kThreadRows % 2;
    const QueryRow row = QueryRow::of(plan_, 0, lesser(own_row(r), split_.sequence.rows - 1));
    const T* source = row.in<T>(plan_.args.q, split_.sequence.queries) + half * kVectorElements;
    uint4 vectors[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      vectors[step] = *reinterpret_cast<const uint4*>(source + step * kMmaDepth);
    }
    if (position.count > 0) totals_read_barrier().sync();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step < kRegisterSteps) {
        memcpy(q_.step[step], &vectors[step], kVectorBytes);
        transpose_quad(q_.step[step]);
      } else {
        shared_.q_tail
            .vectors[step - kRegisterSteps][half][warp_row_ + thread_row() + r * kRowGap] =
            vectors[step];
      }
    }
    pin(q_);
    fence_async_proxy();
    score_group_barrier().sync();
  }

  FMHAGEN_DEVICE void softmax_step(int block, PipelinePosition position) {
    LatentTile& tile = shared_.tiles[position.stage()];
    MlaStage& stage = shared_.stages[position.stage()];
    Fragment<kMlaBlockKeys> scores;
    stage.filled.wait(position.parity());
    keys_.acquire_copies();
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t k = tile.operand<false>(0, step);
      if (step < kRegisterSteps) {
        Wgmma<kMlaBlockKeys>::run<T, false>(scores, q_.step[step], k, step > 0);
      } else {
        Wgmma<kMlaBlockKeys>::run<T, false, false>(
            scores, shared_.q_tail.operand(step - kRegisterSteps), k, true);
      }
    }
    commit_products();
    // The previous block's p.v is released only now, so that it runs during this block's softmax.
    if (block > keys_.blocks.begin)
      shared_.stages[position.previous().stage()].weights_ready.arrive();
    wait_products<0>(scores);

    keys_.mask(scores, stage, block);
    softmax_.step(scores, plan_.args.scores.scale * kLog2e);
    PackedFragment<kMlaBlockKeys> weights;
    weights.template pack<T>(scores);
    score_group_barrier().sync();
    const int row = warp_row_ + matrix_lane_row();
    const uint32_t first =
        tile.boxes[row / Box::kRows].address(row % Box::kRows, kLatentDim + matrix_lane_column());
#pragma unroll
    for (int i = 0; i < weights.kSteps; ++i) {
      store_matrix(first ^ (i * kMmaDepth * kElementBytes), weights.step[i]);
    }
    if (thread_column() == 0) {
      stage.correction[threadIdx.x / kQuadLanes] = {softmax_.correction(0), softmax_.correction(1)};
    }
    fence_async_proxy();
  }

  FMHAGEN_DEVICE void finish(PipelinePosition position) {
    MlaStage& last = shared_.stages[position.stage()];
    shared_.totals[threadIdx.x / kQuadLanes] = keys_.totals(softmax_, own_row(0));
    keys_.clear_unused_slots(shared_.tiles[position.stage()]);
    last.weights_ready.arrive();
  }

  const SplitPlan& plan_;
  MlaShared& shared_;
  const Split& split_;
  Keys keys_;
  const int warp_row_;
  PackedFragment<kRegisterSteps * kMmaDepth> q_;
  OnlineSoftmax<> softmax_;
};

}  // namespace fmhagen::cuda::sm90
