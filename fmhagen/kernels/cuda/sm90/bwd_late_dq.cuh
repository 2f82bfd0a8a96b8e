// dq of the fused pass. It needs both groups' score gradients, so it runs one step late and neither
// group waits for the other. Each group computes one 64 x 64 block.
#pragma once

#include "cuda/common/bwd_write_dq.cuh"
#include "cuda/sm90/bwd_steps.cuh"

namespace fmhagen::cuda::sm90 {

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

  FMHAGEN_DEVICE void hand_over(const typename Steps::Rounded& gradients) {
    Barrier& filled = shared_.handover_ring.acquire(steps_.step);
    shared_.handover[shared_.handover_ring.stage(steps_.step)].store(gradients, steps_.warp_row);
    __syncwarp();
    if (elect_one()) filled.arrive();
  }

  // Waits for the previous step's gradients. Their readers fence them, since a fence waits for the
  // thread's own stores, and by now those are done.
  FMHAGEN_DEVICE void take_over() {
    shared_.handover_ring.wait(steps_.step - 1);
    fence_async_proxy();
  }

  FMHAGEN_DEVICE void start(Fragment<kGroupRows>& dq) {
    static_assert(Config::kBlock * Steps::Shared::HeldQk::kPanels * kPanelColumns ==
                  kBwdGroups * kGroupRows * kGroupRows);
    const auto& gradients = shared_.handover[shared_.handover_ring.stage(steps_.step - 1)];
    begin_products();
    multiply<typename Config::Element, Steps::Shared::kTileRows>(
        dq, summing_rows(gradients, 0, query_offset()), summing_rows(shared_.held_qk, 0, column()),
        false);
    commit_products();
  }

  // Passes the group's share to its sender: see bwd_dq_sums.cuh.
  FMHAGEN_DEVICE void add(Fragment<kGroupRows>& dq) {
    const BackwardScratch& scratch = steps_.params.scratch;
    shared_.handover_ring.release_as_warp(steps_.step - 1);
    if (!scratch.sums_dq()) return write(dq);
    Barrier& filled = acquire_sender();
    auto& share = shared_.dq[group()][steps_.warp % kGroupWarps];
#pragma unroll
    for (int vector = 0; vector < dq.kSize / BackwardScratch::kGroupValues; ++vector) {
      const float* at = dq.at + vector * BackwardScratch::kGroupValues;
      share[vector][lane_index()] = {at[0], at[1], at[2], at[3]};
    }
    const int64_t row = first_row_ + head_ * scratch.head_rows + query_;
    give({DqMessage::send_share, scratch.dq_block(row, column())}, filled);
  }

  FMHAGEN_DEVICE void close_tile() { tell_sender({DqMessage::count_tile, steps_.flat_head}); }
  FMHAGEN_DEVICE void close() { tell_sender({DqMessage::stop}); }

  // Notes where the current step's dq belongs.
  FMHAGEN_DEVICE void remember_rows() {
    head_ = steps_.head;
    query_ =
        steps_.block * Config::kBlock + query_offset() + steps_.warp % kGroupWarps * kFragmentRows;
  }

 private:
  static constexpr bool kSplitsQueries = Config::kBlock == kBwdGroups * kGroupRows;

  FMHAGEN_DEVICE int group() const { return steps_.warp / kGroupWarps; }
  FMHAGEN_DEVICE int query_offset() const { return kSplitsQueries ? group() * kGroupRows : 0; }
  FMHAGEN_DEVICE int column() const { return kSplitsQueries ? 0 : group() * kGroupRows; }

  FMHAGEN_DEVICE Barrier& acquire_sender() {
    return shared_.dq_rings[group()].acquire(messages_++);
  }

  FMHAGEN_DEVICE void give(DqMessage message, Barrier& filled) {
    if (threadIdx.x % kGroupThreads == 0) shared_.dq_messages[group()] = message;
    filled.arrive();
  }

  FMHAGEN_DEVICE void tell_sender(DqMessage message) {
    if (steps_.params.scratch.sums_dq()) give(message, acquire_sender());
  }

  // Where the tile holds all the keys, its share is the whole of dq.
  FMHAGEN_DEVICE void write(Fragment<kGroupRows>& dq) const {
    const fmhagen_bwd_args& args = steps_.params.args;
    const Rows queries = query_rows(args.shape, steps_.sequence);
    write_dq<typename Config::Element>(args, queries, head_, query_, column(), dq);
    __syncwarp();
  }

  Steps& steps_;
  typename Steps::Shared& shared_;
  uint32_t messages_ = 0;
  int64_t first_row_;
  int head_;
  int query_;  // the warp's first
};

}  // namespace fmhagen::cuda::sm90
