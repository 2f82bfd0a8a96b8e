// The fused pass's spare warps, which look after the fp32 sums of dq while the consumers compute.
//
// Zeroing the sums before the main kernel and rounding them after it would each take a trip through
// memory. So the first share to reach a block of sums is stored rather than added, and a head's
// sums are rounded as soon as its tiles are done, while they are still in L2.
#pragma once

#include "cuda/common/bwd_write_dq.cuh"
#include "cuda/sm90/bwd_shared.cuh"

namespace fmhagen::cuda::sm90 {

// One thread, which sends one consumer group's shares of dq to the sums.
template <class Config>
FMHAGEN_DEVICE void send_dq(const typename BwdShared<Config>::Params& params,
                            BwdShared<Config>& shared, int group) {
  const BackwardScratch& scratch = params.scratch;
  const auto& share = shared.dq[group];
  Ring<1>& ring = shared.dq_rings[group];
#pragma unroll 1
  for (uint32_t count = 0;; ++count) {
    ring.wait(count);
    const DqMessage message = shared.dq_messages[group];
    if (message.kind != DqMessage::send_share) {
      ring.release(count);
      wait_stores_done();
      if (message.kind == DqMessage::stop) return shared.senders_stopped.arrive();
      increment_releasing(params.tiles_sent + message.index);
      continue;
    }
    fence_async_proxy();
    int* state = scratch.dq_states + message.index;
    int found = raise_acquiring(state, DqState::storing);
    // The thread that stores is running and waits for nobody, so this wait is short.
    while (found == DqState::storing) found = load_acquiring(state);
    const bool is_first = found == DqState::untouched;
    float* sums = scratch.dq + int64_t{message.index} * BackwardScratch::kBlockFloats;
    fence_async_proxy_global();
    is_first ? store_bytes(sums, share, sizeof(share)) : add_floats(sums, share, sizeof(share));
    commit_stores();
    wait_stores_read();
    ring.release(count);
    if (is_first) {
      wait_stores_done();
      increment_releasing(state);  // to DqState::summing
    }
  }
}

// One warp, which follows the schedule and writes dq for the heads that are complete. It gives up
// when its own block ends, so it holds nothing up; finish_backward_kernel writes what is left.
template <class Config>
class EarlyDqWriter {
 public:
  FMHAGEN_DEVICE EarlyDqWriter(const typename BwdShared<Config>::Params& params,
                               BwdShared<Config>& shared)
      : params_(params), shared_(shared) {}

  FMHAGEN_DEVICE void run() {
    const Schedule& schedule = params_.schedule;
    // In a single wave every head ends with the kernel.
    if (!schedule.needs_counter()) return;
#pragma unroll 1
    for (int ticket = blockIdx.x; ticket < schedule.tickets(); ticket += gridDim.x) {
      Job job;
      if (!schedule.find(ticket, job)) continue;
      if (!wait_for_head(job) || !write_queries_of(job)) return;
    }
  }

 private:
  static constexpr int kPollNanoseconds = 2000;
  static constexpr int kRows = BackwardScratch::kBlockRows;
  static constexpr int kColumns = BackwardScratch::kBlockColumns;
  static constexpr int kColumnsAtOnce = BwdShared<Config>::kHasSpareRegisters ? 32 : 16;
  static constexpr int kParts = kColumns / kColumnsAtOnce;

  FMHAGEN_DEVICE bool wait_for_head(const Job& job) const {
    const int* sent = params_.tiles_sent + params_.schedule.flat_head(job);
    while (warp_uniform(load_acquiring(sent)) < job.ranks * kBwdGroups) {
      if (warp_uniform(shared_.senders_stopped.ends_within(0, kPollNanoseconds))) return false;
    }
    return true;
  }

  // A head's tiles of keys take its blocks of queries in turn.
  FMHAGEN_DEVICE bool write_queries_of(const Job& job) const {
    const fmhagen_shape& shape = params_.args.shape;
    const HeadSplit split = params_.split;
    const Rows queries = query_rows(shape, job.sequence);
    const Range heads = split.heads(job.head / split.parts, job.head % split.parts);
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int first = job.rank * kRows; first < queries.length; first += job.ranks * kRows) {
#pragma unroll 1
        for (int column = 0; column < shape.hdim; column += kColumns) {
          if (warp_uniform(shared_.senders_stopped.is_over(0))) return false;
          write_block({job.sequence, head, queries, first}, column);
        }
      }
    }
    return true;
  }

  FMHAGEN_DEVICE void write_block(const GridTile& tile, int column) const {
    const BackwardScratch& scratch = params_.scratch;
    const int64_t row =
        scratch.first_row(params_.args.shape, tile.rows, tile.sequence, tile.head) + tile.first;
    int* state = scratch.dq_states + scratch.dq_block(row, column);
    if (warp_uniform(*state) != DqState::summing) return;
#pragma unroll 1
    for (int part = 0; part < kRows / kFragmentRows * kParts; ++part) {
      const int down = part / kParts * kFragmentRows;
      const int across = column + part % kParts * kColumnsAtOnce;
      Fragment<kColumnsAtOnce> sums;
      BackwardScratch::load_dq(sums, scratch.dq_at(row + down, across));
      write_dq<typename Config::Element>(params_.args, tile.rows, tile.head, tile.first + down,
                                         across, sums);
    }
    if (elect_one()) *state = DqState::written;
  }

  const typename BwdShared<Config>::Params& params_;
  BwdShared<Config>& shared_;
};

}  // namespace fmhagen::cuda::sm90
