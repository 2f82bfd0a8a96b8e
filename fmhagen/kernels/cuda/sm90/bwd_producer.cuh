// The one thread of a backward kernel that picks tiles and loads them.
#pragma once

#include "cuda/sm90/bwd_shared.cuh"

namespace fmhagen::cuda::sm90 {

template <class Config>
class BwdProducer {
 public:
  FMHAGEN_DEVICE BwdProducer(const typename BwdShared<Config>::Params& params,
                             BwdShared<Config>& shared)
      : params_(params), shared_(shared) {}

  FMHAGEN_DEVICE void run() {
    int ticket = Schedule::kNoTicket;
    for (uint32_t tile_count = 0;; ++tile_count) {
      Job job;
      const bool found = params_.schedule.next(ticket, job);
      Barrier& published = shared_.tile_ring.acquire(tile_count);
      if (!found) {
        shared_.tile.sequence = -1;
        return published.arrive();
      }
      load_tile(job, tile_count, published);
    }
  }

 private:
  using Shared = BwdShared<Config>;
  static constexpr bool kHoldsKeys = Shared::kHoldsKeys;
  static constexpr int kBlock = Config::kBlock;
  using Walk = TileWalk<kBlock, Shared::kHasLists>;

  FMHAGEN_DEVICE void load_tile(const Job& job, uint32_t tile_count, Barrier& published) {
    const fmhagen_shape& shape = params_.args.shape;
    const Rows queries = query_rows(shape, job.sequence);
    const Rows keys = key_rows(shape, job.sequence);
    const Rows held = kHoldsKeys ? keys : queries;
    const Window window = Window::make(queries.length, keys.length, params_.args.scores);
    const HeadSplit split = params_.split;
    const int head = job.head / split.parts;
    const int part = job.head % split.parts;
    // Under a causal mask the first keys and the last queries have the most work.
    int index = kHoldsKeys ? job.rank : job.ranks - 1 - job.rank;
    if (Shared::kHasLists && params_.lists.exist()) {
      index = params_.lists.tile_of_rank(job.sequence, kHoldsKeys ? head * split.group : head,
                                         job.rank, job.ranks, index);
    }
    const int first = index * Shared::kTileRows;
    const Range blocks = Shared::walk(window, {first, first + Shared::kTileRows}).blocks;
    const Range heads =
        kHoldsKeys ? split.heads(head, part) : Range{head / split.group, head / split.group + 1};
    const auto walk_of = [&](int streamed_head) {
      return Walk::of(blocks, params_.lists, job.sequence, kHoldsKeys ? streamed_head : head,
                      first);
    };
    int steps = heads.size() * walk_of(heads.begin).steps.size();
    if (Shared::kHasLists && params_.lists.differ_by_head()) {
      steps = 0;
#pragma unroll 1
      for (int each = heads.begin; each < heads.end; ++each) steps += walk_of(each).steps.size();
    }
    const int number = (job.first_slot + job.rank) * shape.heads_kv + head;
    shared_.tile =
        HeldTile{job.sequence, head,   part,  number, params_.schedule.flat_head(job), first, held,
                 heads,        blocks, steps, window};
    published.arrive();
    if (steps == 0) return;

    params_.held.open(job.sequence);
    params_.streamed.open(job.sequence);
    // The held tile's only buffer is released last, so it is prefetched into L2 meanwhile.
    const TilePosition held_at = TilePosition::of(job.sequence, held, head).below(first);
    params_.held.qk.template prefetch<typename Shared::HeldQk>(held_at);
    params_.held.v.template prefetch<typename Shared::HeldV>(held_at);

    const uint32_t first_step = step_;
    TilePosition start = TilePosition::of(job.sequence, kHoldsKeys ? queries : keys, heads.begin);
    int64_t terms = params_.scratch.first_row(shape, queries, job.sequence, heads.begin);
#pragma unroll 1
    for (; start.head < heads.end; ++start.head, terms += params_.scratch.head_rows) {
      const Walk walk = walk_of(start.head);
      int fetched = walk.fetch(walk.steps.begin);
#pragma unroll 1
      for (int step = walk.steps.begin; step < walk.steps.end; ++step) {
        const Visit visit = walk.visit(step, fetched);
        fetched = walk.fetch(step + 1);
        const int row = visit.block * kBlock;
        Barrier& filled = shared_.qk_ring.acquire(step_);
        // The threads that read this stage's terms report so on v_ring. If that ring is the
        // shorter, an earlier step has waited for them.
        if constexpr (Shared::kThreadsReleaseV && Config::kVStages >= Config::kQkStages)
          shared_.v_ring.acquire(step_);
        if constexpr (Shared::kHasLists)
          shared_.listed_steps[shared_.qk_ring.stage(step_)] = {start.head, visit.packed()};
        load_streamed(params_.streamed.qk, shared_.qk, filled, start.below(row), shared_.lse,
                      params_.scratch.template lse<typename Shared::Lse>() + terms + row);
        load_streamed(params_.streamed.v, shared_.v, shared_.v_ring.acquire(step_),
                      start.below(row), shared_.delta, params_.scratch.delta + terms + row);
        if (step_++ == first_step) load_held(held_at);
      }
    }
  }

  FMHAGEN_DEVICE void load_held(TilePosition at) {
    Barrier& filled = shared_.held_ring.acquire(held_count_++);
    filled.arrive_expecting(Shared::HeldQk::kBytes + Shared::HeldV::kBytes);
    params_.held.qk.load(shared_.held_qk, at, filled);
    params_.held.v.load(shared_.held_v, at, filled);
  }

  template <class Tile, class Term, int Stages>
  FMHAGEN_DEVICE void load_streamed(const TileMap& map, Tile* tiles, Barrier& filled,
                                    TilePosition at, QueryTerms<Term, Stages, kBlock>& terms,
                                    const Term* source) {
    constexpr int kTermBytes = kHoldsKeys ? kBlock * sizeof(Term) : 0;
    const int stage = Ring<Stages>::stage(step_);
    filled.arrive_expecting(Tile::kBytes + kTermBytes);
    map.load(tiles[stage], at, filled);
    if (kHoldsKeys) load_bytes(terms.at[stage], source, kTermBytes, filled);
  }

  const typename Shared::Params& params_;
  Shared& shared_;
  uint32_t step_ = 0;
  uint32_t held_count_ = 0;
};

}  // namespace fmhagen::cuda::sm90
