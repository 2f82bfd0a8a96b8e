// A consumer warpgroup of the forward kernel: 64 rows of each tile.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/store_rows.cuh"
#include "cuda/common/window_mask.cuh"
#include "cuda/sm90/fwd_products.cuh"
#include "cuda/sm90/ping_pong.cuh"

namespace fmhagen::cuda::sm90 {

// A group alternates between its softmax and its products, one block's p.v with the next one's q.k.
// The other groups keep the tensor cores busy meanwhile.
template <class Config, class Products = FwdProducts<Config>>
class FwdConsumer {
 public:
  FMHAGEN_DEVICE FwdConsumer(const FwdParams<Config>& params, FwdShared<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        group_(warp / kGroupWarps),
        warp_row_(warp * kFragmentRows),
        ping_pong_(group_) {}

  FMHAGEN_DEVICE void run() {
#pragma unroll 1
    for (; open_tile(); ++tile_count_) {
      const Range steps = own_steps();
      const int stages = warp_uniform(tile().stages());
      const int unseen = steps.empty() ? stages : warp_uniform(tile().steps.end) - steps.end;
      Fragment<Config::kHeadDimV> out;
      Softmax softmax;
      skip(unseen);
      shared_.q_ring[group_].wait(tile_count_);
      if (steps.empty()) {
        out.fill(0.0f);
        release_previous_output();
        release_queries();
        ping_pong_.skip_turn();
      } else {
        attend(steps, out, softmax);
      }
      skip(stages - unseen - steps.size());
      write(out, softmax.finish(params_.args.sinks, {head_at(own_row(0)), head_at(own_row(1))}));
      // Without this, ptxas takes the whole loop for divergent and drops its uniform registers.
      __syncwarp();
    }
    if (Config::kStagedOutput && elect_one()) wait_stores_read();
  }

 private:
  using T = typename Config::Element;
  using Scores = Fragment<Config::kBlockKeys>;
  using Output = Fragment<Config::kHeadDimV>;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Softmax = typename Products::Softmax;
  using Walk = BlockWalk<kBlockKeys>;
  static constexpr bool kHasLists = FwdShared<Config>::kHasLists;

  FMHAGEN_DEVICE const QueryTile& tile() const {
    return shared_.tiles[shared_.tile_ring.stage(tile_count_)];
  }
  FMHAGEN_DEVICE auto& q_buffer() const {
    return shared_.q[group_][shared_.q_ring[group_].stage(tile_count_)];
  }
  FMHAGEN_DEVICE const auto& stage() const {
    return shared_.stages[shared_.stage_ring.stage(step_)];
  }

  FMHAGEN_DEVICE int query_at(int row) const {
    return tile().first_query + params_.packing.query(row);
  }
  FMHAGEN_DEVICE int head_at(int row) const { return tile().head + params_.packing.head(row); }

  // The tile's row for one of this thread's two.
  FMHAGEN_DEVICE int own_row(int r) const { return warp_row_ + thread_row() + r * kRowGap; }

  FMHAGEN_DEVICE bool open_tile() {
    shared_.tile_ring.wait(tile_count_);
    return warp_uniform(tile().sequence) >= 0;
  }

  // Those of the tile's steps in which this group may see a key.
  FMHAGEN_DEVICE Range own_steps() const {
    const Range rows = {query_at(group_ * kGroupRows), query_at((group_ + 1) * kGroupRows)};
    const Range blocks = rows.begin < 0 ? Range{0, 0} : Walk::over_keys(tile().window, rows).blocks;
    return warp_uniform(kHasLists && tile().visits && !blocks.empty() ? tile().steps : blocks);
  }

  // Call it before the current stage is released. One lane reads, as one releases.
  FMHAGEN_DEVICE Visit visit_at(int step) const {
    if constexpr (!kHasLists) return {step, BlockState::partial};
    const int stage = shared_.stage_ring.stage(step_);
    return Visit::unpack(warp_uniform(lane_index() == 0 ? shared_.visits[stage] : 0));
  }

  FMHAGEN_DEVICE void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      shared_.stage_ring.wait(step_);
      shared_.stage_ring.release_as_warp(step_++);
      ping_pong_.skip_turn();
    }
  }

  FMHAGEN_DEVICE void attend(Range steps, Output& out, Softmax& softmax) {
    Scores scores;
    Products products(params_, tile(), out, softmax);
    const auto start_scores = [&] { products.start_scores(scores, q_buffer(), stage().k); };
    const auto start_output = [&] { products.start_output(stage().previous_v, scores); };
    // The whole group visits the same blocks, but each warp masks only those that it must.
    const Range warp_rows = {query_at(warp_row_), query_at(warp_row_ + kFragmentRows - 1) + 1};
    const Walk walk = {{}, warp_uniform(Walk::over_keys(tile().window, warp_rows).unmasked)};

    shared_.stage_ring.wait(step_);
    ping_pong_.take_turn([&] { begin_products(), start_scores(), commit_products(); });
    release_previous_output();
    Visit visit = visit_at(steps.end - 1);
    wait_products<0>(scores);
#pragma unroll 1
    for (int step = steps.end - 1;; --step) {
      shared_.stage_ring.release_as_warp(step_++);
      if (step == steps.begin) release_queries();
      softmax_step(scores, products, visit, walk.needs_mask(visit.block));
      shared_.stage_ring.wait(step_);
      if (step == steps.begin) break;
      ping_pong_.take_turn([&] { start_output(), start_scores(), commit_products(); });
      visit = visit_at(step - 1);
      products.finish_output(scores);
    }
    ping_pong_.take_turn([&] { start_output(), commit_products(); });
    products.finish_output();
    products.finish_tile();
  }

  FMHAGEN_DEVICE void softmax_step(Scores& scores, Products& products, Visit visit,
                                   bool needs_mask) const {
    const int first_key = visit.block * kBlockKeys;
    const auto place = [&] {
      return ScorePlace<>{tile().sequence,
                          tile().window,
                          {head_at(own_row(0)), head_at(own_row(1))},
                          {query_at(own_row(0)), query_at(own_row(1))},
                          first_key};
    };
    products.finish_scores(scores);
    params_.scoring.apply(scores, place(), visit.state);
    if (__builtin_expect(needs_mask, false)) {
      const ScorePlace<> at = place();
      mask_scores(scores, {at.window.keys_of(at.row[0]), at.window.keys_of(at.row[1])}, first_key);
    }
    products.to_weights(scores, place);
  }

  // A buffer of q is free after the last q.k, unless the output leaves through it.
  FMHAGEN_DEVICE void release_queries() {
    if (!Config::kStagedOutput) shared_.q_ring[group_].release_as_warp(tile_count_);
  }

  FMHAGEN_DEVICE void release_previous_output() {
    if (Config::kStagedOutput && tile_count_ > 0 && elect_one()) {
      wait_stores_read();
      shared_.q_ring[group_].release(tile_count_ - 1);
    }
    __syncwarp();
  }

  FMHAGEN_DEVICE void write(Output& out, const RowTotals& totals) {
    const fmhagen_fwd_args& args = params_.args;
    const Rows queries = tile().queries;
    const int warp_query = warp_uniform(query_at(warp_row_));
    const TilePosition start = TilePosition::of(tile().sequence, queries, tile().head);
    // Each lane looks after one of its two rows, the one that store_rows gives it.
    const int r = lane_index() % kThreadRows;
    const int query = query_at(own_row(r));
    const int head = head_at(own_row(r));
    shared_.tile_ring.release(tile_count_);
    if (warp_query < 0) return;

    const float gain = params_.scoring.dropout_gain();
    out.scale_rows({totals.out_scale[0] * gain, totals.out_scale[1] * gain});
    const bool exists = query < queries.length;
    if constexpr (Config::kStagedOutput) {
      store_through_tile<T>(out, q_buffer(), warp_row_ % kGroupRows, params_.out,
                            start.below(warp_query));
    } else {
      store_rows(queries.in<T>(args.out, head) + query * args.out.seq_stride, 0,
                 exists ? kFragmentRows : 0, args.shape.hdim_v, out);
    }
    if (exists && lane_index() % kQuadLanes < kThreadRows) {
      static_cast<float*>(args.lse)[lse_offset(args.shape, queries, head) + query] =
          r == 0 ? totals.lse[0] : totals.lse[1];
    }
  }

  const FwdParams<Config>& params_;
  FwdShared<Config>& shared_;
  const int group_;
  const int warp_row_;
  const PingPong<Config::kGroups> ping_pong_;
  uint32_t tile_count_ = 0;
  uint32_t step_ = 0;
};

}  // namespace fmhagen::cuda::sm90
